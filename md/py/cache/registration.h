/* Registrations, and the way from a view to the regions that serve it. */
#pragma once

#include "region.h"
#include "py/views/view.h"

/* register.c and context.c */

typedef struct {
    PyObject_HEAD
    md_cache *cache;
    unsigned generation;
    int cache_enabled;
    char closed;
    PyObject *defaults[MD_MAX_TYPES]; /* tuples of domains */
} md_context;

/* Returns an empty cache with these limits and one user, or NULL with an error. */
md_cache *md_cache_new(uint64_t max_regions, uint64_t max_bytes);
/* Returns the context's cache in this process. A forked child gets an empty one. */
md_cache *md_context_own_cache(md_context *context);
/* Drops the context's default domains. Returns 0, so that it can serve as tp_clear. */
int md_context_forget_defaults(md_context *context);
/* Context._register. It takes a buffer, the domains, the access and the extent. */
PyObject *md_register_one(md_context *context, PyObject *const *args, Py_ssize_t count);
/* Context._register_private. It takes the arguments of _register, and keeps its regions out of the
 * cache. */
PyObject *md_register_private(md_context *context, PyObject *const *args, Py_ssize_t count);
/* Context._register_many. It takes a tuple of buffers in place of one. */
PyObject *md_register_many(md_context *context, PyObject *const *args, Py_ssize_t count);
/* Context._add_domains. It takes an open registration, and more domains to register it in. */
PyObject *md_add_domains(md_context *context, PyObject *args);

/* registration.c */

typedef enum { MD_AUTO, MD_OWNER, MD_EXACT } md_extent;

typedef struct {
    uintptr_t start, end;
} md_range;

/* What only a stem has; see stems.c. A stem may use an earlier one, back to their root. */
typedef struct {
    struct md_registration *root, *latest; /* borrowed; only the root has `latest` */
    size_t users;                          /* the open registrations and stems that use it */
    md_range bytes;
    unsigned access;
    uint64_t losses; /* md_cache_exclusive_losses, from before its references were taken */
    uint64_t context_id;
} md_stem;

typedef struct md_registration {
    PyObject_HEAD
    PyObject *views, *domains; /* tuples; `views` is NULL once closed */
    PyObject *names, *on_close, *weak_references;
    md_context *context;
    md_region_ref *refs; /* kept after `close`, as a caller may be walking the list */
    md_link link;        /* in the list of open registrations */
    uintptr_t address, length;
    int mem_type, device;
    unsigned access, generation;
    struct md_index *owner_index, *ref_index; /* NULL until members.c needs them */
    md_extent extent;
    bool stale, private;
    struct md_registration *stem; /* NULL, or the stem whose references end `refs` */
    md_stem as_stem;
    struct md_withheld *withheld; /* NULL unless it keeps pages from forked children */
    md_link withholding;          /* in the list of the registrations that do */
} md_registration;

extern PyTypeObject *md_registration_type;

static inline bool md_is_open(const md_registration *reg)
{
    return reg->views && reg->generation == md_generation;
}

/* Returns the rights that were asked for, or by default all that the view itself allows. */
static inline unsigned md_rights_for(const md_registration *reg, const md_view *view)
{
    return reg->access ? reg->access : view->readonly ? MD_READ : MD_READ | MD_WRITE;
}

/* Returns the first of a registration's references that belongs to its stem, or NULL. */
static inline md_region_ref *md_shared_refs(const md_registration *reg)
{
    return reg->stem ? reg->stem->refs : NULL;
}

/* Deep in a nest of containers, CPython puts off the finalizer of an object that has lost its
 * last reference. Taking another one meanwhile would have it freed twice. */
static inline bool md_is_dying(md_registration *reg) { return !Py_REFCNT((PyObject *)reg); }

/* Returns an open registration with no regions yet, or NULL. It steals the reference to `views`. */
md_registration *md_registration_new(PyTypeObject *type, md_context *context, PyObject *views);
/* Releases the regions and the views. Returns 0, or -1 with an error; it is closed either way. */
int md_registration_close(md_registration *reg);
/* Releases the references that have gone stale. Returns 1 if the registration is open and valid, 0
 * if not, or -1 for an interrupt. */
int md_registration_verify(md_registration *reg);
/* Checks that the owner of an exclusive region's oldest reference still has its memory. `ref` must
 * be new, with no Python code run since it was taken. Returns 1 if `ref` stands, 0 if it was
 * released and the lookup should be repeated, or -1 for an interrupt. */
