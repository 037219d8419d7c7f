/* Domains and their regions: lifetimes, unpinning, and the proof for device memory. */
#pragma once

#include "py/base/runtime.h"

#include "cache/cache.h"

/* domain.c defines the type, and region.c shuts a domain down. */

typedef struct {
    PyObject_HEAD
    PyObject *name;  /* interned; NULL until configured */
    const void *key; /* see md_region */
    unsigned reg_types, cache_types, exclusive_types, generation;
    uint64_t alignment, max_reg;
    size_t users; /* its regions, and unmatched calls of `_md_retain` */
    char cache_remote, gives_remote_keys, pins_many, unpins_many, closed, shut_down;
} md_domain;

extern PyTypeObject *md_domain_type;

static inline bool md_is_exclusive(const md_domain *domain, int mem_type)
{
    return domain->exclusive_types >> mem_type & 1;
}

/* Calls the `shutdown` hook of a closed domain, once, when its last user has gone. */
void md_shut_down_if_unused(md_domain *domain);

/* region.c, unpin.c and evict.c */

/* How many hooks this thread is inside. Unpinning is put off inside a hook, because the hook may
 * hold a lock that `unpin` needs. */
extern _Thread_local int md_hook_depth;
/* How many regions have been unpinned so far. */
extern uint64_t md_unpinned;

/* Returns a blank region that counts as a user of the domain and the cache, or NULL with an
 * error. */
md_region *md_region_new(md_domain *domain, md_cache *cache);
/* Frees a region that is not in the table. An exception that is already set stays set. */
void md_region_free(md_region *region);
/* Drops one user of a cache, and frees the cache with the last. */
void md_cache_drop(md_cache *cache);

/* Unpins the QUEUED regions, unless this thread is in a hook. Returns -1 only for an interrupt. */
int md_drain_unpins(void);
/* Unpins the QUEUED regions even inside a hook, for a caller that cannot go on otherwise. */
int md_drain_unpins_now(void);
/* Drains the unpin queue, and waits for the unpins that other threads have begun. Inside a hook it
 * does neither. */
int md_finish_unpins(void);
/* Works as md_finish_unpins does, but waits only for unpins in a request's domain and range. */
int md_finish_overlapping_unpins(const md_request *request);
/* Calls `function`. For as long as that raises OutOfMemoryError and idle regions can be unpinned,
 * it evicts them and calls again. Those of `domain`, which may be NULL, go first. */
PyObject *md_retry_after_eviction(PyObject *function, PyObject *args, const md_domain *domain);
/* Returns once the MD_LEAVING regions in a range that `leaving` picks have gone. */
int md_await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument);
/* Whether this very thread is pinning or unpinning a region, and so must not wait for it. */
bool md_is_on_this_thread(const md_region *region);

/* prepare.c */

/* Starts the watcher, unless it runs or cannot. Returns 0 or -1. */
int md_ensure_watcher(void);
/* Faults in the pages of a large host region, and returns the arguments of the domain's `pin`. */
PyObject *md_prepare_pin(const md_region *region, int device, unsigned access);

/* proof.c */

/* Finds the buffer ids for part of device memory, and sets `ids` and the proved range. */
int md_find_ids(md_region *region, int mem_type, uintptr_t start, uintptr_t end);
/* Sets `ids` to those of the CUDA host pins under a region, which end when their context does. The
 * region keeps its own proof for its pages. */
int md_find_host_pin_ids(md_region *region);
/* Gets the id of the CUDA context that a region's host pins die with, or 0 if it has no such pin.
 * Returns false if there are several contexts. */
bool md_pin_context_id(const md_region *region, uint64_t *id);
/* Frees a region's `ids`, which may be NULL. */
void md_free_ids(void *ids);
/* Returns how many allocations or VMM chunks a region has ids for. */
size_t md_count_ids(const md_region *region);
/* Checks the ids behind a reference, and expires what has changed. Returns 1 if the reference is
 * still valid, 0 if not, or -1 for an interrupt. */
int md_check_ids(const md_region_ref *ref, uintptr_t start, uintptr_t end);
/* Expires the regions of a request's domain whose device memory in the request's range is gone.
 * Returns 0, or -1 for an interrupt. */
int md_check_overlapping_ids(const md_request *request);
/* Checks the next `budget` idle device regions, expires those whose memory is gone, and sets `any`
 * if there was a region to check. Returns 1 when it has been through all, 0 if more remain, or -1
 * for an interrupt. */
int md_check_idle_ids(size_t budget, bool *any);
