/* Hits: finding a region that serves a request, and whose proof stands. */
#include "table.h"

#include <string.h>

enum { OWNERS_SEARCHED = 8 }; /* how many references a hit searches for its own owner */

/* If an open registration has the same owner at the same address and size, that owner keeps the
 * pages mapped. The lookup can then skip the system call that asks whether an munmap is in
 * progress. */
static bool has_live_owner(const md_request *request, const md_region *region)
{
    if (request->verification && region->vouched == request->verification)
        return true;
    const md_link *link = region->refs.next;
    for (int i = 0; link != &region->refs && i < OWNERS_SEARCHED; i++) {
        const md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        if (ref->owner.object && !memcmp(&ref->owner, &request->owner, sizeof ref->owner))
            return true;
        link = link->next;
    }
    return false;
}

typedef struct {
    const md_request *request;
    bool by_watcher; /* nothing but the watcher proves the region that was found */
} search;

static bool serves(md_node *node, void *argument)
{
    search *state = argument;
    const md_request *request = state->request;
    const md_region *region = REGION(node);
    if (!is_ours(request, region) || node->end < request->end ||
        request->access & ~region->access || request->used_start < region->proved_start ||
        request->used_end > region->proved_end)
        return false;
    if (region->indivisible && !region->ref_count && length(region) > request->end - request->start)
        return false;
    if (region->proof == MD_BY_ID || has_live_owner(request, region))
        return true;
    return state->by_watcher = region->proof == MD_BY_WATCHER && md_watcher_trusted();
}

static md_region *lookup(search *state)
{
    const md_request *request = state->request;
    state->by_watcher = false;
    for (md_region *region = *bucket(request->start); region; region = region->same_hash)
        if (region->node.start == request->start && serves(&region->node, state))
            return region;
    uintptr_t last = request->end - 1;
    return REGION(
        md_tree_walk_subset(md_table.tree, MD_FINDABLE, last, request->start + 1, serves, state));
}

/* Looks up again, after waiting for unmaps in progress and checking each mapping of the region. */
static md_region *lookup_carefully(search *state)
{
    md_region *region;
    for (int i = 0; i < MD_MOST_CHECKS && md_table_settle() && (region = lookup(state)); i++) {
        if (!state->by_watcher || (md_table_check_mappings(region) && !region->stale))
            return region;
    }
    return NULL;
}

md_region *md_cache_find(const md_request *request, md_region_ref *ref)
{
    if (!request->findable)
        return NULL;
    search state = {request, false};
    LOCK_UNTIL_RETURN;
    md_region *region = lookup(&state);
    /* Prefetch its neighbours in the idle list, so that they load during the system call below. */
    if (region) {
        __builtin_prefetch(region->queue.prev, 1);
        __builtin_prefetch(region->queue.next, 1);
    }
    if (region && state.by_watcher && !md_table_is_plainly_fresh(request, region))
        region = lookup_carefully(&state);
    if (region)
        md_table_attach(request, region, ref);
    return region;
}

static bool is_next_exclusive(md_node *node, void *argument)
{
    const md_region *region = REGION(node), *last = argument;
    return region->exclusive && region->state <= MD_LIVE && !region->stale &&
           (!last || md_tree_follows(node, last->node.start, (uintptr_t)last));
}

md_region *md_cache_ref_exclusive(uintptr_t start, uintptr_t end, const md_region *last,
                                  md_region_ref *ref)
{
    uintptr_t from = last ? md_max(start, last->node.start) : start;
    LOCK_UNTIL_RETURN;
    md_region *region =
        REGION(md_tree_walk(md_table.tree, from, end, is_next_exclusive, (void *)last));
    if (region)
        md_table_attach(&(md_request){.used_start = start, .used_end = end}, region, ref);
    return region;
}

void md_cache_ref_pending(md_region *region, uintptr_t start, uintptr_t end, md_region_ref *ref)
{
    LOCK_UNTIL_RETURN;
    if (!region->stale)
        md_table_attach(&(md_request){.used_start = start, .used_end = end}, region, ref);
}
