/* Copies that the CPU takes part in. A pair is seen as one run of bytes, its blocks end to end.
 *
 * To or from the GPU the run passes through a ring of pinned chunks. The link wants few, long
 * transfers, and the threads want short pieces so that all start at once; so all threads share
 * each chunk, a slice at a time, and whichever is free keeps the link supplied. */
#include "copy.h"

#include <sched.h>
#include <string.h>

enum {
    RING_BYTES = 64 << 20,
    LIST_BYTES = MD_LIST_ITEMS * sizeof(md_item),
    STAGING = RING_BYTES + MD_RING_CHUNKS * LIST_BYTES,
    STREAMING_FLOOR = 1024, /* a shorter copy does not repay the fence */
    HOST_SLICE = 1 << 20,
    HOST_SHARE = 2 << 20,   /* the least that repays waking a thread */
    CACHE_SIZED = 32 << 20, /* a host copy up to this may be read next, from the cache */
    PORTABLE_AND_MAPPED = 1 | 2,
    NON_BLOCKING = 1,
    NO_TIMING = 2,
};

md_tuning md_tune = {2 << 20, 512 << 10, 32, 0, 0, 512 << 10, 256, 128 << 10, 8, 2, 16, 4096};

typedef struct {
    const md_pair *pair;
    md_mover *move; /* NULL for memmove */
    uint64_t total, slice;
    atomic_uint_fast64_t next; /* slice */

    md_site *site;
    md_handle context;
    bool upload, kernel;
    uint64_t chunk, chunks, slices_per_chunk, ring;
    atomic_int status;
    atomic_flag pumping;
    uint64_t issued;             /* chunks handed to the link; the pump's */
    atomic_uint_fast64_t landed; /* those that it has finished */
    atomic_uint_fast64_t moved[MD_RING_CHUNKS]; /* bytes that the CPU has done of each */
} job;

/* One job has it at a time, as it has the threads. */
static struct {
    uintptr_t memory;
    uint64_t id;
} staging;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* The part of one block from `*cursor` on, which this advances. False at `end`. */
static bool next_part(const md_pair *pair, uint64_t *cursor, uint64_t end, md_item *part,
                      uint64_t *length)
{
    if (*cursor >= end)
        return false;
    uint64_t block = *cursor / pair->length, offset = *cursor % pair->length;
    *part = (md_item){md_block(&pair->dst, block) + offset, md_block(&pair->src, block) + offset};
    *cursor += *length = least(pair->length - offset, end - *cursor);
    return true;
}

static void move(const job *work, uintptr_t dst, uintptr_t src, uint64_t length)
{
    if (length < STREAMING_FLOOR || !work->move)
        memmove((void *)dst, (void *)src, length);
    else
        work->move((void *)dst, (void *)src, length);
}

static void work_on_host(void *argument)
{
    job *work = argument;
    md_item part;
    for (uint64_t start, length; (start = work->next++ * work->slice) < work->total;) {
        uint64_t end = least(start + work->slice, work->total);
        while (next_part(work->pair, &start, end, &part, &length))
            move(work, part.dst, part.src, length);
    }
}

void md_copy_on_host(const md_pair *pair, bool wait_for_threads)
{
    uintptr_t dst = md_block(&pair->dst, 0), src = md_block(&pair->src, 0);
    uint64_t total = pair->length * pair->count;
    if (pair->count == 1 && dst < src + total && src < dst + total) {
        memmove((void *)dst, (void *)src, total);
        return;
    }
    job work = {.pair = pair, .total = total, .slice = HOST_SLICE};
    work.move = total > CACHE_SIZED ? md_movers()[0] : NULL;
    unsigned seats = (unsigned)least(total / HOST_SHARE, MD_MAX_THREADS);
    if (seats < 2 || !md_crew_take(wait_for_threads)) {
        work_on_host(&work);
        return;
    }
    md_crew_run(work_on_host, &work, seats);
    md_crew_return();
}

static int prepare(md_site *site)
{
    int status = 0;
    /* It dies with the context that it was allocated in. */
    if (!staging.memory || md_cuda_buffer_id(staging.memory) != staging.id) {
        void *memory;
        if ((status = md_cuda.host_alloc(&memory, STAGING, PORTABLE_AND_MAPPED)))
            return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
        staging.memory = (uintptr_t)memory;
        staging.id = md_cuda_buffer_id(staging.memory);
    }
    md_handle made;
    for (int i = 0; i < MD_RING_STREAMS && !status; i++)
        if (!site->streams[i] && !(status = md_cuda.stream_create(&made, NON_BLOCKING)))
            site->streams[i] = made;
    for (int i = 0; i < MD_RING_CHUNKS && !status; i++)
        if (!site->events[i] && !(status = md_cuda.event_create(&made, NO_TIMING)))
            site->events[i] = made;
    return status;
}

static uintptr_t buffer_of(const job *work, uint64_t chunk)
{
    return staging.memory + chunk % work->ring * ((work->chunk + 4095) / 4096 * 4096);
}

