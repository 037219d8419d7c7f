/* Copies between pageable memory and the GPU, through slots of pinned memory.
 *
 * The pairs are cut into boxes, and the boxes are packed into chunks. The link wants few, long
 * transfers, and the threads want short pieces so that all start at once. So all threads share each
 * chunk, a slice at a time, and whichever is free keeps the link supplied. In a chunk, a box has
 * the order that it has on the GPU: the threads do any transposing. */
#include "engine.h"

#include <sched.h>
#include <stdlib.h>

enum {
    MOST_SLOTS = 16,            /* together they are larger than the cores' caches */
    SLOTS_ALONE = 2,            /* for a job that does not have the workers */
    SHORTEST_CHUNK = 512 << 10, /* a transfer costs about as much as 256 KiB more would */
    /* The link idles during an upload's first chunk, and the CPU during a download's. */
    FEWEST_CHUNKS = 8,
    SHARE = 512 << 10,     /* the least that repays waking a thread */
    TRANSPOSED_ROWS = 512, /* in a box; fewer would leave the GPU with short rows */
    BOXES_AT_ONCE = 64,
    ALIGNMENT = 64,
};

typedef struct {
    const md_pair *pair;
    uint64_t number;      /* among the pair's boxes */
    uint64_t first_slice; /* counted through the job */
    uint32_t chunk, offset;
} box_entry;

typedef struct {
    uint64_t first_box;
    atomic_uint_fast64_t slices_left;
} chunk_entry;

typedef struct {
    md_copier copier; /* on the lane's stream */
    md_lane *lane;
    bool upload;
    uint64_t pitch; /* the room for a chunk */
    md_slot *slots[MOST_SLOTS];
    unsigned slot_count, window;
    /* Each table ends with an entry that only marks the end. */
    box_entry *boxes;
    chunk_entry *chunks;
    uint64_t box_count, chunk_count;
    atomic_uint_fast64_t next; /* slice */
    atomic_int status;
    atomic_flag feeding;
    uint64_t issued;             /* chunks handed to the link; guarded by `feeding` */
    atomic_uint_fast64_t landed; /* those that it has finished */
} job;

static bool belongs(const job *work, const md_pair *pair)
{
    return pair->path == MD_STAGED && pair->src.host == work->upload;
}

/* Returns a pair in the order of its side on the GPU, and plans its boxes. */
static md_pair *in_gpu_order(const job *work, const md_pair *pair, md_box *ordered, md_grid *grid)
{
    md_pair_simplify(md_box_of(pair, ordered), work->upload);
    md_grid_of(&ordered->pair, work->pitch, work->pitch / TRANSPOSED_ROWS, grid);
    return &ordered->pair;
}

/* Returns the copy between a box's place in its chunk and either its host side or its GPU side. */
static md_pair *half_of(const job *work, const box_entry *entry, bool on_host, md_box *box)
{
    md_box ordered;
    md_grid grid;
    md_pair *pair =
        md_cut_box(in_gpu_order(work, entry->pair, &ordered, &grid), &grid, entry->number, box);
    uint64_t place = entry->chunk * work->pitch;
    uintptr_t chunk =
        work->slots[place / MD_SLOT_BYTES % work->slot_count]->memory + place % MD_SLOT_BYTES;
    md_pack_side(pair, on_host == work->upload, chunk + entry->offset);
    md_pair_simplify(pair, on_host || work->upload);
    pair->path = 0;
    return pair;
}

static int make_tables(job *work)
{
    const md_copy_request *request = work->copier.request;
    const md_pair *end = request->routed + request->routed_count;
    md_box ordered, box;
    md_grid grid, slices;
    uint64_t count = 1, used = work->pitch, slice_count = 0;
    for (const md_pair *pair = request->routed; pair < end; pair++)
        if (belongs(work, pair) && md_is_flat(pair))
            count += (pair->length - 1) / work->pitch + 1;
        else if (belongs(work, pair) && in_gpu_order(work, pair, &ordered, &grid))
            count += grid.boxes;
    if (!(work->boxes = malloc(count * sizeof *work->boxes)) ||
        !(work->chunks = malloc(count * sizeof *work->chunks)))
        return MD_NO_MEMORY;
    for (const md_pair *pair = request->routed; pair < end; pair++) {
        if (!belongs(work, pair))
            continue;
        in_gpu_order(work, pair, &ordered, &grid);
        for (uint64_t i = 0; i < grid.boxes; i++) {
            uint64_t bytes = md_pair_bytes(md_cut_box(&ordered.pair, &grid, i, &box));
            if (used + bytes > work->pitch) {
                work->chunks[work->chunk_count++] = (chunk_entry){work->box_count, 0};
                used = 0;
            }
            box_entry *entry = &work->boxes[work->box_count++];
            *entry =
                (box_entry){pair, i, slice_count, (uint32_t)work->chunk_count - 1, (uint32_t)used};
            used += bytes + -bytes % ALIGNMENT;
            md_slices_of(half_of(work, entry, true, &box), &slices);
            work->chunks[entry->chunk].slices_left += slices.boxes;
            slice_count += slices.boxes;
        }
    }
    work->boxes[work->box_count].first_slice = slice_count;
    work->chunks[work->chunk_count].first_box = work->box_count;
    return 0;
}

/* Whether a pair carries on where another ends, on both sides and in one allocation on the GPU, as
 * tensors that were allocated one after the other often do. */
static bool continues(const md_pair *last, const md_pair *next, bool upload)
{
    const md_side *before = md_side_of(last, upload), *after = md_side_of(next, upload);
    return md_is_flat(next) && before->undivided && after->undivided && before->id == after->id &&
           md_block_address(&last->dst, 0) + last->length == md_block_address(&next->dst, 0) &&
           md_block_address(&last->src, 0) + last->length == md_block_address(&next->src, 0);
}

