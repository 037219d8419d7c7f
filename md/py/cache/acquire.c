/* Gets a region reference for each run of views: from the table on a hit, and otherwise by pinning.
 * This is in C so that no interrupt can come between a hook's return and the recording of its
 * handle. */
#include "registration.h"

#include "base/maps.h"

#include <unistd.h>

enum { COPY_WORTH_A_WARNING = 1 << 20 }; /* bytes; a library's constants are file pages too */

typedef struct {
    md_registration *registration;
    md_domain *domain;
    md_region_ref *refs;      /* newest first; the registration gets them if all goes well */
    md_region **pending; /* regions for one call of pin_many, or NULL to pin each at once */
    PyObject *requests;  /* the argument of that call of pin_many */
    unsigned generation;
    bool missed;
    bool may_use_stem; /* this is the first domain of a new registration of one view */
    bool wants_stem;
    uint64_t losses;
} acquisition;

static md_region_ref *new_ref(acquisition *work, const md_run *run)
{
    md_region_ref *ref = PyMem_Malloc(sizeof *ref);
    if (!ref)
        return (md_region_ref *)PyErr_NoMemory();
    *ref =
        (md_region_ref){.next = work->refs, .registration = work->registration, .view = run->view};
    return work->refs = ref;
}

/* Returns 1 for a hit, 0 for a miss, or -1 with an error. */
static int find(const md_request *request, md_region_ref *ref)
{
    for (;;) {
        const md_region *region = md_cache_find(request, ref);
        if (!region)
            return 0;
        bool by_id = region->ids;
        int current = ref->oldest_ref ? md_verify_first_owner(ref, region) : 1;
        if (current > 0 && by_id)
            current = md_check_ids(ref, request->used_start, request->used_end);
        if (current)
            return current;
        md_cache_release(ref);
    }
}

static void discard(const acquisition *work, md_region *region)
{
    if (work->generation != md_generation)
        return;
    md_cache_forget(region);
    md_region_free(region);
}

static void prove(const acquisition *work, md_region *region)
{
    md_watch watch = MD_UNWATCHED;
    if (region->proof == MD_BY_WATCHER) {
        uintptr_t mask = (uintptr_t)getpagesize() - 1;
        /* The GIL is released because this call waits for any long pin on another thread. */
        Py_BEGIN_ALLOW_THREADS
        watch = md_watcher_add(region->node.start & ~mask, (region->node.end + mask) & ~mask);
        Py_END_ALLOW_THREADS
    }
    /* Check for a close here, because one that came before the region was in the table could not
     * mark the region as uncacheable. */
    bool closed = work->domain->closed || work->registration->context->closed;
    md_cache_prove(region, region->ids ? MD_BY_ID : watch ? MD_BY_WATCHER : MD_BY_OWNER,
                   !closed && (region->ids || watch == MD_WATCHED_FULLY));
}

static PyObject *call_hook(acquisition *work, PyObject *name, PyObject *args)
{
    PyObject *hook = args ? PyObject_GetAttr((PyObject *)work->domain, name) : NULL;
    PyObject *result = hook ? md_retry_after_eviction(hook, args, work->domain) : NULL;
    Py_XDECREF(hook);
    Py_XDECREF(args);
    /* A hook may fork, and the child's table knows nothing of the regions that were PENDING. */
    if (result && work->generation != md_generation)
        return PyErr_Format(md_python.StaleError,
                            "the process forked in the middle of a registration");
    return result;
}

static int pin(acquisition *work, const md_run *run, md_region *region, unsigned access)
{
    region->handle = call_hook(work, md_names.pin, md_prepare_pin(region, run->view->device, access));
    if (!region->handle)
        return -1;
    /* A lack of memory for the ids must not fail the call, because the pin has been made. The
     * region then cannot be proved, so it is stale from the start. */
    bool pins_for_cuda = region->exclusive && work->domain->reg_types >> MD_CUDA & 1;
    if (pins_for_cuda && region->mem_type == MD_HOST && md_find_host_pin_ids(region)) {
        PyErr_Clear();
        md_cache_expire(region, 0, UINTPTR_MAX);
    }
    md_cache_commit(region, access);
    return 0;
}

/* Whether a failed pin is worth retrying with a smaller range or fewer rights. If it is, this
 * clears the exception. */
static bool may_try_less(const acquisition *work)
{
    bool retry = !md_interrupted() && work->generation == md_generation;
    if (retry)
        PyErr_Clear();
    return retry;
}

