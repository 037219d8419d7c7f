/* What table.c and watched.c share with the files that implement the calls of cache.h. Call
 * the functions here only with the table's mutex locked. */
#pragma once

#include "cache.h"

enum { MD_HASH_BITS = 17, MD_CHAIN_LIMIT = 8 };

extern struct md_table {
    pthread_mutex_t lock;
    md_node *tree;
    md_link caches;
    uint64_t exclusive_losses;
    /* Most hits start where their region does. This finds those in constant time. A chain has only
     * its newest MD_CHAIN_LIMIT regions, and the tree finds the others. */
    md_region *by_start[1 << MD_HASH_BITS];
} md_table;

#define REGION(node) ((md_region *)(node))

static inline void unlock(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }

/* Takes the table's mutex, and releases it when the function returns. */
#define LOCK_UNTIL_RETURN                                                                          \
    __attribute__((cleanup(unlock))) pthread_mutex_t *locked = &md_table.lock;                     \
    pthread_mutex_lock(locked)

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

/* Whether a region may serve this request's domain and context. Contexts share an exclusive region
 * while it is in use, because its pages cannot be pinned twice. */
static inline bool is_ours(const md_request *request, const md_region *region)
{
    return region->key == request->key && region->state == MD_LIVE && region->findable &&
           region->mem_type == request->mem_type &&
           (region->cache == request->cache || (region->exclusive && region->ref_count));
}

/* Puts a region in the subsets that it belongs to. Call this after changing its state, its nesting,
 * `findable` or `stale`. */
void md_table_classify(md_region *region);

/* Makes `ref` a reference to the region, for the request's bytes and owner. */
void md_table_attach(const md_request *request, md_region *region, md_region_ref *ref);
/* Takes a reference off its region. The caller deals with a region that this leaves idle. */
void md_table_detach(md_region_ref *ref);

/* Whether this region may stay pinned while idle, given its flags and the cache's limits. */
bool md_table_fits(const md_region *region);
/* Evicts the oldest idle regions until this one fits. */
void md_table_make_room(const md_region *region);
/* Puts a region that has lost its last reference on the idle list if it fits, and otherwise queues
 * it for unpinning. */
void md_table_set_idle(md_region *region);

/* Queues an idle region for unpinning. */
void md_table_queue_unpin(md_region *region);
/* Queues an idle region for unpinning, and counts an eviction. */
void md_table_evict(md_region *region);
/* Does the work of md_cache_expire. */
void md_table_expire(md_region *region, uintptr_t start, uintptr_t end);

/* Does the work of md_cache_settle. It unlocks the mutex while it waits. */
bool md_table_settle(void);

/* watched.c */

/* How often a check that other threads' unmaps keep disturbing is tried. */
enum { MD_MOST_CHECKS = 16 };

/* Asks in one system call whether no unmap is in progress, and the request's pages are still in a
 * watched mapping. False means only that md_table_check_mappings must decide. */
bool md_table_is_plainly_fresh(const md_request *request, const md_region *region);
/* Expires a region unless all its mappings are still watched, and notes the largest of them.
 * Returns false if an unmap in progress, which fails the probes too, left that undecided. */
bool md_table_check_mappings(md_region *region);
/* Expires the cacheable regions in a range whose mappings were replaced with no event, as
 * shmat(SHM_REMAP) does it. It unlocks the mutex while it waits for an unmap in progress. */
void md_table_expire_unwatched(uintptr_t start, uintptr_t end);