static uint64_t size_of(const job *work, uint64_t chunk)
{
    return least(work->chunk, work->total - chunk * work->chunk);
}

static int issue(const job *work, uint64_t chunk)
{
    md_handle stream = work->site->streams[chunk % md_tune.streams];
    md_item part, *items = (md_item *)(staging.memory + RING_BYTES + chunk % work->ring * LIST_BYTES);
    uintptr_t buffer = buffer_of(work, chunk);
    uint64_t start = chunk * work->chunk, end = start + size_of(work, chunk), length, count = 0;
    int status = 0;
    for (; !status && next_part(work->pair, &start, end, &part, &length); buffer += length) {
        *(work->upload ? &part.src : &part.dst) = buffer;
        if (work->kernel)
            items[count++] = part;
        else
            status = md_cuda.copy(part.dst, part.src, length, stream);
    }
    if (work->kernel)
        status = md_site_launch(work->site, items, count, work->pair->length, true, stream);
    return status ? status : md_cuda.event_record(work->site->events[chunk % work->ring], stream);
}

/* Whether the CPU has filled a chunk, or has emptied the one that had its place before. */
static bool can_issue(const job *work, uint64_t chunk)
{
    uint64_t moved = work->moved[chunk % work->ring];
    return work->upload ? moved == size_of(work, chunk) : chunk < work->ring || moved == work->chunk;
}

/* Hands the link what is ready, and with `poll` notes what it has finished. */
static void pump(job *work, bool poll)
{
    if (atomic_flag_test_and_set(&work->pumping))
        return;
    int status = work->status;
    while (!status && work->issued < work->chunks && work->issued < work->landed + work->ring &&
           can_issue(work, work->issued)) {
        work->moved[work->issued % work->ring] = 0;
        status = issue(work, work->issued++);
    }
    while (!status && poll && work->landed < work->issued &&
           !(status = md_cuda.event_query(work->site->events[work->landed % work->ring])))
        work->landed++;
    if (status && status != MD_CUDA_NOT_READY)
        work->status = status;
    atomic_flag_clear(&work->pumping);
}

static void move_slices(job *work)
{
    for (uint64_t slice, chunk; (chunk = (slice = work->next++) / work->slices_per_chunk) < work->chunks;) {
        uint64_t offset = slice % work->slices_per_chunk * work->slice, size = size_of(work, chunk);
        if (offset >= size)
            return;
        for (int tries = 0; chunk >= work->landed + (work->upload ? work->ring : 0); tries++) {
            if (work->status)
                return;
            if (tries)
                sched_yield();
            pump(work, true);
        }
        uintptr_t buffer = buffer_of(work, chunk) + offset;
        uint64_t start = chunk * work->chunk + offset, bytes = least(work->slice, size - offset), length;
        md_item part;
        for (uint64_t end = start + bytes; next_part(work->pair, &start, end, &part, &length); buffer += length)
            move(work, work->upload ? buffer : part.dst, work->upload ? part.src : buffer, length);
        if ((work->moved[chunk % work->ring] += bytes) == size)
            pump(work, false);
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
    /* The link is idle during the first chunk of an upload, and the last of a download. */
    for (work->chunk = md_tune.chunk; work->chunk > md_tune.floor && work->total / work->chunk < md_tune.few;)
        work->chunk /= 2;
    /* The kernel moves whole blocks. */
    work->kernel &= 2 * length <= work->chunk;
    if (work->kernel)
        work->chunk = least(work->chunk / length, MD_LIST_ITEMS) * length;
    work->ring = md_tune.ring;
    work->slice = md_tune.slice;
    work->chunks = (work->total + work->chunk - 1) / work->chunk;
    work->slices_per_chunk = (work->chunk + work->slice - 1) / work->slice;
}

int md_stage(const md_pair *pair, md_site *site, md_handle context, bool kernel, uint64_t *wanted)
{
    job work = {.pair = pair, .total = pair->length * pair->count, .site = site, .context = context,
                .upload = pair->src.host, .kernel = kernel, .pumping = ATOMIC_FLAG_INIT};
    unsigned choice = pair->src.host ? md_tune.stores_up : md_tune.stores_down;
    work.move = choice == 9 ? NULL : md_movers()[choice];
    divide(&work);
    *wanted = STAGING;
    md_crew_take(true);
    int status = prepare(site);
    if (!status) {
        if (!work.upload)
            pump(&work, false);
        md_crew_run(work_staged, &work, (unsigned)least(work.total / md_tune.share + 1, MD_MAX_THREADS));
        /* A thread that filled the last chunks may have found another at the pump. */
        while (!work.status && work.issued < work.chunks)
            pump(&work, true);
        status = work.status;
        for (int i = 0; i < MD_RING_STREAMS && (work.upload || work.status); i++) {
            int finished = md_cuda.stream_finish(site->streams[i]);
            status = status ? status : finished;
        }
    }
    md_crew_return();
    return status;
}