int md_verify_first_owner(md_region_ref *ref, const md_region *region);
/* Verifies the next `budget` open registrations, and sets `any` if there are some. Returns 1 when
 * it has been through all, 0 if more remain, or -1 for an interrupt. */
int md_check_registrations(size_t budget, bool *any);
void md_registrations_after_fork(void);

/* verify.c */

/* Verifies the owners of the regions in a range that only their owners prove. A region with a
 * reference of `owner` needs no check; that may be NULL. Returns 0 or -1. */
int md_verify_overlapping(uintptr_t start, uintptr_t end, const md_owner *owner);
/* Does the same for a request, and lets it hit the regions in which a live owner has its bytes. */
int md_verify_for_request(md_request *request);

/* members.c */

typedef enum { MD_OWNER_GONE, MD_NOT_OWNED, MD_OWNED } md_ownership;

/* Checks those owners of an open registration's views that overlap the range `around`, and tells
 * whether one has given up its memory, or else whether one has all of `bytes`. With `named_only`,
 * a Span without an owner has nothing. Returns an md_ownership, or -1. */
int md_check_owners(md_registration *reg, md_range around, md_range bytes, bool named_only);
/* Visits an open registration's references that overlap a range, by rising start. `visit` must run
 * no Python code. Returns 0 or -1. */
int md_visit_refs(md_registration *reg, uintptr_t start, uintptr_t end,
                  void (*visit)(md_region_ref *, void *), void *argument);

/* listing.c */

/* NativeRegistration.regions. It takes a domain or its name. */
PyObject *md_list_regions(md_registration *reg, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords);
/* NativeRegistration._member_regions. It takes a domain or its name, and a View. It gives None if
 * the view's bytes are not registered. */
PyObject *md_list_member_regions(md_registration *reg, PyObject *args);

/* progress.c */

/* Starts or wakes the progress thread, so that it checks the open registrations from time to
 * time. */
int md_progress_ensure_running(void);
void md_progress_after_fork(void);

/* extents.c and acquire.c */

/* A run: neighbouring views that one region can serve. */
typedef struct {
    const md_view *view; /* the first */
    uintptr_t start, end;
    md_owner owner;
    unsigned access;
    bool hit_only; /* its base array is too large to pin unasked */
} md_run;

/* Turns sorted views of one memory type into runs, and returns their number, or -1. */
Py_ssize_t md_choose_extents(const md_registration *reg, const md_domain *domain,
                             md_view *const *views, Py_ssize_t count, md_run *runs);
/* Registers sorted views of one memory type in a domain. If that fails, a registration that was
 * already in use is unchanged, and a new one must be closed. */
int md_acquire(md_registration *reg, md_cache *cache, md_domain *domain, md_view *const *views,
               Py_ssize_t count);

/* stems.c */

/* Gives a new registration, which has no references yet, those of a stem that has either end of its
 * request, if there is one. The request then shrinks to the rest. Returns 0 or -1. */
int md_stem_use(md_registration *reg, md_request *request);
/* Moves a new registration's references to a new stem, if they are many. `losses` is what
 * md_cache_exclusive_losses gave before they were taken. Returns 0 or -1. */
int md_stem_make(md_registration *reg, const md_run *run, uint64_t losses);

/* forks.c */

/* NativeRegistration._withhold. It takes a tuple of pairs, each a start and an end. */
PyObject *md_withhold(md_registration *reg, PyObject *ranges);
/* Lets later forks inherit a registration's pages again. It must have `withheld`. */
void md_stop_withholding(md_registration *reg);
void md_forks_after_fork(void);

/* in_flight.c */

extern PyTypeObject *md_in_flight_type;

/* Returns an InFlightCopy of a tuple of Views, or NULL with an error. `earlier` is NULL, or one of
 * the same tuple, open or closed, which saves looking at each view again. */
PyObject *md_in_flight_new(PyObject *views, PyObject *earlier);
/* Lets go of the views and the pins. Returns -1 only for an interrupt. */
int md_in_flight_close(PyObject *copy);
/* Gives a reference to a new exclusive region to each in-flight copy whose views it overlaps. */
int md_in_flight_ref_pin(md_region *region);
/* Whether an exclusive pin covers any of a range. It does not need the GIL. */
bool md_has_exclusive_pin(uintptr_t start, uintptr_t end);
void md_in_flight_after_fork(void);
