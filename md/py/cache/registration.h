/* Registrations, and the way from a view to the regions that serve it. */
#pragma once

#include "region.h"
#include "py/views/view.h"

/* register.c and context.c */

typedef struct {
    PyObject_HEAD
    md_cache *cache;
    unsigned generation;
    char cache_enabled, closed;
    PyObject *defaults[MD_TYPE_COUNT]; /* tuples of domains */
} md_context;

md_cache *md_cache_new(uint64_t max_regions, uint64_t max_bytes);
/* Returns the context's cache in this process. A forked child gets an empty one. */
md_cache *md_context_own_cache(md_context *context);
int md_context_forget_defaults(md_context *context);
/* Methods of Context. The first three take a buffer or a tuple of them, domains, access and
 * extent. The last takes an open registration, and more domains for it. */
PyObject *md_register_one(md_context *context, PyObject *const *args, Py_ssize_t count);
PyObject *md_register_private(md_context *context, PyObject *const *args, Py_ssize_t count);
PyObject *md_register_many(md_context *context, PyObject *const *args, Py_ssize_t count);
PyObject *md_add_domains(md_context *context, PyObject *args);
int md_context_init(PyObject *module);

/* registration.c */

typedef enum { MD_AUTO, MD_OWNER, MD_EXACT } md_extent;

typedef struct {
    PyObject_HEAD
    PyObject *views, *domains; /* tuples; `views` is NULL once closed */
    PyObject *names, *on_close, *weak_references;
    md_context *context;
    md_region_ref *refs; /* they outlive `close`, for whoever is walking them */
    md_link link;   /* among the open ones */
    uintptr_t address, length;
    int mem_type, device;
    unsigned access, generation;
    unsigned verified_stamp, own_stamp; /* stamps: of the last audit of this holder, and of its own */
    md_extent extent;
    bool stale, private;
} md_registration;

extern PyTypeObject *md_registration_type;

/* Takes the reference to `views`. */
md_registration *md_registration_new(PyTypeObject *type, md_context *context, PyObject *views);
int md_registration_close(md_registration *registration);
/* Lets go of whatever has gone stale. 1 if nothing has, 0, or -1. */
int md_registration_verify(md_registration *registration);
/* Verifies the holders of unwatched regions in a range, except `self` and holds of `owner`. */
int md_verify_overlapping(uintptr_t start, uintptr_t end, const md_owner *owner, md_registration *self);
/* For a hold that was made just now, with no Python run since. 1 if it stands; 0 if it was
 * released, and is worth asking for again; or -1. */
int md_verify_first_owner(md_region_ref *ref, const md_region *region);
/* Verifies the next few open holders. As md_check_idle_ids. */
int md_check_registrations(size_t budget, bool *any);
void md_registrations_after_fork(void);
int md_registration_init(PyObject *module);

/* progress.c */

/* Makes sure that the progress thread looks at what is open from time to time. */
int md_progress_ensure_running(void);
void md_progress_after_fork(void);
int md_progress_init(PyObject *module);

/* extents.c and acquire.c */

/* Views that one region can serve. */
typedef struct {
    const md_view *view; /* the first */
    uintptr_t start, end;
    md_owner owner;
    unsigned access;
    bool hit_only; /* its base array is too large to pin unasked */
} md_run;

/* Turns sorted views of one memory type into runs, and returns their number, or -1. */
Py_ssize_t md_choose_extents(const md_registration *registration, const md_domain *domain, md_view *const *views,
                   Py_ssize_t count, md_run *runs);
/* Registers such views in a domain, or changes nothing. */
int md_acquire(md_registration *registration, md_cache *cache, md_domain *domain, md_view *const *views,
               Py_ssize_t count);

/* in_flight.c */

/* Makes the copies that are under way hold a new exclusive region, if it is over their views. */
int md_in_flight_ref_pin(md_region *region);
void md_in_flight_after_fork(void);
int md_in_flight_init(PyObject *module);