static md_region *insert(acquisition *work, const md_request *request, md_region_ref *ref,
                         bool merge)
{
    md_region *region = md_region_new(work->domain, request->cache);
    if (!region)
        return NULL;
    if (request->mem_type != MD_HOST) {
        if (md_find_ids(region, request->mem_type, request->used_start, request->used_end)) {
            md_region_free(region);
            return NULL;
        }
    } else {
        /* Let this region serve hits only within the owner's own pages. Alignment may add a
         * neighbour's pages, and the kernel reports MADV_DONTNEED before it drops them, so we could
         * pin a page after its event has passed and never learn that it is stale. */
        uintptr_t mask = (uintptr_t)getpagesize() - 1;
        const md_owner *owner = &request->owner;
        uintptr_t start = owner->object ? owner->start : request->used_start;
        uintptr_t end = owner->object ? owner->end : request->used_end;
        region->proved_start = md_max(start & ~mask, request->start);
        region->proved_end = md_min((end - 1) | mask, request->end - 1) + 1;
    }
    md_cache_insert(request, region, ref, merge);
    prove(work, region);
    return region;
}

static int pin_shared(acquisition *work, const md_run *run, const md_request *request,
                      md_region_ref *ref)
{
    for (bool merge = !work->pending;; merge = false) {
        md_region *region = insert(work, request, ref, merge);
        if (!region)
            return -1;
        if (work->pending) {
            PyObject *item = md_prepare_pin(region, run->view->device, request->access);
            int status = item ? PyList_Append(work->requests, item) : -1;
            Py_XDECREF(item);
            if (status)
                discard(work, region);
            else
                work->pending[PyList_Size(work->requests) - 1] = region;
            return status;
        }
        bool merged = region->access != request->access || region->node.start != request->start ||
                      region->node.end != request->end;
        if (!pin(work, run, region, region->access))
            return 0;
        discard(work, region);
        if (!merged || !may_try_less(work))
            return -1;
    }
}

/* Unpins the stale regions in a request's range before a new pin is made there, because a driver
 * may identify pins by their addresses. */
static int unpin_stale_overlaps(const md_request *request)
{
    /* An unmap whose event the watcher has not read yet may make another region stale. */
    if (request->mem_type == MD_HOST)
        md_cache_settle();
    return md_check_overlapping_ids(request) || md_finish_overlapping_unpins(request) ? -1 : 0;
}

/* Serves a run in a domain whose pins may overlap. A range longer than `max_reg` is served in
 * pieces. */
static int serve_shared(acquisition *work, const md_run *run, const md_request *whole,
                        md_region_ref *ref)
{
    for (uintptr_t cursor = whole->start; cursor < whole->end; ref = NULL) {
        md_request piece = *whole;
        piece.start = cursor;
        piece.end = cursor += md_min(whole->end - cursor, piece.max_length);
        piece.used_start = md_max(piece.start, whole->used_start);
        piece.used_end = md_min(piece.end, whole->used_end);
        int found = ref || (ref = new_ref(work, run)) ? find(&piece, ref) : -1;
        work->missed |= !found;
        if (found < 0 ||
            (!found && (unpin_stale_overlaps(&piece) || pin_shared(work, run, &piece, ref))))
            return -1;
    }
    return 0;
}

/* Pins a gap between exclusive regions. It asks for WRITE wherever the pages allow, because an
 * exclusive pin cannot gain rights while it is in use. */
static int pin_gap(acquisition *work, const md_run *run, const md_request *request,
                   md_region *region)
{
    uintptr_t start = region->node.start, end = region->node.end;
    md_mapped mapped = {0};
    if (request->mem_type != MD_HOST) {
        if (md_find_ids(region, request->mem_type, md_max(start, run->start),
                        md_min(end, run->end)))
            return -1;
        region->indivisible = md_count_ids(region) > 1;
    } else if (md_in_flight_ref_pin(region)) {
        return -1;
    }
    prove(work, region);
    bool reads = !(request->access & MD_WRITE);
    if (reads && request->mem_type == MD_HOST && md_maps_query(start, end, &mapped) != 1)
        mapped = (md_mapped){0};
    /* Leaving out WRITE would not spare a private file mapping its copy: since Linux 6.2 any
     * lasting pin makes one, and before that the program's next write would leave the pin stale. */
    if (mapped.private_file_bytes >= COPY_WORTH_A_WARNING &&
        md_status_of(PyObject_CallFunction(md_python.copies_file, "(O)", work->domain)))
        return -1;
    if (reads && (request->mem_type != MD_HOST || mapped.writable)) {
        if (!pin(work, run, region, request->access | MD_READ | MD_WRITE))
            return 0;
        if (!may_try_less(work))
            return -1;
    }
    return pin(work, run, region, request->access);
}

