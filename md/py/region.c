/* A region's Python side: its references, its unpin, and making room for a new one. */
#include "core.h"

_Thread_local int md_hook_depth;

static uint64_t unpinned; /* so far */

md_region *md_region_new(md_domain *domain, md_cache *cache)
{
    md_region *region = PyMem_Calloc(1, sizeof *region);
    if (!region)
        return (md_region *)PyErr_NoMemory();
    md_domain_retain(region->domain = domain);
    (region->cache = cache)->users++;
    return region;
}

void md_cache_drop(md_cache *cache)
{
    if (!--cache->users)
        PyMem_Free(cache);
}

void md_region_free(md_region *region)
{
    md_region was = *region;
    PyMem_Free(region);
    md_cache_drop(was.cache);
    md_free_ids(was.ids);
    Py_XDECREF((PyObject *)was.handle);
    md_domain_release(was.domain);
}

static void keep_first(md_raised *first)
{
    if (first->type)
        PyErr_Clear();
    else
        *first = md_set_aside();
}

/* Reports an unpin's exception, and tells whether it came before the hook's first line. */
static bool has_not_begun(PyObject *domain, md_raised *raised)
{
    PyErr_NormalizeException(&raised->type, &raised->value, &raised->traceback);
    for (;;) {
        PyObject *answer = md_call("_faults", "unpin_failed", "(OOO)", domain, raised->value,
                                   raised->traceback ? raised->traceback : Py_None);
        bool again = answer == Py_True;
        bool interrupted = !answer && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
        Py_XDECREF(answer);
        PyErr_Clear();
        if (!interrupted)
            return again;
    }
}

/* A failure is logged, as nobody could act on it. An interrupt is put in `interrupt`. */
static void call_unpin(PyObject *domain, PyObject *hook, PyObject *argument, md_raised *interrupt)
{
    for (bool again = true; again;) {
        /* Signals that are due would stop the hook before it has begun. */
        if (PyErr_CheckSignals())
            keep_first(interrupt);
        md_hook_depth++;
        PyObject *result = PyObject_CallMethodObjArgs(domain, hook, argument, NULL);
        md_hook_depth--;
        if (result) {
            Py_DECREF(result);
            return;
        }
        bool fault = PyErr_ExceptionMatches(PyExc_Exception);
        md_raised raised = md_set_aside();
        again = has_not_begun(domain, &raised);
        md_raise_again(raised);
        if (fault && !again)
            PyErr_Clear();
        else
            keep_first(interrupt);
    }
}

/* Unpins the first region of `dead`, and with it all of its domain's if that takes batches. */
static void unpin_first(md_link *dead, md_raised *interrupt)
{
    md_region *first = MD_CONTAINER(dead->next, md_region, queue);
    md_domain *domain = first->domain;
    PyObject *handles = domain->unpins_many && dead->next != dead->prev ? PyList_New(0) : NULL;
    md_link batch;
    md_list_init(&batch);
    for (md_link *link = dead->next, *next; link != dead; link = next) {
        md_region *region = MD_CONTAINER(link, md_region, queue);
        next = link->next;
        if (region->domain != domain)
            continue;
        if (handles && PyList_Append(handles, region->handle)) {
            if (region != first)
                break;
            Py_CLEAR(handles);
        }
        md_list_remove(link);
        md_list_append(&batch, link);
        if (!handles)
            break;
    }
    PyErr_Clear();
    unsigned generation = md_generation;
    call_unpin((PyObject *)domain, handles ? md_names.unpin_many : md_names.unpin,
               handles ? handles : first->handle, interrupt);
    Py_XDECREF(handles);
    while (generation == md_generation && !md_list_empty(&batch)) {
        md_region *region = MD_CONTAINER(batch.next, md_region, queue);
        md_list_remove(&region->queue);
        md_cache_forget(region);
        unpinned++;
        md_region_free(region);
    }
}

int md_reap_now(void)
{
    md_raised interrupt = {0};
    unsigned generation = md_generation;
    /* At exit the plugins' modules are being torn down, and the kernel releases it all. */
    while (md_cache_has_dead() && Py_IsInitialized() && generation == md_generation) {
        md_link dead;
        md_cache_take_dead(&dead);
        while (!md_list_empty(&dead) && generation == md_generation)
            unpin_first(&dead, &interrupt);
    }
    return interrupt.type ? md_raise_again(interrupt) : 0;
}

