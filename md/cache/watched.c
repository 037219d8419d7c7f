/* Regions that the watcher proves: what its events do to them, and the losses that send none. */
#include "table.h"

#include <unistd.h>

static uintptr_t page_below(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }
static uintptr_t page_above(uintptr_t address) { return page_below(address - 1) + getpagesize(); }

bool md_table_check_mappings(md_region *region)
{
    /* Only a cacheable region is known to have been anonymous memory, which the probes need. */
    if (region->proof != MD_BY_WATCHER || region->state != MD_LIVE || !region->cacheable ||
        region->stale)
        return true;
    /* An unmap that begins after this call cannot end while we hold the mutex. */
    if (md_watcher_busy())
        return false;
    uintptr_t start = page_below(region->node.start), end = page_above(region->node.end);
    region->mapping_start = region->mapping_end = 0;
    for (uintptr_t reach; start < end && (reach = md_watcher_reach(start, end)) > start;) {
        if (reach - start > region->mapping_end - region->mapping_start) {
            region->mapping_start = start;
            region->mapping_end = reach;
        }
        start = reach;
    }
    if (start < end && md_watcher_busy())
        return false;
    if (start < end)
        md_table_expire(region, start, end);
    return true;
}

static bool is_undecided(md_node *node, void *unused)
{
    (void)unused;
    return !md_table_check_mappings(REGION(node));
}

void md_table_expire_unwatched(uintptr_t start, uintptr_t end)
{
    for (int i = 0; i < MD_MOST_CHECKS; i++)
        if (!md_tree_walk(md_table.tree, start, end, is_undecided, NULL) || !md_table_settle())
            return;
}

/* One call can ask about only one mapping. So for a buffer that lies in several, as large NumPy
 * arrays do, this asks about the mapping that has most of the buffer. */
bool md_table_is_plainly_fresh(const md_request *request, const md_region *region)
{
    if (!region->cacheable)
        return !md_watcher_busy();
    uintptr_t start = page_below(request->used_start), end = page_above(request->used_end);
    uintptr_t from = md_max(start, region->mapping_start), to = md_min(end, region->mapping_end);
    bool has_most = from < to && to - from >= (end - start) / 2;
    return has_most ? md_watcher_covers(from, to) : md_watcher_covers(start, end);
}

static bool expire_watched(md_node *node, void *argument)
{
    const md_node *gone = argument;
    if (REGION(node)->proof == MD_BY_WATCHER)
        md_table_expire(REGION(node), gone->start, gone->end);
    return false;
}

static void pages_gone(uintptr_t start, uintptr_t end)
{
    md_node gone = {.start = start, .end = end};
    md_tree_walk(md_table.tree, start, end, expire_watched, &gone);
    if (md_cache_has_queued())
        sem_post(&md_cache_wakeup);
}

md_watcher_problem md_cache_start_watcher(void)
{
    return md_watcher_start(&md_table.lock, pages_gone, md_table_expire_unwatched);
}