static int refuse(PyObject *refusal, const acquisition *work, const md_run *run)
{
    Py_XDECREF(PyObject_CallFunction(refusal, "(OO)", work->domain, run->view));
    return -1;
}

/* Drops the exclusive pins whose owners have given up their memory, or whose CUDA context is gone.
 * This must come before the gaps are measured, or each such pin would leave a seam: a boundary
 * between two pins, which a driver's copy cannot cross. */
static int verify_first_owners(const md_request *request, md_region_ref *ref)
{
    const md_region *region;
    for (uintptr_t cursor = request->start;
         cursor < request->end &&
         (region = md_cache_ref_exclusive(cursor, request->end, NULL, ref));) {
        cursor = region->node.end;
        bool has_pin_ids = region->ids && region->mem_type == MD_HOST;
        int status = md_verify_first_owner(ref, region);
        if (status > 0 && has_pin_ids)
            status = md_check_ids(ref, 0, UINTPTR_MAX);
        md_cache_release(ref);
        if (status < 0)
            return -1;
    }
    return 0;
}

/* Takes references to the exclusive regions in a range, and pins the gaps between them. The gaps
 * are pinned one at a time, so this thread never waits while it has a PENDING region that another
 * thread may be waiting for. */
static int serve_exclusive(acquisition *work, const md_run *run, const md_request *request,
                           md_region_ref *ref)
{
    if (verify_first_owners(request, ref))
        return -1;
    for (uintptr_t cursor = request->start; cursor < request->end;) {
        md_region *found = NULL;
        ref = ref ? ref : new_ref(work, run);
        md_region *spare = ref ? md_region_new(work->domain, request->cache) : NULL;
        if (!spare)
            return -1;
        md_outcome outcome = md_cache_claim(request, cursor, spare, ref, &found);
        uintptr_t end = found ? found->node.end : cursor;
        int served = outcome == MD_NEW || outcome == MD_HIT;
        if (outcome != MD_NEW)
            md_region_free(spare);
        switch (outcome) {
        case MD_NEW:
            work->missed = true;
            if (run->hit_only ? refuse(md_python.base_too_large, work, run)
                              : pin_gap(work, run, request, spare)) {
                discard(work, spare);
                return -1;
            }
            break;
        case MD_HIT:
            if ((served = md_check_ids(ref, 0, UINTPTR_MAX)) < 0)
                return -1;
            break;
        case MD_BUSY:
            if (!Py_IsInitialized()) /* Nothing is unpinned at exit, so the wait would never end. */
                return MD_FAIL(md_python.UnsupportedError,
                               "%U cannot pin these bytes again while the "
                               "interpreter exits",
                               work->domain->name);
            if (md_cache_has_queued() ? md_drain_unpins_now() : md_pause())
                return -1;
            break;
        case MD_NESTED:
            return refuse(md_python.nested, work, run);
        case MD_DENIED:
            return refuse(md_python.too_few_rights, work, run);
        }
        if (served) {
            cursor = end;
            ref = NULL;
        }
    }
    return 0;
}

/* Takes what it can of a request from a stem, if it is one for an owner's exclusive host pins. */
static int use_stem(acquisition *work, md_request *request)
{
    work->wants_stem = work->may_use_stem && request->exclusive && request->owner.object &&
                       request->mem_type == MD_HOST && work->domain->alignment == 1;
    if (!work->wants_stem)
        return 0;
    work->losses = md_cache_exclusive_losses();
    int status = md_stem_use(work->registration, request);
    if (request->start == request->end) { /* the stem has it all, so drop the unused reference */
        PyMem_Free(work->refs);
        work->refs = NULL;
    }
    return status;
}

