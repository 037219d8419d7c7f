/* A region's Python side: its references, its unpin, and making room for a new one. */
#include "core.h"

_Thread_local int md_hook_depth;

static uint64_t unpinned; /* so far */

void md_shut_down_if_unused(md_domain *domain)
{
    if (!domain->closed || domain->users || domain->shut_down ||
        domain->generation != md_generation || !Py_IsInitialized())
        return;
    domain->shut_down = true;
    md_raised raised = md_set_aside();
    PyObject *result = PyObject_CallMethodObjArgs((PyObject *)domain, md_names.shutdown, NULL);
    if (!result)
        PyErr_WriteUnraisable((PyObject *)domain);
    Py_XDECREF(result);
    md_raise_again(raised);
}

md_region *md_region_new(md_domain *domain, md_cache *cache)
{
    md_region *region = PyMem_Calloc(1, sizeof *region);
    if (!region)
        return (md_region *)PyErr_NoMemory();
    region->domain = Py_NewRef((PyObject *)domain);
    domain->users++;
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
    ((md_domain *)was.domain)->users--;
    md_shut_down_if_unused(was.domain);
    Py_DECREF((PyObject *)was.domain);
}

/* A failure is logged, as nobody could act on it. An interrupt is put in `interrupt`. */
static void call_unpin(md_domain *domain, PyObject *name, PyObject *argument, md_raised *interrupt)
{
    PyObject *hook = PyObject_GetAttr((PyObject *)domain, name);
    md_hook_depth++;
    int status = hook ? md_run_undo(hook, argument, false, interrupt) : -1;
    md_hook_depth--;
    if (status) {
        md_raised failure = md_set_aside();
        PyErr_NormalizeException(&failure.type, &failure.value, &failure.traceback);
        Py_XDECREF(PyObject_CallFunction(
            md_python.log, "N(NNN)", PyUnicode_FromFormat("%U failed to unpin a region", domain->name),
            failure.type, failure.value, failure.traceback ? failure.traceback : Py_NewRef(Py_None)));
        if (PyErr_Occurred())
            md_keep_first(interrupt);
    }
    Py_XDECREF(hook);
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
    call_unpin(domain, handles ? md_names.unpin_many : md_names.unpin,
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

bool md_is_on_this_thread(const md_region *region)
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
           (!awaited->key || region->key == awaited->key) && !md_is_on_this_thread(region);
}

int md_await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument)
{
    while (Py_IsInitialized() && md_cache_walk(start, end, leaving, argument))
        if (md_cache_has_dead() ? md_reap_now() : md_pause())
            return -1;
    return 0;
}

static int finish_unpins(uintptr_t start, uintptr_t end, const void *key)
{
    deaths awaited = {md_cache_deaths(), key};
    return md_reap() ? -1 : md_hook_depth ? 0 : md_await_unpins(start, end, is_among, &awaited);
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
            !PyErr_ExceptionMatches(md_python.OutOfMemoryError))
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

int md_region_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"with_room", with_room, METH_VARARGS, NULL},
        {"evict", evict, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
