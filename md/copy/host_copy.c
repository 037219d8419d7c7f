/* Copies between two host buffers, on several threads if they are large. */
#include "copy.h"

#include <string.h>

enum {
    STREAMING_FLOOR = 1024, /* a shorter copy does not repay the fence */
    HOST_SLICE = 1 << 20,
    HOST_SHARE = 2 << 20,
    CACHE_SIZED = 32 << 20, /* a host copy up to this may be read next, from the cache */
};

typedef struct {
    const md_pair *pair;
    md_mover *move; /* NULL for memmove */
    uint64_t total;
    atomic_uint_fast64_t next; /* slice */
} job;

bool md_next_part(const md_pair *pair, uint64_t *cursor, uint64_t end, md_item *part,
                  uint64_t *length)
{
    if (*cursor >= end)
        return false;
    uint64_t block = *cursor / pair->length, offset = *cursor % pair->length;
    *part = (md_item){md_block_address(&pair->dst, block) + offset,
                      md_block_address(&pair->src, block) + offset};
    *cursor += *length = md_min(pair->length - offset, end - *cursor);
    return true;
}

void md_move(md_mover *move, uintptr_t dst, uintptr_t src, uint64_t length)
{
    if (length < STREAMING_FLOOR || !move)
        memmove((void *)dst, (void *)src, length);
    else
        move((void *)dst, (void *)src, length);
}

static void work_on_host(void *argument)
{
    job *work = argument;
    md_item part;
    for (uint64_t start, length; (start = work->next++ * HOST_SLICE) < work->total;) {
        uint64_t end = md_min(start + HOST_SLICE, work->total);
        while (md_next_part(work->pair, &start, end, &part, &length))
            md_move(work->move, part.dst, part.src, length);
    }
}

void md_copy_on_host(const md_pair *pair, bool wait_for_threads)
{
    uintptr_t dst = md_block_address(&pair->dst, 0), src = md_block_address(&pair->src, 0);
    uint64_t total = pair->length * pair->count;
    if (pair->count == 1 && dst < src + total && src < dst + total) {
        memmove((void *)dst, (void *)src, total);
        return;
    }
    job work = {.pair = pair, .total = total};
    work.move = total > CACHE_SIZED ? md_movers()[0] : NULL;
    unsigned wanted = (unsigned)md_min(total / HOST_SHARE, MD_MAX_THREADS);
    if (wanted < 2 || !md_workers_take(wait_for_threads)) {
        work_on_host(&work);
        return;
    }
    md_workers_run(work_on_host, &work, wanted);
    md_workers_return();
}
