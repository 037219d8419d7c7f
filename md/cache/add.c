/* Misses: adding a region to the table, merged with its neighbours or in the gap between them. */
#include "table.h"

/* A merged region is at most this many times the request, so that a window that slides over a
 * large buffer pins a constant multiple of what it covers. */
enum { MERGE_FACTOR = 4, MERGE_FLOOR = 256 << 10 };

static void add_to_hash(md_region *region)
{
    md_region **chain = bucket(region->node.start);
    region->same_hash = *chain;
    *chain = region;
    for (int kept = 0; *chain && kept < MD_CHAIN_LIMIT; kept++)
        chain = &(*chain)->same_hash;
    *chain = NULL;
}

static void add(const md_request *request, md_region *region, md_region_ref *ref)
{
    region->key = request->key;
    region->cache = request->cache;
    region->mem_type = request->mem_type;
    region->cacheable = request->cacheable;
    region->exclusive = request->exclusive;
    region->thread = pthread_self();
    md_list_init(&region->refs);
    md_list_init(&region->queue);
    md_list_init(&region->inner);
    md_list_init(&region->nesting);
    region->node.subsets = 1 << MD_OUTERMOST;
    md_tree_insert(&md_table.tree, &region->node);
    if (region->findable)
        add_to_hash(region);
    md_table_attach(request, region, ref);
}

typedef struct {
    const md_request *request;
    md_region *region;
} merger;

static bool merge_neighbour(md_node *node, void *argument)
{
    const md_request *request = ((merger *)argument)->request;
    md_region *merged = ((merger *)argument)->region;
    const md_region *other = REGION(node);
    uintptr_t start = md_min(merged->node.start, node->start);
    uintptr_t end = md_max(merged->node.end, node->end);
    uint64_t bound = md_max((request->end - request->start) * MERGE_FACTOR, MERGE_FLOOR);
    /* Buffer ids prove one allocation, so device regions merge only within the same allocation. */
    bool joins = other->proof == MD_BY_WATCHER
        ? other->proved_start < merged->proved_end && merged->proved_start < other->proved_end
        : other->proved_start == merged->proved_start && other->proved_end == merged->proved_end;
    if (joins && is_ours(request, other) && other->cacheable &&
        !((other->access ^ request->access) & MD_REMOTE) &&
        end - start <= md_min(bound, request->max_length)) {
        merged->node.start = start;
        merged->node.end = end;
        merged->access |= other->access;
        merged->proved_start = md_min(merged->proved_start, other->proved_start);
        merged->proved_end = md_max(merged->proved_end, other->proved_end);
    }
    return false;
}

void md_cache_insert(const md_request *request, md_region *region, md_region_ref *ref, bool merge)
{
    region->node.start = request->start;
    region->node.end = request->end;
    region->access = request->access;
    LOCK_UNTIL_RETURN;
    /* Wait for unmaps in progress first. The event of an earlier unmap at these addresses would
     * otherwise arrive later, and be mistaken for the loss of this region. */
    bool settled = request->mem_type || md_table_settle();
    region->findable = request->findable && settled;
    region->proof = !request->mem_type && settled ? MD_BY_WATCHER : MD_BY_OWNER;
    merger merging = {request, region};
    if (merge && region->findable && request->cacheable)
        md_tree_walk_subset(md_table.tree, MD_OUTERMOST, request->start, request->end,
                            merge_neighbour, &merging);
    add(request, region, ref);
}

static bool has_key(md_node *node, void *key) { return REGION(node)->key == key; }

md_outcome md_cache_claim(const md_request *request, uintptr_t cursor, md_region *spare,
                          md_region_ref *ref, md_region **found)
{
    LOCK_UNTIL_RETURN;
    if (!request->mem_type && !md_table_settle())
        return MD_BUSY;
    if (!request->mem_type && request->cacheable)
        md_table_expire_unwatched(cursor, cursor + 1);
    void *key = (void *)request->key;
    md_region *next = REGION(md_tree_walk(md_table.tree, cursor, request->end, has_key, key));
    if (next && is_idle(next)) {
        bool inside = request->start <= next->node.start && next->node.end <= request->end;
        bool proved = next->proved_start <= md_max(request->used_start, next->node.start) &&
                      md_min(request->used_end, next->node.end) <= next->proved_end;
        if (!inside || !proved || !is_ours(request, next) || request->access & ~next->access)
            md_table_evict(next);
    }
    if (next && next->state != MD_LIVE)
        return next->state != MD_QUEUED && pthread_equal(next->thread, pthread_self()) ? MD_NESTED
                                                                                     : MD_BUSY;
    if (next && next->node.start <= cursor) {
        if (request->access & ~next->access)
            return MD_DENIED;
        md_table_attach(request, *found = next, ref);
        return MD_HIT;
    }
    uintptr_t end = next ? next->node.start : request->end;
    spare->node.start = spare->proved_start = cursor;
    spare->node.end = spare->proved_end = cursor + md_min(end - cursor, request->max_length);
    spare->access = request->access;
    spare->findable = true;
    spare->proof = request->mem_type ? MD_BY_OWNER : MD_BY_WATCHER;
    add(request, *found = spare, ref);
    return MD_NEW;
}

void md_cache_prove(md_region *region, md_proof proof, bool cacheable)
{
    LOCK_UNTIL_RETURN;
    region->proof = proof;
    region->cacheable &= cacheable;
}

/* Deals with an older region that the new one covers. If the new one can be kept, the old one is
 * hidden from hits, and queued for unpinning if it is idle. One that stays is nested in the new
 * one. Changing subsets leaves the tree's shape alone, so the walk may go on. */
static bool supersede(md_node *node, void *argument)
{
    md_region *region = argument, *old = REGION(node);
    if (old == region || old->key != region->key || old->cache != region->cache ||
        old->state != MD_LIVE || old->stale || old->access & ~region->access ||
        node->start < region->node.start || region->node.end < node->end ||
        md_max(old->proved_start, node->start) < region->proved_start ||
        region->proved_end < md_min(old->proved_end, node->end))
        return false;
    if (md_table_fits(region))
        old->findable = false;
    if (!old->findable && !old->ref_count)
        md_table_queue_unpin(old);
    else if (old->proof == region->proof && (region->findable || !old->findable))
        md_list_append(&region->inner, &old->nesting);
    md_table_classify(old);
    return false;
}

void md_cache_commit(md_region *region, unsigned access)
{
    LOCK_UNTIL_RETURN;
    region->state = MD_LIVE;
    region->access = (uint8_t)access;
    md_table_classify(region);
    if (!region->cache->stats.regions++)
        md_list_append(&md_table.caches, &region->cache->link);
    region->cache->stats.bytes += length(region);
    if (!region->stale)
        md_tree_walk_subset(md_table.tree, MD_OUTERMOST, region->node.start, region->node.end,
                            supersede, region);
    if (md_table_fits(region))
        md_table_make_room(region);
    if (!region->ref_count)
        md_table_set_idle(region);
}

void md_cache_forget(md_region *region)
{
    LOCK_UNTIL_RETURN;
    while (!md_list_empty(&region->refs))
        md_table_detach(MD_CONTAINER(region->refs.next, md_region_ref, link));
    md_tree_remove(&md_table.tree, &region->node);
    md_region **link = bucket(region->node.start);
    while (*link && *link != region)
        link = &(*link)->same_hash;
    if (*link)
        *link = region->same_hash;
}
