/* Releasing references, expiring stale regions and evicting idle ones. */
#include "table.h"

md_region *md_ref_region(const md_region_ref *ref)
{
    LOCK_UNTIL_RETURN;
    return ref->region;
}

static void release(md_region_ref *ref)
{
    md_region *region = ref->region;
    md_table_detach(ref);
    if (is_idle(region))
        md_table_set_idle(region);
}

void md_cache_release(md_region_ref *ref)
{
    LOCK_UNTIL_RETURN;
    if (ref->region)
        release(ref);
}

void md_cache_abandon(md_region_ref *ref, uintptr_t start, uintptr_t end)
{
    LOCK_UNTIL_RETURN;
    md_region *region = ref->region;
    if (region && region->proof == MD_BY_OWNER) {
        md_table_expire(region, start, end);
    } else if (region) {
        /* The region has a proof besides its owner, so its pages may still be there and have a new
         * user. Release only this reference. */
        region->cache->stats.invalidations++;
        md_table.exclusive_losses += region->exclusive;
        region->cacheable = false;
        release(ref);
    }
}

void md_cache_expire(md_region *region, uintptr_t start, uintptr_t end)
{
    LOCK_UNTIL_RETURN;
    md_table_expire(region, start, end);
}

uint64_t md_cache_exclusive_losses(void)
{
    LOCK_UNTIL_RETURN;
    return md_table.exclusive_losses;
}

static size_t evict_idle(const md_cache *cache, const void *domain)
{
    size_t evicted = 0;
    for (md_link *link = cache->idle.next; link != &cache->idle;) {
        md_region *region = MD_CONTAINER(link, md_region, queue);
        link = link->next;
        if (!domain || region->domain == domain) {
            md_table_evict(region);
            evicted++;
        }
    }
    return evicted;
}

size_t md_cache_evict(const md_cache *cache, const void *domain)
{
    LOCK_UNTIL_RETURN;
    if (cache)
        return evict_idle(cache, domain);
    size_t evicted = 0;
    for (md_link *link = md_table.caches.next; link != &md_table.caches;) {
        cache = MD_CONTAINER(link, md_cache, link);
        link = link->next;
        evicted += evict_idle(cache, domain);
    }
    return evicted;
}

static bool evict_if_idle(md_node *node, void *unused)
{
    (void)unused;
    if (is_idle(REGION(node)))
        md_table_evict(REGION(node));
    return false;
}

void md_cache_evict_range(uintptr_t start, uintptr_t end)
{
    md_cache_walk_subset(MD_FINDABLE, start, end, evict_if_idle, NULL);
}

static bool stop_keeping(md_node *node, void *domain)
{
    if (REGION(node)->domain != domain)
        return false;
    REGION(node)->cacheable = false;
    return evict_if_idle(node, NULL);
}

void md_cache_stop_keeping(md_cache *cache, const void *domain)
{
    LOCK_UNTIL_RETURN;
    if (cache) {
        cache->max_regions = 0;
        evict_idle(cache, NULL);
    } else {
        md_tree_walk(md_table.tree, 0, UINTPTR_MAX, stop_keeping, (void *)domain);
    }
}
