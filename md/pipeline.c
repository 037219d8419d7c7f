/* Copies that the CPU takes part in. Each seat has two pinned buffers and two streams, so that
 * it fills or empties one while the other is on the link. */
#include "copy.h"

#include <string.h>

enum {
    BUFFER = 4 << 20,
    LIST_BYTES = MD_LIST_ITEMS * sizeof(md_item),
    STAGING = 2 * (BUFFER + LIST_BYTES),
    STREAMING_FLOOR = 1024, /* a shorter copy does not repay the fence */
    HOST_PIECE = 1 << 20,
    HOST_SHARE = 2 << 20,    /* the least that repays waking a thread */
    CACHE_SIZED = 32 << 20,  /* a host copy up to this may be read next, from the cache */
    PORTABLE_AND_MAPPED = 1 | 2,
    NON_BLOCKING = 1,
};

md_tuning md_tune = {2 << 20, 256 << 10, 32, 0, 0, 512 << 10, 256};

/* Part of one block, or several whole ones. */
typedef struct {
    uint64_t first, count, offset, length;
} piece;

typedef struct {
    const md_pair *pair;
    uint64_t size, per_block, per_piece, pieces;
    atomic_uint_fast64_t next;
    atomic_int status;
    md_mover *move;
    md_site *site;
    md_handle context;
    bool kernel;
} job;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void divide(job *work, uint64_t size)
{
    const md_pair *pair = work->pair;
    work->size = size;
    work->per_block = (pair->length + size - 1) / size;
    work->per_piece = pair->length < size ? least(size / pair->length, MD_LIST_ITEMS) : 1;
    work->pieces = (pair->count + work->per_piece - 1) / work->per_piece * work->per_block;
}

static bool next_piece(job *work, piece *taken)
{
    uint64_t index = work->next++;
    if (index >= work->pieces || work->status)
        return false;
    taken->first = index / work->per_block * work->per_piece;
    taken->count = least(work->per_piece, work->pair->count - taken->first);
    taken->offset = index % work->per_block * work->size;
    taken->length = least(work->size, work->pair->length - taken->offset);
    return true;
}

static void move(const job *work, uintptr_t dst, uintptr_t src, uint64_t length)
{
    if (length < STREAMING_FLOOR || !work->move)
        memmove((void *)dst, (void *)src, length);
    else
        work->move((void *)dst, (void *)src, length);
}

static void work_on_host(void *argument, unsigned seat)
{
    job *work = argument;
    (void)seat;
    for (piece part; next_piece(work, &part);)
        for (uint64_t i = part.first; i < part.first + part.count; i++)
            move(work, md_block(&work->pair->dst, i) + part.offset,
                 md_block(&work->pair->src, i) + part.offset, part.length);
}

void md_copy_on_host(const md_pair *pair, bool wait_for_threads)
{
    uintptr_t dst = md_block(&pair->dst, 0), src = md_block(&pair->src, 0);
    uint64_t total = pair->length * pair->count;
    if (pair->count == 1 && (total < 2 * HOST_SHARE || (dst < src + total && src < dst + total))) {
        memmove((void *)dst, (void *)src, total);
        return;
    }
    job work = {.pair = pair, .move = total > CACHE_SIZED ? md_movers()[0] : NULL};
    divide(&work, HOST_PIECE);
    unsigned seats = (unsigned)least(total / HOST_SHARE, MD_MAX_THREADS);
    if (seats < 2 || !md_crew_run(work_on_host, &work, seats, wait_for_threads))
        work_on_host(&work, 0);
}

