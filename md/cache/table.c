/* The region table's state, and how a region moves through its states. */
#include "table.h"

#include "base/thread.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>

enum { SETTLE_NANOSECONDS = 20000000 };

struct md_table md_table;
sem_t md_cache_wakeup;

static md_link unpin_queue;
static atomic_bool has_queued;
static _Atomic uint64_t last_unpin_seq, exposures;

void md_cache_reset(void)
{
    pthread_mutex_init(&md_table.lock, NULL);
    sem_init(&md_cache_wakeup, 0, 0);
    /* Write only to buckets that are in use, so that a forked child does not copy empty pages. */
    for (size_t i = 0; md_table.tree && i < 1 << MD_HASH_BITS; i++)
        if (md_table.by_start[i])
            md_table.by_start[i] = NULL;
    md_table.tree = NULL;
    md_list_init(&md_table.caches);
    md_list_init(&unpin_queue);
    has_queued = false;
}

void md_cache_init(md_cache *cache, uint64_t max_regions, uint64_t max_bytes)
{
    *cache = (md_cache){.max_regions = max_regions, .max_bytes = max_bytes, .users = 1};
    md_list_init(&cache->idle);
}

md_stats md_cache_stats(const md_cache *cache)
{
    LOCK_UNTIL_RETURN;
    return cache->stats;
}

/* Takes a region out of the nesting. Its inner regions pass to the region that it was nested in, or
 * become outermost if there is none. */
static void unnest(md_region *region)
{
    if (!md_list_empty(&region->nesting))
        md_list_splice(&region->nesting, &region->inner);
    md_list_remove(&region->nesting);
    while (!md_list_empty(&region->inner)) {
        md_region *inner = MD_CONTAINER(region->inner.next, md_region, nesting);
        md_list_remove(&inner->nesting);
        md_table_classify(inner);
        exposures++;
    }
}

void md_table_classify(md_region *region)
{
    bool leaving = region->stale || region->state > MD_LIVE;
    if (leaving)
        unnest(region);
    bool findable = region->state == MD_LIVE && region->findable;
    bool outermost = region->state <= MD_LIVE && md_list_empty(&region->nesting);
    unsigned subsets = findable << MD_FINDABLE | leaving << MD_LEAVING | outermost << MD_OUTERMOST;
    if (subsets != region->node.subsets)
        md_tree_set_subsets(md_table.tree, &region->node, subsets);
}

uint64_t md_cache_exposures(void) { return exposures; }

static void leave_idle(md_region *region)
{
    if (md_list_empty(&region->queue))
        return;
    md_list_remove(&region->queue);
    region->cache->idle_regions--;
    region->cache->idle_bytes -= length(region);
}

void md_table_queue_unpin(md_region *region)
{
    leave_idle(region);
    region->state = MD_QUEUED;
    region->unpin_seq = ++last_unpin_seq;
    md_table_classify(region);
    if (!--region->cache->stats.regions)
        md_list_remove(&region->cache->link);
    region->cache->stats.bytes -= length(region);
    md_list_append(&unpin_queue, &region->queue);
    has_queued = true;
}

void md_table_evict(md_region *region)
{
    region->cache->stats.evictions++;
    md_table_queue_unpin(region);
}

bool md_table_fits(const md_region *region)
{
    return region->cacheable && region->findable && region->cache->max_regions &&
           length(region) <= region->cache->max_bytes;
}

void md_table_make_room(const md_region *region)
{
    md_cache *cache = region->cache;
    while (cache->idle_regions >= cache->max_regions ||
           cache->idle_bytes > cache->max_bytes - length(region))
        md_table_evict(MD_CONTAINER(cache->idle.next, md_region, queue));
}

void md_table_set_idle(md_region *region)
{
    if (!md_table_fits(region)) {
        md_table_queue_unpin(region);
        return;
    }
    md_table_make_room(region);
    md_list_append(&region->cache->idle, &region->queue);
    region->cache->idle_regions++;
    region->cache->idle_bytes += length(region);
}

void md_table_attach(const md_request *request, md_region *region, md_region_ref *ref)
{
    leave_idle(region);
    region->ref_count++;
    ref->region = region;
    ref->start = md_max(request->used_start, region->node.start);
    ref->end = md_min(request->used_end, region->node.end);
    ref->owner = request->owner;
    ref->key = request->key;
    md_list_append(&region->refs, &ref->link);
    const md_region_ref *oldest = MD_CONTAINER(region->refs.next, md_region_ref, link);
    ref->oldest_ref = memcmp(&oldest->owner, &ref->owner, sizeof ref->owner) ? oldest : NULL;
}

void md_table_detach(md_region_ref *ref)
{
    md_list_remove(&ref->link);
    ref->region->ref_count--;
    ref->region = NULL;
}

void md_table_expire(md_region *region, uintptr_t start, uintptr_t end)
{
    if (region->state > MD_LIVE)
        return;
    region->cache->stats.invalidations += !region->stale;
    md_table.exclusive_losses += region->exclusive;
    region->stale = true;
    region->findable = false;
    md_table_classify(region);
    for (md_link *link = region->refs.next; link != &region->refs;) {
        md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        link = link->next;
        /* An exclusive region loses all its references, so that it is unpinned at once. While the
         * pin lasts, it would catch the copies of whatever is mapped at those addresses next. */
        if (region->exclusive || (ref->start < end && start < ref->end))
            md_table_detach(ref);
    }
    if (is_idle(region))
        md_table_queue_unpin(region);
}

bool md_table_settle(void)
{
    for (uint64_t deadline = 0; md_watcher_busy();) {
        uint64_t now = md_nanoseconds();
        if (deadline && now > deadline)
            return false;
        deadline = deadline ? deadline : now + SETTLE_NANOSECONDS;
        pthread_mutex_unlock(&md_table.lock);
        sched_yield();
        pthread_mutex_lock(&md_table.lock);
    }
    return true;
}

bool md_cache_settle(void)
{
    LOCK_UNTIL_RETURN;
    return md_table_settle();
}

bool md_cache_has_queued(void) { return has_queued; }

uint64_t md_cache_last_unpin_seq(void) { return last_unpin_seq; }

void md_cache_take_queued(md_link *list)
{
    md_list_init(list);
    LOCK_UNTIL_RETURN;
    while (!md_list_empty(&unpin_queue)) {
        md_region *region = MD_CONTAINER(unpin_queue.next, md_region, queue);
        md_list_remove(&region->queue);
        md_list_append(list, &region->queue);
        region->state = MD_UNPINNING;
        region->thread = pthread_self();
    }
    has_queued = false;
}

md_region *md_cache_walk_subset(md_subset subset, uintptr_t start, uintptr_t end, md_visitor *visit,
                                void *argument)
{
    LOCK_UNTIL_RETURN;
    return REGION(md_tree_walk_subset(md_table.tree, subset, start, end, visit, argument));
}

md_region *md_cache_walk(uintptr_t start, uintptr_t end, md_visitor *visit, void *argument)
{
    return md_cache_walk_subset(MD_ALL, start, end, visit, argument);
}