static int serve(acquisition *work, const md_run *run, md_cache *cache)
{
    const md_domain *domain = work->domain;
    int mem_type = run->view->mem_type;
    uintptr_t mask = domain->alignment - 1;
    /* A registration with remote rights gets a region of its own, unless the domain caches those,
     * because its key must stop working when it is closed. */
    const md_registration *reg = work->registration;
    bool shareable = !reg->private && (!(run->access & MD_REMOTE) || domain->cache_remote);
    bool exclusive = md_is_exclusive(domain, mem_type);
    md_request request = {
        .cache = cache,
        .key = domain->key,
        .start = run->start & ~mask,
        .end = (run->end + mask) & ~mask,
        .used_start = run->start,
        .used_end = run->end,
        .owner = run->owner,
        .max_length = domain->max_reg,
        .access = (uint8_t)run->access,
        .mem_type = (uint8_t)mem_type,
        .findable = shareable || exclusive,
        .cacheable =
            shareable && reg->context->cache_enabled && domain->cache_types >> mem_type & 1,
        .exclusive = exclusive,
    };
    if (request.end <= request.start)
        return refuse(md_python.overflows, work, run);
    md_region_ref *ref = new_ref(work, run);
    int found = ref ? find(&request, ref) : -1;
    work->missed = false;
    if (!found) {
        if ((mem_type == MD_HOST && md_ensure_watcher()) ||
            use_stem(work, &request))
            return -1;
        if (request.start < request.end &&
            ((request.findable && md_verify_for_request(&request)) ||
             (exclusive ? serve_exclusive : serve_shared)(work, run, &request, ref)))
            return -1;
    }
    if (found < 0)
        return -1;
    ++*(work->missed ? &cache->stats.misses : &cache->stats.hits);
    return 0;
}

static int pin_pending(acquisition *work, int status)
{
    Py_ssize_t count = PyList_Size(work->requests);
    PyObject *handles = NULL;
    if (count && !status) {
        PyObject *args = Py_BuildValue("(N)", PyList_AsTuple(work->requests));
        PyObject *result = call_hook(work, md_names.pin_many, args);
        handles = result ? PySequence_Tuple(result) : NULL;
        Py_XDECREF(result);
        if (handles && PyTuple_Size(handles) != count) {
            PyErr_Format(PyExc_TypeError, "%R.pin_many gave %zd handles for %zd spans",
                         work->domain, PyTuple_Size(handles), count);
            Py_CLEAR(handles);
        }
        status = handles ? 0 : -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        md_region *region = work->pending[i];
        if (status) {
            discard(work, region);
        } else {
            region->handle = Py_NewRef(PyTuple_GetItem(handles, i));
            md_cache_commit(region, region->access);
        }
    }
    Py_XDECREF(handles);
    return status;
}

static int serve_all(acquisition *work, const md_run *runs, Py_ssize_t count, md_cache *cache)
{
    const md_domain *domain = work->domain;
    if (count > 1 && domain->pins_many && !md_is_exclusive(domain, runs->view->mem_type)) {
        size_t pieces = 0;
        for (Py_ssize_t i = 0; i < count; i++)
            pieces += 3 + (runs[i].end - runs[i].start) / domain->max_reg;
        if (!(work->pending = PyMem_Calloc(pieces, sizeof *work->pending)))
            return MD_NO_MEMORY_ERROR;
        work->requests = PyList_New(0);
    }
    int status = work->pending && !work->requests ? -1 : 0;
    for (Py_ssize_t i = 0; i < count && !status; i++)
        status = serve(work, &runs[i], cache);
    if (work->requests)
        status = pin_pending(work, status);
    PyMem_Free(work->pending);
    Py_XDECREF(work->requests);
    return status;
}

int md_acquire(md_registration *reg, md_cache *cache, md_domain *domain, md_view *const *views,
               Py_ssize_t count)
{
    acquisition work = {.registration = reg, .domain = domain, .generation = md_generation};
    if (domain->closed || !(domain->reg_types >> views[0]->mem_type & 1))
        return refuse(md_python.cannot_register, &work, &(md_run){.view = views[0]});
    work.may_use_stem = !reg->refs && !reg->domains && !reg->private && reg->views &&
                        Py_SIZE(reg->views) == 1;
    md_run one, *runs = count == 1 ? &one : PyMem_Malloc((size_t)count * sizeof *runs);
    if (!runs)
        return MD_NO_MEMORY_ERROR;
    count = md_choose_extents(reg, domain, views, count, runs);
    int status = count < 0 ? -1 : serve_all(&work, runs, count, cache);
    if (runs != &one)
        PyMem_Free(runs);
    /* Another thread may have closed the registration meanwhile. */
    bool keep = !status && reg->views;
    for (md_region_ref *ref = work.refs, *next; ref && work.generation == md_generation;
         ref = next) {
        next = ref->next;
        if (keep) {
            ref->next = reg->refs;
            reg->refs = ref;
        } else {
            md_cache_release(ref);
            PyMem_Free(ref);
        }
    }
    if (!status && work.wants_stem)
        status = md_stem_make(reg, &one, work.losses);
    if (!status)
        return md_drain_unpins();
    md_raised raised = md_set_aside();
    md_drain_unpins();
    return md_raise_again(raised);
}
