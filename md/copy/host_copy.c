/* Copies between host buffers, on several threads if they are large. */
#include "host.h"

#include "base/maps.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
    SHARE = 2 << 20, /* the least that repays waking a thread */
    SLICES_AT_ONCE = 16,
    CACHE_SIZED = 32 << 20, /* a copy up to this may be read next, from the cache */
    POPULATE_STEP = 8 << 20,
    POPULATE_WRITE = 23, /* Linux 5.14; the headers at build time may be older */
};

typedef struct {
    const md_pair *pairs, *end;
    bool streaming;
    atomic_uint_fast64_t next; /* slice, counted through all pairs */
} job;

static void copy_slices(void *argument)
{
    job *work = argument;
    const md_pair *pair = work->pairs;
    uint64_t first = 0; /* the number of this pair's first slice */
    md_grid grid;
    md_box slice;
    md_slices_of(pair, &grid);
    for (;;) {
        uint64_t number = atomic_fetch_add(&work->next, SLICES_AT_ONCE);
        for (uint64_t last = number + SLICES_AT_ONCE; number < last; number++) {
            for (; number >= first + grid.boxes; md_slices_of(pair, &grid)) {
                first += grid.boxes;
                if (++pair == work->end)
                    return;
            }
            md_copy_slice(md_cut_box(pair, &grid, number - first, &slice), work->streaming);
        }
    }
}

typedef struct {
    uintptr_t start, end;
    atomic_uintptr_t next;
} pages;

static void populate_steps(void *argument)
{
    pages *range = argument;
    for (uintptr_t at; (at = atomic_fetch_add(&range->next, POPULATE_STEP)) < range->end;) {
        uintptr_t start = md_max(at, range->start);
        /* After a failure the copy itself faults the pages in. */
        madvise((void *)start, md_min(at + POPULATE_STEP, range->end) - start, POPULATE_WRITE);
    }
}

/* The threads of a copy work side by side within one huge page, so each would clear a page of its
 * own at the first touch and all but one would be thrown away. Here each thread gets whole pages.
 */
void md_populate(const md_pair *pairs, uint64_t count)
{
    for (const md_pair *pair = pairs; pair < pairs + count; pair++) {
        uintptr_t start, end, page = (uintptr_t)getpagesize();
        if (!pair->dst.host || md_pair_bytes(pair) < 2 * POPULATE_STEP)
            continue;
        md_side_range(pair, true, &start, &end);
        uintptr_t middle = start + (end - start) / 2;
        if (end - start == md_pair_bytes(pair) && md_maps_absent(middle, middle + 1)) {
            pages range = {start & -page, end & -page, start & -(uintptr_t)POPULATE_STEP};
            md_workers_run(populate_steps, &range,
                           (unsigned)md_min((end - start) / POPULATE_STEP, MD_MAX_THREADS));
        }
    }
}

void md_copy_on_host(const md_pair *pairs, uint64_t count, bool may_wait)
{
    uint64_t total = 0;
    for (uint64_t i = 0; i < count; i++)
        total += md_pair_bytes(&pairs[i]);
    job work = {pairs, pairs + count, total > CACHE_SIZED, 0};
    unsigned wanted = (unsigned)md_min(total / SHARE, MD_MAX_THREADS);
    if (wanted > 1 && md_workers_take(may_wait && total >= MD_LARGE_JOB)) {
        md_populate(pairs, count);
        md_workers_run(copy_slices, &work, wanted);
        md_workers_return();
    } else if (count) {
        copy_slices(&work);
    }
}

void md_set_source_aside(md_pair *pair, uintptr_t address, bool may_wait)
{
    md_box box;
    md_pack_side(md_box_of(pair, &box), true, address);
    md_copy_on_host(&box.pair, 1, may_wait);
    md_pack_side(pair, false, address);
}
