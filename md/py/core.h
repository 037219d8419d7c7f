/* The native types behind domains, contexts and registrations. */
#pragma once

#include "view.h"

#include "cache.h"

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

/* region.c */

/* How many hooks this thread is inside. A hook may hold a lock that `unpin` needs. */
extern _Thread_local int md_hook_depth;

md_region *md_region_new(md_domain *domain, md_cache *cache);
/* For a region that is not in the table. */
void md_region_free(md_region *region);
void md_cache_drop(md_cache *cache);

/* Unpins what is dead, unless this thread is in a hook. -1 only for an interrupt. */
int md_reap(void);
int md_reap_now(void);
/* Like md_reap, and waits for the unpins that other threads have begun. */
int md_finish_unpins(void);
/* The same, but waits only for those of a request's domain and range. */
int md_finish_overlapping_unpins(const md_request *request);
/* Calls; while that runs out of memory and idle regions can be released, again. */
PyObject *md_call_with_room(PyObject *function, PyObject *args, const md_domain *domain);
/* Returns once the regions in a range that `leaving` picks have gone. */
int md_await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument);
/* Whether this very thread is pinning or unpinning a region, and so must not wait for it. */
bool md_is_on_this_thread(const md_region *region);
int md_region_init(PyObject *module);

/* proof.c */

/* Finds the buffer ids for part of device memory, and sets `ids` and the proved range. */
int md_find_ids(md_region *region, int mem_type, uintptr_t start, uintptr_t end);
void md_free_ids(void *ids);
size_t md_count_ids(const md_region *region);
/* Checks the ids behind a hold and expires what has changed. 1 if the hold stands, 0, or -1. */
int md_check_ids(const md_hold *hold, uintptr_t start, uintptr_t end);
/* Expires the regions of a request's domain whose device memory in its range is gone. 0 or -1. */
int md_check_overlapping_ids(const md_request *request);
/* Expires those of the next few idle regions whose device memory is gone, and sets `any` if it
 * met one. 1 when it has been through all, 0 if more are to come, or -1. */
int md_check_idle_ids(size_t budget, bool *any);

/* context.c */

typedef struct {
    PyObject_HEAD
    md_cache *cache;
    unsigned generation;
    char keep, closed;
    PyObject *defaults[MD_TYPE_COUNT]; /* tuples of domains */
} md_context;

/* The context's cache in this process; NULL with an error if it is closed. */
md_cache *md_context_cache(md_context *context);
int md_context_init(PyObject *module);

/* holder.c */

typedef enum { MD_AUTO, MD_OWNER, MD_EXACT } md_extent;

typedef struct {
    PyObject_HEAD
    PyObject *views, *domains; /* tuples; `views` is NULL once closed */
    PyObject *names, *on_close, *weak_references;
    md_context *context;
    md_hold *holds; /* they outlive `close`, for whoever is walking them */
    md_link link;   /* among the open ones */
    uintptr_t address, length;
    int mem_type, device;
    unsigned access, generation;
    unsigned audit, audits_as; /* stamps: of the last audit of this holder, and of its own */
    md_extent extent;
    bool stale, private;
} md_holder;

extern PyTypeObject *md_holder_type;

/* Takes the reference to `views`. */
md_holder *md_holder_new(PyTypeObject *type, md_context *context, PyObject *views);
int md_holder_close(md_holder *holder);
/* Lets go of whatever has gone stale. 1 if nothing has, 0, or -1. */
int md_holder_verify(md_holder *holder);
/* Verifies the holders of unwatched regions in a range, except `self` and holds of `owner`. */
int md_audit(uintptr_t start, uintptr_t end, const md_owner *owner, md_holder *self);
/* For a hold that was made just now, with no Python run since. 1 if it stands; 0 if it was
 * released, and is worth asking for again; or -1. */
int md_check_elder(md_hold *hold, const md_region *region);
/* Verifies the next few open holders. As md_check_idle_ids. */
int md_check_holders(size_t budget, bool *any);
void md_holders_after_fork(void);
int md_holder_init(PyObject *module);

/* janitor.c */

/* Makes sure that the janitor looks at what is open from time to time. */
int md_janitor_poke(void);
void md_janitor_after_fork(void);
int md_janitor_init(PyObject *module);

/* plan.c and acquire.c */

/* Views that one region can serve. */
typedef struct {
    const md_view *view; /* the first */
    uintptr_t start, end;
    md_owner owner;
    unsigned access;
    bool hit_only; /* its base array is too large to pin unasked */
} md_run;

/* Turns sorted views of one memory type into runs, and returns their number, or -1. */
Py_ssize_t md_plan(const md_holder *holder, const md_domain *domain, md_view *const *views,
                   Py_ssize_t count, md_run *runs);
/* Registers such views in a domain, or changes nothing. */
int md_acquire(md_holder *holder, md_cache *cache, md_domain *domain, md_view *const *views,
               Py_ssize_t count);

/* scope.c, indices.c and transit.c */

/* Makes the copies that are under way hold a new exclusive region, if it is over their views. */
int md_transits_keep(md_region *region);
void md_transits_after_fork(void);
int md_transit_init(PyObject *module);