int md_reap(void) { return md_cache_has_dead() && !md_hook_depth ? md_reap_now() : 0; }

static bool is_on_this_thread(const md_region *region)
{
    return region->state != MD_DEAD && pthread_equal(region->thread, pthread_self());
}

typedef struct {
    uint64_t latest; /* busy threads may never leave a moment without any, so later ones are out */
    const void *key; /* NULL for any domain */
} deaths;

static bool is_among(md_node *node, void *argument)
{
    const deaths *awaited = argument;
    const md_region *region = (md_region *)node;
    return region->state > MD_LIVE && region->death <= awaited->latest &&
           (!awaited->key || region->key == awaited->key) && !is_on_this_thread(region);
}

static bool is_exclusive(md_node *node, void *Py_UNUSED(argument))
{
    return ((md_region *)node)->exclusive;
}

static bool is_exclusive_and_leaving(md_node *node, void *Py_UNUSED(argument))
{
    const md_region *region = (md_region *)node;
    return region->exclusive && (region->state > MD_LIVE || region->stale) &&
           !is_on_this_thread(region);
}

/* Returns once the regions in a range that `leaving` picks have gone. */
static int await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument)
{
    while (Py_IsInitialized() && md_cache_walk(start, end, leaving, argument))
        if (md_cache_has_dead() ? md_reap_now() : md_pause())
            return -1;
    return 0;
}

static int finish_unpins(uintptr_t start, uintptr_t end, const void *key)
{
    deaths awaited = {md_cache_deaths(), key};
    return md_reap() ? -1 : md_hook_depth ? 0 : await_unpins(start, end, is_among, &awaited);
}

int md_finish_unpins(void) { return finish_unpins(0, UINTPTR_MAX, NULL); }

int md_finish_overlapping_unpins(const md_request *request)
{
    return finish_unpins(request->start, request->end, request->key);
}

PyObject *md_call_with_room(PyObject *function, PyObject *args, const md_domain *domain)
{
    /* Other threads may take the room that we make, but not for ever. */
    for (int attempt = 0;; attempt++) {
        uint64_t before = unpinned;
        md_hook_depth++;
        PyObject *result = PyObject_Call(function, args, NULL);
        md_hook_depth--;
        if (result || attempt == 32 || md_hook_depth ||
            !PyErr_ExceptionMatches(md_out_of_memory_error))
            return result;
        md_raised refusal = md_set_aside();
        /* Its own first; but limits such as locked memory are shared among domains. */
        if (!domain || !md_cache_evict(NULL, domain))
            md_cache_evict(NULL, NULL);
        int status = md_finish_unpins();
        md_raised interrupt = md_set_aside();
        md_raise_again(refusal);
        if (status)
            md_raise_again(interrupt);
        if (status || unpinned == before)
            return NULL;
        PyErr_Clear();
    }
}

static PyObject *with_room(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? md_call_with_room(function, rest, NULL) : NULL;
    Py_XDECREF(rest);
    /* What finalizers left meanwhile is the janitor's: an interrupt here would lose the result. */
    if (md_cache_has_dead())
        sem_post(&md_cache_wakeup);
    return result;
}

static PyObject *evict(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long start, end;
    if (!PyArg_ParseTuple(args, "kk", &start, &end))
        return NULL;
    md_cache_evict_range(start, end);
    return md_reap() ? NULL : Py_NewRef(Py_None);
}

int md_drop_stale_pins(const md_view *view)
{
    uintptr_t start = view->address, end = start + view->length;
    if (!md_cache_walk(start, end, is_exclusive, NULL))
        return 0;
    while (!md_cache_settle())
        if (md_pause())
            return -1;
    md_owner owner = {view->owner, view->base, view->base + view->base_length};
    if (md_audit(start, end, view->owner ? &owner : NULL, NULL))
        return -1;
    return await_unpins(start, end, is_exclusive_and_leaving, NULL);
}

int md_region_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"with_room", with_room, METH_VARARGS, NULL},
        {"evict", evict, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