static int prepare(job *work, unsigned seat, uintptr_t *memory)
{
    static struct {
        void *memory;
        uint64_t id;
    } staging[MD_MAX_THREADS];
    /* It dies with the context that it was allocated in. */
    if (!staging[seat].memory || md_cuda_buffer_id((uintptr_t)staging[seat].memory) != staging[seat].id) {
        int status = md_cuda.host_alloc(&staging[seat].memory, STAGING, PORTABLE_AND_MAPPED);
        if (status) {
            staging[seat].memory = NULL;
            return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
        }
        staging[seat].id = md_cuda_buffer_id((uintptr_t)staging[seat].memory);
    }
    *memory = (uintptr_t)staging[seat].memory;
    for (int i = 0; i < 2; i++) {
        md_handle made, *stream = &work->site->streams[seat][i];
        int status = *stream ? 0 : md_cuda.stream_create(&made, NON_BLOCKING);
        if (status)
            return status;
        *stream = *stream ? *stream : made;
    }
    return 0;
}

/* Between the pageable side and a buffer. */
static void on_cpu(const job *work, const piece *part, uintptr_t buffer)
{
    const md_pair *pair = work->pair;
    for (uint64_t i = part->first; i < part->first + part->count; i++, buffer += part->length)
        if (pair->src.host)
            move(work, buffer, md_block(&pair->src, i) + part->offset, part->length);
        else
            move(work, md_block(&pair->dst, i) + part->offset, buffer, part->length);
}

/* Between a buffer and the GPU's side. */
static int on_link(const job *work, const piece *part, uintptr_t buffer, md_handle stream)
{
    const md_pair *pair = work->pair;
    md_item *items = (md_item *)(buffer + BUFFER);
    bool kernel = work->kernel && part->count > 1;
    int status = 0;
    for (uint64_t i = 0; i < part->count && !status; i++, buffer += part->length) {
        uintptr_t far = md_block(pair->src.host ? &pair->dst : &pair->src, part->first + i) + part->offset;
        md_item item = pair->src.host ? (md_item){far, buffer} : (md_item){buffer, far};
        if (kernel)
            items[i] = item;
        else
            status = md_cuda.copy(item.dst, item.src, part->length, stream);
    }
    return kernel ? md_site_launch(work->site, items, part->count, part->length, true, stream) : status;
}

static int run_seat(job *work, uintptr_t memory, md_handle *streams)
{
    bool upload = work->pair->src.host, busy[2] = {false, false};
    piece parts[2];
    int status = 0;
    for (int turn = 0, idle = 0; idle < 2; turn = !turn) {
        uintptr_t buffer = memory + (uintptr_t)turn * (STAGING / 2);
        if (busy[turn]) {
            int finished = md_cuda.stream_finish(streams[turn]);
            status = status ? status : finished;
            if (!upload && !status)
                on_cpu(work, &parts[turn], buffer);
        }
        busy[turn] = !status && next_piece(work, &parts[turn]);
        idle = busy[turn] ? 0 : idle + 1;
        if (busy[turn] && upload)
            on_cpu(work, &parts[turn], buffer);
        if (busy[turn])
            status = on_link(work, &parts[turn], buffer, streams[turn]);
    }
    return status;
}

static void work_staged(void *argument, unsigned seat)
{
    job *work = argument;
    md_scope scope;
    uintptr_t memory;
    int status = md_cuda_enter(-1, work->context, &scope);
    if (!status) {
        status = prepare(work, seat, &memory);
        if (!status)
            status = run_seat(work, memory, work->site->streams[seat]);
        md_cuda_leave(&scope);
    }
    if (status)
        work->status = status;
}

int md_stage(const md_pair *pair, md_site *site, md_handle context, bool kernel, uint64_t *staging)
{
    uint64_t total = pair->length * pair->count, size = md_tune.chunk;
    unsigned seats = (unsigned)least(total / md_tune.share + 1, md_thread_limit);
    /* Several pieces a seat, or the link waits for the first and the CPU for the last. */
    while (size > md_tune.floor && total / size < 8 * seats)
        size /= 2;
    job work = {.pair = pair, .site = site, .context = context, .kernel = kernel};
    unsigned choice = pair->src.host ? md_tune.stores_up : md_tune.stores_down;
    work.move = choice == 9 ? NULL : md_movers()[choice];
    divide(&work, size);
    md_crew_run(work_staged, &work, seats, true);
    *staging = STAGING;
    return work.status;
}
