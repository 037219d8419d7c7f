/* Copies between pageable memory and the GPU. A pair is seen as one run of bytes, its blocks end
 * to end.
 *
 * The run passes through a ring of pinned chunks. The link wants few, long
 * transfers, and the threads want short pieces so that all start at once; so all threads share
 * each chunk, a slice at a time, and whichever is free keeps the link supplied. */
#include "copy.h"

#include <sched.h>

enum {
    /* The ring is larger than the cores' caches, and each job starts where the last one ended. The
     * GPU writes at half the rate to lines that are still in a cache from their previous use. */
    RING_BYTES = 64 << 20,
    LONGEST_CHUNK = 4 << 20,
    SHORTEST_CHUNK = 512 << 10, /* a transfer costs about as much as 256 KiB more would */
    /* The link idles during an upload's first chunk, and the CPU during a download's. */
    FEWEST_CHUNKS = 8,
    SLICE = 64 << 10,
    SHARE = 512 << 10, /* the least that repays waking a thread */
    WINDOW = MD_CHUNKS_IN_FLIGHT,
    DESCRIPTOR_BYTES = MD_MAX_DESCRIPTORS * sizeof(md_item),
    STAGING = RING_BYTES + WINDOW * DESCRIPTOR_BYTES,
};

typedef struct {
    const md_pair *pair;
    md_mover *move;
    uint64_t total;
    atomic_uint_fast64_t next; /* slice */

    md_context_state *state;
    md_handle context;
    bool upload, kernel;
    uint64_t chunk, chunks, slices_per_chunk;
    uint64_t pitch, first; /* of the chunks in the ring, and where this job starts */
    atomic_int status;
    atomic_flag feeding;
    uint64_t issued;                    /* chunks handed to the link; guarded by `feeding` */
    atomic_uint_fast64_t completed;        /* chunks that the link has finished */
    atomic_uint_fast64_t moved[WINDOW]; /* bytes of each chunk that the CPU has copied */
} job;

/* The staging ring. Only the job that has reserved the workers may use it. */
static struct {
    uintptr_t memory;
    uint64_t id, cursor;
} staging;

static int prepare(md_context_state *state, bool may_allocate)
{
    int status = 0;
    /* The ring is freed with the context that it was allocated in, so check its buffer id. */
    if (!staging.memory || md_cuda_buffer_id(staging.memory) != staging.id) {
        void *memory;
        if (!may_allocate)
            return MD_NO_STAGING;
        if ((status = md_cuda.host_alloc(&memory, STAGING, MD_CUDA_PORTABLE_AND_MAPPED)))
            return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
        staging.memory = (uintptr_t)memory;
        staging.id = md_cuda_buffer_id(staging.memory);
    }
    md_handle made;
    if (!state->stream && !(status = md_cuda.stream_create(&made, MD_CUDA_NON_BLOCKING)))
        state->stream = made;
    for (int i = 0; i < WINDOW && !status; i++)
        if (!state->events[i] && !(status = md_cuda.event_create(&made, MD_CUDA_NO_TIMING)))
            state->events[i] = made;
    return status;
}

static uintptr_t buffer_of(const job *work, uint64_t chunk)
{
    return staging.memory + (work->first + chunk * work->pitch) % RING_BYTES;
}

static uint64_t size_of(const job *work, uint64_t chunk)
{
    return md_min(work->chunk, work->total - chunk * work->chunk);
}

static int issue(const job *work, uint64_t chunk)
{
    md_handle stream = work->state->stream;
    md_item part,
        *items = (md_item *)(staging.memory + RING_BYTES + chunk % WINDOW * DESCRIPTOR_BYTES);
    uintptr_t buffer = buffer_of(work, chunk);
    uint64_t start = chunk * work->chunk, end = start + size_of(work, chunk), length, count = 0;
    int status = 0;
    for (; !status && md_next_part(work->pair, &start, end, &part, &length); buffer += length) {
        *(work->upload ? &part.src : &part.dst) = buffer;
        if (work->kernel)
            items[count++] = part;
        else
            status = md_cuda.copy(part.dst, part.src, length, stream);
    }
    if (work->kernel)
        status = md_kernel_launch(work->state, items, count, work->pair->length, true, stream);
    return status ? status : md_cuda.event_record(work->state->events[chunk % WINDOW], stream);
}

