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
        region->cacheable = false;
        release(ref);
    }
}

void md_cache_expire(md_region *region, uintptr_t start, uintptr_t end)
{
    LOCK_UNTIL_RETURN;
    md_table_expire(region, start, end);
}

typedef struct {
    const md_cache *cache;
    const void *domain;
    bool for_good;
    size_t evicted;
} eviction;

static bool evict_matching(md_node *node, void *argument)
{
    eviction *which = argument;
    md_region *region = REGION(node);
    if ((which->cache && region->cache != which->cache) ||
        (which->domain && region->domain != which->domain))
        return false;
    region->cacheable &= !which->for_good;
    if (is_idle(region)) {
        md_table_evict(region);
        which->evicted++;
    }
    return false;
}

size_t md_cache_evict(const md_cache *cache, const void *domain)
{
    eviction which = {cache, domain, false, 0};
    md_cache_walk(0, UINTPTR_MAX, evict_matching, &which);
    return which.evicted;
}

void md_cache_evict_range(uintptr_t start, uintptr_t end)
{
    md_cache_walk(start, end, evict_matching, &(eviction){0});
}

void md_cache_stop_keeping(md_cache *cache, const void *domain)
{
    if (cache && cache->users == 1)
        return;
    md_cache_walk(0, UINTPTR_MAX, evict_matching, &(eviction){cache, domain, true, 0});
}