static int issue(const job *work, uint64_t chunk)
{
    md_pair pairs[BOXES_AT_ONCE];
    md_box box;
    int status = 0;
    unsigned count = 0;
    uint64_t end = work->chunks[chunk + 1].first_box;
    for (uint64_t i = work->chunks[chunk].first_box; i < end && !status; i++) {
        const md_pair *next = half_of(work, &work->boxes[i], false, &box);
        if (count && continues(&pairs[count - 1], next, work->upload))
            pairs[count - 1].length += next->length;
        else
            pairs[count++] = *next;
        /* A pair's axes are in `box`, so one that has any is queued before the next is made. */
        if (box.pair.axis_count || count == BOXES_AT_ONCE || i + 1 == end) {
            md_route_on_gpu(&work->copier, pairs, count);
            status = md_queue(&work->copier, pairs, count, NULL);
            count = 0;
        }
    }
    return status
               ? status
               : md_cuda.event_record(work->lane->events[chunk % work->window], work->lane->stream);
}

/* Whether the CPU has filled a chunk, or has emptied the one that had its place in the window. */
static bool can_issue(const job *work, uint64_t chunk)
{
    return work->upload ? !work->chunks[chunk].slices_left
                        : chunk < work->window || !work->chunks[chunk - work->window].slices_left;
}

/* Hands the link what is ready, and with `poll` notes what it has finished. */
static void feed_link(job *work, bool poll)
{
    if (atomic_flag_test_and_set(&work->feeding))
        return;
    int status = work->status;
    while (!status && work->issued < work->chunk_count &&
           work->issued < work->landed + work->window && can_issue(work, work->issued))
        status = issue(work, work->issued++);
    while (!status && poll && work->landed < work->issued &&
           !(status = md_cuda.event_query(work->lane->events[work->landed % work->window])))
        work->landed++;
    if (status && status != MD_CUDA_NOT_READY)
        work->status = status;
    atomic_flag_clear(&work->feeding);
}

static void move_slices(job *work)
{
    const box_entry *entry = work->boxes, *described = NULL;
    md_box box, slice;
    md_grid slices;
    for (uint64_t number; (number = work->next++) < work->boxes[work->box_count].first_slice;) {
        while (number >= entry[1].first_slice)
            entry++;
        if (entry != described)
            md_slices_of(half_of(work, described = entry, true, &box), &slices);
        for (int tries = 0; entry->chunk >= work->landed + (work->upload ? work->window : 0);
             tries++) {
            if (work->status)
                return;
            if (tries)
                sched_yield();
            feed_link(work, true);
        }
        md_copy_slice(md_cut_box(&box.pair, &slices, number - entry->first_slice, &slice), true);
        if (!--work->chunks[entry->chunk].slices_left)
            feed_link(work, false);
    }
}

static void work_staged(void *argument)
{
    job *work = argument;
    md_scope scope;
    int status = md_cuda_enter(-1, work->copier.scope.context, &scope);
    if (status) {
        work->status = status;
        return;
    }
    move_slices(work);
    md_cuda_leave(&scope);
}

static int run(job *work, unsigned threads)
{
    const md_copy_request *request = work->copier.request;
    work->copier.stream = work->lane->stream;
    work->window =
        (unsigned)md_min(work->slot_count * (MD_SLOT_BYTES / work->pitch), MD_CHUNKS_IN_FLIGHT);
    if (!work->upload)
        feed_link(work, false);
    for (uint64_t i = 0; threads && i < request->routed_count; i++)
        if (belongs(work, &request->routed[i]))
            md_populate(&request->routed[i], 1);
    if (threads)
        md_workers_run(work_staged, work, threads);
    else
        move_slices(work);
    /* A thread that filled the last chunks may have found another feeding the link. */
    while (!work->status && work->issued < work->chunk_count)
        feed_link(work, true);
    int status = work->upload || work->status ? md_cuda.stream_finish(work->lane->stream) : 0;
    return work->status ? work->status : status;
}

int md_stage(const md_copier *self, bool upload)
{
    md_copy_request *request = self->request;
    job work = {
        .copier = *self, .upload = upload, .pitch = MD_SLOT_BYTES, .feeding = ATOMIC_FLAG_INIT};
    uint64_t total = 0;
    for (uint64_t i = 0; i < request->routed_count; i++)
        total += belongs(&work, &request->routed[i]) ? md_pair_bytes(&request->routed[i]) : 0;
    if (!total)
        return 0;
    while (work.pitch > SHORTEST_CHUNK && total / work.pitch < FEWEST_CHUNKS)
        work.pitch /= 2;
    /* The workers come first, so that a job that waits for them has no slots meanwhile. */
    bool has_workers = md_workers_take(total >= MD_LARGE_JOB);
    work.slot_count =
        (unsigned)md_min((total - 1) / MD_SLOT_BYTES + 1, has_workers ? MOST_SLOTS : SLOTS_ALONE);
    int status = md_slots_take(request, work.slots, &work.slot_count);
    if (!status) {
        if (!(status = md_lane_take(&request->state->lanes, &work.lane)) &&
            !(status = make_tables(&work)))
            status =
                run(&work, has_workers ? (unsigned)md_min(total / SHARE + 1, MD_MAX_THREADS) : 0);
        md_lane_return(&request->state->lanes, work.lane);
        for (unsigned i = 0; i < work.slot_count; i++)
            md_slot_return(work.slots[i]);
    }
    if (has_workers)
        md_workers_return();
    free(work.boxes);
    free(work.chunks);
    return status;
}
