/* The base of `Context`: its cache's counters and regions, flushing it and closing it. */
#include "registration.h"

static PyObject *set_up(md_context *context, PyObject *args)
{
    unsigned long long max_regions, max_bytes;
    if (context->cache)
        return PyErr_Format(md_python.InvalidParamError, "the context is already initialised");
    if (!PyArg_ParseTuple(args, "pKK", &context->cache_enabled, &max_regions, &max_bytes) ||
        !(context->cache = md_cache_new(max_regions, max_bytes)))
        return NULL;
    context->generation = md_generation;
    Py_RETURN_NONE;
}

static PyObject *get_stats(md_context *context, PyObject *Py_UNUSED(args))
{
    md_cache *cache = md_context_own_cache(context);
    if (!cache || md_drain_unpins())
        return NULL;
    md_stats stats = md_cache_stats(cache);
    return Py_BuildValue("kkkkkk", stats.hits, stats.misses, stats.evictions, stats.invalidations,
                         stats.regions, stats.bytes);
}

typedef struct {
    const md_cache *cache;
    md_region *copies;
    size_t count, room;
} listing;

static bool copy_region(md_node *node, void *argument)
{
    listing *list = argument;
    const md_region *region = (md_region *)node;
    if (region->cache == list->cache && region->state == MD_LIVE) {
        list->copies[list->count] = *region;
        /* Keep the domain's name, which lives for good. The domain itself may be freed once the
         * mutex is unlocked. */
        list->copies[list->count++].domain = ((md_domain *)region->domain)->name;
    }
    return list->count == list->room;
}

static PyObject *list_regions(md_context *context, PyObject *Py_UNUSED(args))
{
    listing found = {.cache = md_context_own_cache(context)};
    if (!found.cache)
        return NULL;
    found.room = found.cache->users;
    if (!(found.copies = PyMem_Malloc(found.room * sizeof *found.copies)))
        return PyErr_NoMemory();
    md_cache_walk(0, UINTPTR_MAX, copy_region, &found);
    PyObject *list = PyList_New((Py_ssize_t)found.count);
    for (size_t i = 0; list && i < found.count; i++) {
        const md_region *region = &found.copies[i];
        PyObject *item = Py_BuildValue("OkkiiI", region->domain, region->node.start,
                                       region->node.end - region->node.start, region->mem_type,
                                       region->access, region->ref_count);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item))
            Py_CLEAR(list);
    }
    PyMem_Free(found.copies);
    return list;
}

static PyObject *flush(md_context *context, PyObject *Py_UNUSED(args))
{
    md_cache *cache = md_context_own_cache(context);
    if (cache)
        md_cache_evict(cache, NULL);
    return !cache || md_finish_unpins() ? NULL : Py_NewRef(Py_None);
}

static void stop_caching(md_context *context)
{
    context->closed = true;
    if (context->cache && context->generation == md_generation)
        md_cache_stop_keeping(context->cache, NULL);
    md_context_forget_defaults(context);
}

static PyObject *close_context(md_context *context, PyObject *Py_UNUSED(args))
{
    stop_caching(context);
    return md_finish_unpins() ? NULL : Py_NewRef(Py_None);
}

static void finalize(md_context *context)
{
    /* Unlike `close`, a finalizer does not wait for the unpins of other threads. */
    MD_RUN_UNRAISABLE((stop_caching(context), md_drain_unpins()), NULL);
}

static int traverse(md_context *context, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)context));
    for (int i = 0; i < MD_MAX_TYPES; i++)
        Py_VISIT(context->defaults[i]);
    return 0;
}

static void dealloc(md_context *context)
{
    PyObject_GC_UnTrack(context);
    md_context_forget_defaults(context);
    if (context->cache && context->generation == md_generation)
        md_cache_drop(context->cache);
    md_free_object((PyObject *)context);
}

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL

static PyMethodDef methods[] = {
    {"_register", FAST(md_register_one)},
    {"_register_private", FAST(md_register_private)},
    {"_register_many", FAST(md_register_many)},
    {"_add_domains", (PyCFunction)md_add_domains, METH_VARARGS, NULL},
    {"_set_up", (PyCFunction)set_up, METH_VARARGS, NULL},
    {"_stats", (PyCFunction)get_stats, METH_NOARGS, NULL},
    {"_regions", (PyCFunction)list_regions, METH_NOARGS, NULL},
    {"_flush", (PyCFunction)flush, METH_NOARGS, NULL},
    {"_close", (PyCFunction)close_context, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_closed", T_BOOL, offsetof(md_context, closed), READONLY, NULL},
    {0},
};

PyType_Spec md_context_spec = MD_TYPE_SPEC(
    "ucx_md._native.core.Context", md_context, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    {Py_tp_new, PyType_GenericNew}, {Py_tp_finalize, finalize}, {Py_tp_dealloc, dealloc},
    {Py_tp_traverse, traverse}, {Py_tp_clear, md_context_forget_defaults}, {Py_tp_methods, methods},
    {Py_tp_members, members});
