/* Domains and their regions: references, unpinning, and the proof for device memory. */
#pragma once

#include "py/base/runtime.h"

#include "cache/cache.h"

/* domain.c */

typedef struct {
    PyObject_HEAD
    PyObject *name;  /* interned; NULL until configured */
    const void *key; /* see md_region */
    unsigned reg_types, cache_types, generation;
    uint64_t alignment, max_reg;
    size_t users; /* regions and leases */
    char exclusive, cache_remote, pins_many, unpins_many, closed, shut_down;
} md_domain;

extern PyTypeObject *md_domain_type;

/* Calls the `shutdown` hook of a closed domain, once, when its last user has gone. */
void md_shut_down_if_unused(md_domain *domain);
int md_domain_init(PyObject *module);

/* region.c, unpin.c and evict.c */

/* How many hooks this thread is inside. A hook may hold a lock that `unpin` needs. */
extern _Thread_local int md_hook_depth;
/* How many regions have been unpinned so far. */
extern uint64_t md_unpinned;

md_region *md_region_new(md_domain *domain, md_cache *cache);
/* For a region that is not in the table. */
void md_region_free(md_region *region);
void md_cache_drop(md_cache *cache);

/* Unpins what is dead, unless this thread is in a hook. -1 only for an interrupt. */
int md_drain_unpins(void);
int md_drain_unpins_now(void);
/* Like md_drain_unpins, and waits for the unpins that other threads have begun. */
int md_finish_unpins(void);
/* The same, but waits only for those of a request's domain and range. */
int md_finish_overlapping_unpins(const md_request *request);
/* Calls; while that runs out of memory and idle regions can be released, again. */
PyObject *md_retry_after_eviction(PyObject *function, PyObject *args, const md_domain *domain);
/* Returns once the regions in a range that `leaving` picks have gone. */
int md_await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument);
/* Whether this very thread is pinning or unpinning a region, and so must not wait for it. */
bool md_is_on_this_thread(const md_region *region);
int md_evict_init(PyObject *module);

/* proof.c */

/* Finds the buffer ids for part of device memory, and sets `ids` and the proved range. */
int md_find_ids(md_region *region, int mem_type, uintptr_t start, uintptr_t end);
void md_free_ids(void *ids);
size_t md_count_ids(const md_region *region);
/* Checks the ids behind a hold and expires what has changed. 1 if the hold stands, 0, or -1. */
int md_check_ids(const md_region_ref *ref, uintptr_t start, uintptr_t end);
/* Expires the regions of a request's domain whose device memory in its range is gone. 0 or -1. */
int md_check_overlapping_ids(const md_request *request);
/* Expires those of the next few idle regions whose device memory is gone, and sets `any` if it
 * met one. 1 when it has been through all, 0 if more are to come, or -1. */
int md_check_idle_ids(size_t budget, bool *any);
