/* Hits: finding a region that serves a request, and whose proof stands. */
#include "table.h"

#include <string.h>

enum { WITNESSES = 8 }; /* how many holds a hit looks through for its own owner */

/* An owner that is registered and has not moved cannot have been unmapped by a thread that is
 * still on its way, so it spares the question to the kernel. */
static bool has_witness(const md_request *request, const md_region *region)
{
    const md_link *link = region->holds.next;
    for (int i = 0; link != &region->holds && (i < WITNESSES || request->audited); i++) {
        const md_hold *hold = MD_CONTAINER(link, md_hold, link);
        if (hold->owner.object && !memcmp(&hold->owner, &request->owner, sizeof hold->owner))
            return true;
        if (request->audited && region->proof == MD_BY_OWNER && hold->owner.object &&
            hold->owner.start <= request->used_start && request->used_end <= hold->owner.end)
            return true;
        link = link->next;
    }
    return false;
}

typedef struct {
    const md_request *request;
    bool settled, needs_settling;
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
    if (region->indivisible && !region->holders && length(region) > request->end - request->start)
        return false;
    if (region->proof == MD_BY_ID || has_witness(request, region))
        return true;
    state->needs_settling = region->proof == MD_BY_WATCHER && !state->settled;
    return region->proof == MD_BY_WATCHER;
}

static md_region *lookup(search *state)
{
    const md_request *request = state->request;
    for (md_region *region = *bucket(request->start); region; region = region->same_hash)
        if (region->node.start == request->start && serves(&region->node, state))
            return region;
    uintptr_t last = request->end - 1;
    return REGION(md_tree_walk(md_table.tree, last, request->start + 1, serves, state));
}

md_region *md_cache_find(const md_request *request, md_hold *hold)
{
    if (!request->findable)
        return NULL;
    search state = {request, false, false};
    md_region *region = NULL;
    LOCKED {
        region = lookup(&state);
        if (region) { /* its idle neighbours arrive while the kernel is asked */
            __builtin_prefetch(region->queue.prev, 1);
            __builtin_prefetch(region->queue.next, 1);
        }
        if (region && state.needs_settling && md_watcher_busy()) {
            state.settled = md_table_settle();
            region = state.settled ? lookup(&state) : NULL;
        }
        if (region)
            md_table_attach(request, region, hold);
    }
    return region;
}

static bool is_next_exclusive(md_node *node, void *argument)
{
    const md_region *region = REGION(node), *last = argument;
    return region->exclusive && region->state <= MD_LIVE && !region->stale &&
           (!last || md_tree_follows(node, last->node.start, (uintptr_t)last));
}

md_region *md_cache_keep(uintptr_t start, uintptr_t end, const md_region *last, md_hold *hold)
{
    uintptr_t from = last ? md_most(start, last->node.start) : start;
    md_region *region = NULL;
    LOCKED {
        region = REGION(md_tree_walk(md_table.tree, from, end, is_next_exclusive, (void *)last));
        if (region)
            md_table_attach(&(md_request){.used_start = start, .used_end = end}, region, hold);
    }
    return region;
}

void md_cache_keep_pending(md_region *region, uintptr_t start, uintptr_t end, md_hold *hold)
{
    LOCKED if (!region->stale)
        md_table_attach(&(md_request){.used_start = start, .used_end = end}, region, hold);
}
