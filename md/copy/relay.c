/* Scattered blocks whose host side joins into long runs, as an engine's host pages do.
 *
 * A copy engine takes the runs across the link, to or from scratch memory on the GPU, and a small
 * kernel scatters or gathers them there. Two streams each have half of the scratch, so one keeps
 * the link busy while the other's kernel runs. That is faster than a kernel across the link, and
 * disturbs other kernels less. */
#include "engine.h"

enum {
    HALF = 16 << 20,
    MOST_LANES = 4,
    MOST_IN_BATCH = 32,
    SHORTEST_RUN = 1 << 20, /* on average */
    /* A relay makes several calls for each half, where a kernel across the link makes one launch
     * in all. Up to this size the caller's thread is worth more than the link's time. */
    FLOOR = 64 << 20,
};
/* A lane's events: the program's earlier work has run, the lane's own has, and all of it has. */
enum { BEGUN, JOINED, ENDED };

typedef struct {
    const md_copier *copier;
    md_lane *lane;
    bool upload;
    uint64_t block_bytes, total;
    uint64_t parts, moved; /* how many parts have been queued, and their bytes */
} relay;

/* Whether a block is one run of bytes on the host. */
static bool is_dense(const md_pair *pair, bool dst)
{
    md_box box;
    md_pair_simplify(md_box_of(pair, &box), dst);
    uint64_t stride = box.pair.length;
    for (unsigned i = 0; i < box.pair.axis_count; stride *= box.axes[i++].size)
        if ((uint64_t)md_stride(&box.axes[i], dst) != stride)
            return false;
    return md_side_of(&box.pair, dst)->base == md_side_of(pair, dst)->base;
}

static uintptr_t host_address(const relay *work, const md_pair *pair, uint64_t block)
{
    return md_block_address(md_side_of(pair, !work->upload), block);
}

/* Whether the host's runs are long, taking each block through all of the buffers in turn. */
static bool has_long_runs(const relay *work, const md_pair *group, unsigned count)
{
    uint64_t breaks = 0, runs = 1;
    for (unsigned i = 1; i < count; i++)
        breaks += host_address(work, &group[i], 0) !=
                  host_address(work, &group[i - 1], 0) + work->block_bytes;
    for (uint64_t i = 1; i < group->count; i++)
        runs += host_address(work, group, i) !=
                host_address(work, &group[count - 1], i - 1) + work->block_bytes;
    return work->block_bytes * count * group->count / (runs + breaks * group->count) >=
           SHORTEST_RUN;
}

/* Runs that go to the driver in one call. Beside a busy model an engine pauses for some
 * microseconds between separate calls, but not within a batch. */
typedef struct {
    uintptr_t dsts[MOST_IN_BATCH], srcs[MOST_IN_BATCH];
    size_t lengths[MOST_IN_BATCH], count;
} batch;

static int flush(batch *runs, md_handle stream)
{
    md_batch_options options = {.order = MD_CUDA_IN_STREAM_ORDER, .flags = MD_CUDA_SPARE_COMPUTE};
    size_t count = runs->count, first = 0;
    runs->count = 0;
    return count ? md_cuda.copy_batch(runs->dsts, runs->srcs, runs->lengths, count, &options,
                                      &first, 1, stream)
                 : 0;
}

static int add_run(const relay *work, md_handle stream, batch *runs, uintptr_t host,
                   uintptr_t scratch, uint64_t length)
{
    uintptr_t dst = work->upload ? scratch : host, src = work->upload ? host : scratch;
    md_pointer pin;
    /* A batch needs CUDA 13, a stream that is no default one, and runs that each lie in one pin. */
    if (!md_cuda.copy_batch || (uintptr_t)stream <= MD_CUDA_PER_THREAD_STREAM ||
        md_cuda_pointer(host, &pin) || host + length > pin.end) {
        md_pair run = {.dst = {.base = dst, .host = !work->upload, .known = true},
                       .src = {.base = src, .host = work->upload, .known = true},
                       .length = length,
                       .count = 1};
        return md_queue_on_engines(&(md_copier){.request = work->copier->request, .stream = stream},
                                   &run);
    }
    runs->dsts[runs->count] = dst;
    runs->srcs[runs->count] = src;
    runs->lengths[runs->count++] = length;
    return runs->count == MOST_IN_BATCH ? flush(runs, stream) : 0;
}

static int cross_link(const relay *work, md_handle stream, const md_pair *group, unsigned count,
                      uint64_t first, uint64_t blocks, uintptr_t scratch)
{
    uintptr_t start = host_address(work, group, first);
    uint64_t length = 0;
    batch runs = {.count = 0};
    int status = 0;
    for (uint64_t i = 0; i <= blocks * count && !status; i++) {
        uintptr_t address =
            i < blocks * count ? host_address(work, &group[i % count], first + i / count) : 0;
        if (address != start + length) {
            status = add_run(work, stream, &runs, start, scratch, length);
            scratch += length;
            start = address;
            length = 0;
        }
        length += work->block_bytes;
    }
    return status ? status : flush(&runs, stream);
}