/* Whether the link may have a chunk. For an upload the CPU must have filled it; for a download the
 * CPU must have emptied the chunk that last used its slot in the window. */
static bool can_issue(const job *work, uint64_t chunk)
{
    uint64_t moved = work->moved[chunk % WINDOW];
    return work->upload ? moved == size_of(work, chunk) : chunk < WINDOW || moved == work->chunk;
}

/* Issues the chunks that are ready and, with `poll`, counts those that have completed. It returns
 * at once if another thread is doing the same. */
static void feed_link(job *work, bool poll)
{
    if (atomic_flag_test_and_set(&work->feeding))
        return;
    int status = work->status;
    while (!status && work->issued < work->chunks && work->issued < work->completed + WINDOW &&
           can_issue(work, work->issued)) {
        work->moved[work->issued % WINDOW] = 0;
        status = issue(work, work->issued++);
    }
    while (!status && poll && work->completed < work->issued &&
           !(status = md_cuda.event_query(work->state->events[work->completed % WINDOW])))
        work->completed++;
    if (status && status != MD_CUDA_NOT_READY)
        work->status = status;
    atomic_flag_clear(&work->feeding);
}

static void move_slices(job *work)
{
    for (uint64_t slice, chunk;
         (chunk = (slice = work->next++) / work->slices_per_chunk) < work->chunks;) {
        uint64_t offset = slice % work->slices_per_chunk * SLICE, size = size_of(work, chunk);
        if (offset >= size)
            return;
        for (int tries = 0; chunk >= work->completed + (work->upload ? WINDOW : 0); tries++) {
            if (work->status)
                return;
            if (tries)
                sched_yield();
            feed_link(work, true);
        }
        uintptr_t buffer = buffer_of(work, chunk) + offset;
        uint64_t start = chunk * work->chunk + offset, bytes = md_min(SLICE, size - offset),
                 length;
        md_item part;
        for (uint64_t end = start + bytes; md_next_part(work->pair, &start, end, &part, &length);
             buffer += length)
            md_move(work->move, work->upload ? buffer : part.dst, work->upload ? part.src : buffer,
                    length);
        if ((work->moved[chunk % WINDOW] += bytes) == size)
            feed_link(work, false);
    }
}

static void work_staged(void *argument)
{
    job *work = argument;
    md_scope scope;
    int status = md_cuda_enter(-1, work->context, &scope);
    if (status) {
        work->status = status;
        return;
    }
    move_slices(work);
    md_cuda_leave(&scope);
}

static void divide(job *work)
{
    uint64_t length = work->pair->length;
    work->pitch = LONGEST_CHUNK;
    while (work->pitch > SHORTEST_CHUNK && work->total / work->pitch < FEWEST_CHUNKS)
        work->pitch /= 2;
    work->chunk = work->pitch;
    /* The kernel moves whole blocks. */
    work->kernel &= 2 * length <= work->chunk;
    if (work->kernel)
        work->chunk = md_min(work->chunk / length, MD_MAX_DESCRIPTORS) * length;
    work->chunks = (work->total + work->chunk - 1) / work->chunk;
    work->slices_per_chunk = (work->chunk + SLICE - 1) / SLICE;
}

int md_stage(const md_pair *pair, md_context_state *state, md_handle context, bool kernel,
             md_copy_request *request)
{
    job work = {.pair = pair,
                .total = pair->length * pair->count,
                .state = state,
                .context = context,
                .upload = pair->src.host,
                .kernel = kernel,
                .feeding = ATOMIC_FLAG_INIT};
    work.move = md_movers()[0];
    divide(&work);
    request->staging = STAGING;
    md_workers_take(true);
    int status = prepare(state, request->may_stage);
    if (!status) {
        work.first = (staging.cursor + work.pitch - 1) / work.pitch * work.pitch;
        staging.cursor = (work.first + work.chunks * work.pitch) % RING_BYTES;
        if (!work.upload)
            feed_link(&work, false);
        md_workers_run(work_staged, &work,
                       (unsigned)md_min(work.total / SHARE + 1, MD_MAX_THREADS));
        /* Issue what is left: the thread that filled the last chunks may have found another thread
         * in feed_link, and so issued nothing. */
        while (!work.status && work.issued < work.chunks)
            feed_link(&work, true);
        status = work.upload || work.status ? md_cuda.stream_finish(state->stream) : 0;
        status = work.status ? work.status : status;
    }
    md_workers_return();
    return status;
}
