/* Drains the queue of regions to unpin, and waits for the unpins of other threads. */
#include "region.h"

_Thread_local int md_hook_depth;
uint64_t md_unpinned;

/* Calls a domain's unpin hook. A failure is only logged, because no caller could act on it. An
 * interrupt is put in `interrupt`. */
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
            md_python.log, "N(NNN)",
            PyUnicode_FromFormat("%U failed to unpin a region", domain->name), failure.type,
            failure.value, failure.traceback ? failure.traceback : Py_NewRef(Py_None)));
        if (PyErr_Occurred())
            md_keep_first(interrupt);
    }
    Py_XDECREF(hook);
}

/* Unpins the first region in the queue. If its domain has `unpin_many`, the domain's other queued
 * regions go in the same call. */
static void unpin_first(md_link *unpin_queue, md_raised *interrupt)
{
    md_region *first = MD_CONTAINER(unpin_queue->next, md_region, queue);
    md_domain *domain = first->domain;
    PyObject *handles =
        domain->unpins_many && unpin_queue->next != unpin_queue->prev ? PyList_New(0) : NULL;
    md_link batch;
    md_list_init(&batch);
    for (md_link *link = unpin_queue->next, *next; link != unpin_queue; link = next) {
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
        md_unpinned++;
        md_region_free(region);
    }
}

int md_drain_unpins_now(void)
{
    md_raised interrupt = {0};
    unsigned generation = md_generation;
    /* Nothing is unpinned at exit: the plugins' modules are being torn down, and the kernel
     * releases every pin anyway. */
    while (md_cache_has_queued() && Py_IsInitialized() && generation == md_generation) {
        md_link unpin_queue;
        md_cache_take_queued(&unpin_queue);
        while (!md_list_empty(&unpin_queue) && generation == md_generation)
            unpin_first(&unpin_queue, &interrupt);
    }
    return interrupt.type ? md_raise_again(interrupt) : 0;
}

int md_drain_unpins(void)
{
    return md_cache_has_queued() && !md_hook_depth ? md_drain_unpins_now() : 0;
}

bool md_is_on_this_thread(const md_region *region)
{
    return region->state != MD_QUEUED && pthread_equal(region->thread, pthread_self());
}

typedef struct {
    /* Wait only for regions with an `unpin_seq` up to this one. Busy threads may keep queueing
     * more, so a wait for all of them might never end. */
    uint64_t latest;
    const void *key; /* NULL for any domain */
} awaited_unpins;

static bool is_among(md_node *node, void *argument)
{
    const awaited_unpins *awaited = argument;
    const md_region *region = (md_region *)node;
    return region->state > MD_LIVE && region->unpin_seq <= awaited->latest &&
           (!awaited->key || region->key == awaited->key) && !md_is_on_this_thread(region);
}

int md_await_unpins(uintptr_t start, uintptr_t end, md_visitor *leaving, void *argument)
{
    while (Py_IsInitialized() && md_cache_walk_subset(MD_LEAVING, start, end, leaving, argument))
        if (md_cache_has_queued() ? md_drain_unpins_now() : md_pause())
            return -1;
    return 0;
}

static int finish_unpins(uintptr_t start, uintptr_t end, const void *key)
{
    awaited_unpins awaited = {md_cache_last_unpin_seq(), key};
    return md_drain_unpins() ? -1
           : md_hook_depth   ? 0
                             : md_await_unpins(start, end, is_among, &awaited);
}

int md_finish_unpins(void) { return finish_unpins(0, UINTPTR_MAX, NULL); }

int md_finish_overlapping_unpins(const md_request *request)
{
    return finish_unpins(request->start, request->end, request->key);
}