/* Launches the kernel with the scratch in the place of the host's side. */
static int rearrange(const relay *work, md_handle stream, const md_pair *group, unsigned count,
                     uint64_t first, uint64_t blocks, uintptr_t scratch)
{
    md_pair parts[MD_MOST_IN_GROUP];
    for (unsigned i = 0; i < count; i++) {
        parts[i] = group[i];
        parts[i].count = blocks;
        md_side *device = work->upload ? &parts[i].dst : &parts[i].src;
        if (device->blocks)
            device->blocks += first;
        else
            device->base += first * (uint64_t)device->step;
        *(work->upload ? &parts[i].src : &parts[i].dst) = (md_side){
            .base = scratch + i * work->block_bytes, .step = (int64_t)(count * work->block_bytes)};
    }
    md_copier on_stream = *work->copier;
    on_stream.stream = stream;
    return md_launch_group(&on_stream, parts, count, true);
}

static int relay_group(relay *work, const md_pair *group, unsigned count)
{
    int status = 0;
    for (uint64_t first = 0, blocks; first < group->count && !status; first += blocks) {
        /* The link idles during a download's first kernel and an upload's last, so the parts are
         * short at both ends. That also keeps the two streams out of step. */
        uint64_t each = count * work->block_bytes;
        uint64_t bytes =
            md_min(HALF, md_max(md_min(work->moved, (work->total - work->moved) / 2), HALF / 8));
        uint64_t half = work->parts++ % 2;
        md_handle stream = half ? work->lane->stream : work->copier->stream;
        uintptr_t scratch = work->lane->scratch + half * HALF;
        blocks = md_min(md_max(bytes / each, 1), group->count - first);
        work->moved += blocks * each;
        (void)((status = (work->upload ? cross_link : rearrange)(work, stream, group, count, first,
                                                                 blocks, scratch)) ||
               (status = (work->upload ? rearrange : cross_link)(work, stream, group, count, first,
                                                                 blocks, scratch)));
    }
    return status;
}

/* Makes one stream wait for what is queued on another. */
static int follow(md_handle follower, md_handle leader, md_handle event)
{
    int status = md_cuda.event_record(event, leader);
    return status ? status : md_cuda.stream_wait(follower, event, 0);
}

/* Takes a lane whose scratch this stream can use without waiting for another stream. */
static md_lane *take_lane(const md_copier *self)
{
    md_context_state *state = self->request->state;
    md_lane *lane = NULL;
    pthread_mutex_lock(&md_state_lock);
    for (md_lane **link = &state->relay_lanes; *link; link = &(*link)->next)
        if (!(*link)->scratch || (*link)->last_stream == (uintptr_t)self->stream ||
            !md_cuda.event_query((*link)->events[ENDED])) {
            lane = *link;
            *link = lane->next;
            break;
        }
    bool may_add = !lane && state->relay_count < MOST_LANES;
    state->relay_count += may_add;
    pthread_mutex_unlock(&md_state_lock);
    if (!lane && !may_add)
        return NULL;
    uintptr_t scratch = lane ? lane->scratch : 0;
    md_lane *taken = lane;
    if (md_lane_take(&taken, &lane) || (!scratch && md_cuda.device_alloc(&scratch, 2 * HALF))) {
        md_lane_return(&state->relay_lanes, lane);
        return NULL;
    }
    lane->scratch = scratch;
    lane->last_stream = (uintptr_t)self->stream;
    return lane;
}

int md_relay(const md_copier *self, const md_pair *group, unsigned count, bool *done)
{
    relay work = {self, NULL, group->src.host, md_block_bytes(group), md_pair_bytes(group) * count,
                  0,    0};
    if (group->dst.host == group->src.host || self->request->captured || work.block_bytes > HALF ||
        work.total <= FLOOR || !is_dense(group, !work.upload))
        return 0;
    /* The runs may go through the layers of each block, or through the blocks of each layer. */
    unsigned together = (unsigned)md_min(count, HALF / work.block_bytes);
    if (!has_long_runs(&work, group, together) && !has_long_runs(&work, group, together = 1))
        return 0;
    if (!(work.lane = take_lane(self)))
        return 0;
    /* A default stream's handle means another stream in each thread, so wait for the last use. */
    md_handle *events = work.lane->events;
    int status = md_cuda.stream_wait(self->stream, events[ENDED], 0);
    if (!status)
        status = follow(work.lane->stream, self->stream, events[BEGUN]);
    for (unsigned first = 0; first < count && !status; first += together)
        status = relay_group(&work, group + first, (unsigned)md_min(together, count - first));
    if (!status && !(status = follow(self->stream, work.lane->stream, events[JOINED])))
        status = md_cuda.event_record(events[ENDED], self->stream);
    if (status) {
        md_cuda.stream_finish(work.lane->stream);
        md_cuda.stream_finish(self->stream);
    }
    md_lane_return(&self->request->state->relay_lanes, work.lane);
    *done = true;
    return status;
}
