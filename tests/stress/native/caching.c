/* The cache and the watcher, driven as md/py/cache/acquire.c drives them but with no GIL.
 *
 * Each thread maps, registers and unmaps blocks of its own, whose addresses the others reuse. A
 * "pin" notes its block's number, which a hit must find unchanged. All of them also claim ranges
 * of one common block in an exclusive domain, where no page may be pinned twice. */
#include "stress.h"

#include "cache/cache.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGES = 8, ROUNDS = 3000, MAX_REGIONS = 6 };

static md_cache cache;
static char shared_domain, exclusive_domain;
static uintptr_t page, common;
static atomic_int pins_of[PAGES];
static atomic_long outstanding, hits, blocks;

static uintptr_t map_block(uintptr_t at)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    void *block = mmap((void *)at, PAGES * page, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(block != MAP_FAILED);
    return (uintptr_t)block;
}

static md_request random_request(uintptr_t block, bool exclusive)
{
    uintptr_t first = random_below(PAGES), count = 1 + random_below(PAGES - first);
    uintptr_t start = block + first * page, end = start + count * page;
    return (md_request){
        .cache = &cache, .key = exclusive ? &exclusive_domain : &shared_domain,
        .start = start, .end = end, .used_start = start, .used_end = end,
        .max_length = UINT64_MAX, .access = exclusive || random_below(2) ? MD_READ : MD_WRITE,
        .findable = true, .cacheable = true, .exclusive = exclusive,
    };
}

static void count_pins(const md_region *region, int change)
{
    for (uintptr_t at = region->node.start; region->exclusive && at < region->node.end; at += page)
        CHECK((pins_of[(at - common) / page] += change) == (change > 0));
    outstanding += change;
}

static void pin(md_region *region, long number)
{
    md_watch watch = region->proof == MD_BY_WATCHER
                         ? md_watcher_add(region->node.start, region->node.end) : MD_UNWATCHED;
    md_cache_prove(region, watch ? MD_BY_WATCHER : MD_BY_OWNER, watch == MD_WATCHED_FULLY);
    region->handle = (void *)number;
    count_pins(region, 1);
    md_cache_commit(region, region->access);
}

static void drain_unpins(void)
{
    md_link unpin_queue;
    md_cache_take_queued(&unpin_queue);
    while (!md_list_empty(&unpin_queue)) {
        md_region *region = MD_CONTAINER(unpin_queue.next, md_region, queue);
        md_list_remove(&region->queue);
        count_pins(region, -1);
        md_cache_forget(region);
        free(region);
    }
}

static void ref_shared(uintptr_t block, long number, md_region_ref *ref)
{
    md_request request = random_request(block, false);
    md_region *region = md_cache_find(&request, ref);
    hits += region != NULL;
    if (!region) {
        CHECK(region = calloc(1, sizeof *region));
        region->proved_start = request.start;
        region->proved_end = request.end;
        md_cache_insert(&request, region, ref, true);
        pin(region, number);
    }
    CHECK(region->handle == (void *)number);
    CHECK(region->node.start <= request.start && request.end <= region->node.end);
    CHECK(!(request.access & ~region->access));
    /* Last, since ThreadSanitizer sees the order that the mutex makes, but not an unmap's. */
    CHECK(md_ref_region(ref) == region);
}

static void use_own_block(void)
{
    uintptr_t block = map_block(0);
    for (int life = 0; life < 2; life++) {
        long number = ++blocks;
        md_region_ref refs[4] = {0};
        for (int i = 0; i < 4; i++) {
            ref_shared(block, number, &refs[i]);
            if (random_below(2))
                md_cache_release(&refs[i]);
        }
        if (life)
            CHECK(!munmap((void *)block, PAGES * page));
        else if (random_below(2))
            map_block(block);
        else
            CHECK(!madvise((void *)block, PAGES * page, MADV_DONTNEED));
        for (int i = 0; i < 4; i++)
            md_cache_release(&refs[i]);
    }
}

static void use_common_block(void)
{
    md_request request = random_request(common, true);
    md_region_ref refs[PAGES] = {0}, copy = {0};
    int count = 0;
    for (uintptr_t cursor = request.start; cursor < request.end;) {
        md_region *spare = calloc(1, sizeof *spare), *found = NULL;
        CHECK(spare);
        md_outcome outcome = md_cache_claim(&request, cursor, spare, &refs[count], &found);
        CHECK(outcome == MD_NEW || outcome == MD_HIT || outcome == MD_BUSY);
        if (outcome == MD_NEW)
            pin(spare, 0);
        else
            free(spare);
        if (found) {
            cursor = found->node.end;
            count++;
        } else {
            drain_unpins();
            sched_yield();
        }
    }
    CHECK(md_cache_ref_exclusive(request.start, request.end, NULL, &copy) == refs[0].region);
    for (uintptr_t at = request.start; at < request.end; at += page)
        CHECK(pins_of[(at - common) / page] == 1);
    while (count--)
        md_cache_release(&refs[count]);
    md_cache_release(&copy);
}

static void work(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        use_own_block();
        use_common_block();
        if (!random_below(50))
            md_cache_evict(&cache, NULL);
        if (md_cache_has_queued())
            drain_unpins();
    }
}

void stress_cache(void)
{
    page = (uintptr_t)getpagesize();
    common = map_block(0);
    md_cache_reset();
    md_cache_init(&cache, MAX_REGIONS, 4 * PAGES * page);
    const char *problem = md_cache_start_watcher().reason;
    if (problem)
        printf("the watcher is left out: %s\n", problem);
    in_threads(work);
    CHECK(cache.idle_regions <= MAX_REGIONS);
    md_cache_evict(&cache, NULL);
    drain_unpins();
    md_stats stats = md_cache_stats(&cache);
    CHECK(!outstanding && !stats.regions && !stats.bytes && !cache.idle_bytes);
    CHECK(problem || (hits > ROUNDS && stats.invalidations > ROUNDS && stats.evictions));
}
