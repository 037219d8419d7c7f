/* What the parts of the cache share: table.c has a region's life, and cache_*.c the calls of
 * cache.h. All of these functions need the mutex. */
#pragma once

#include "cache.h"

enum { MD_HASH_BITS = 17 };

extern struct md_table {
    pthread_mutex_t lock;
    md_node *tree;
    /* Most hits start where their region does. This finds those in constant time. */
    md_region *by_start[1 << MD_HASH_BITS];
} md_table;

#define REGION(node) ((md_region *)(node))
#define LOCKED                                                                                 \
    for (bool once = !pthread_mutex_lock(&md_table.lock); once;                                \
         once = pthread_mutex_unlock(&md_table.lock))

static inline uint64_t length(const md_region *region)
{
    return region->node.end - region->node.start;
}

static inline md_region **bucket(uintptr_t start)
{
    return &md_table.by_start[(uint64_t)start * 0x9e3779b97f4a7c15u >> (64 - MD_HASH_BITS)];
}

static inline bool is_idle(const md_region *region)
{
    return region->state == MD_LIVE && !region->ref_count;
}

static inline bool is_ours(const md_request *request, const md_region *region)
{
    return region->key == request->key && region->state == MD_LIVE && region->findable &&
           region->mem_type == request->mem_type &&
           (region->cache == request->cache || (region->exclusive && region->ref_count));
}

void md_table_attach(const md_request *request, md_region *region, md_region_ref *ref);
void md_table_detach(md_region_ref *ref);

/* Whether a region may stay once it is idle; if so, the other evicts until it has a place. */
bool md_table_fits(const md_region *region);
void md_table_make_room(const md_region *region);
/* For a region that has lost its last hold: keeps it or buries it. */
void md_table_set_idle(md_region *region);

/* Makes an idle region QUEUED. The second also counts it. */
void md_table_queue_unpin(md_region *region);
void md_table_evict(md_region *region);
void md_table_expire(md_region *region, uintptr_t start, uintptr_t end);

/* As md_cache_settle. It lets go of the mutex while it waits. */
bool md_table_settle(void);
