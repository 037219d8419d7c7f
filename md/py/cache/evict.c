/* Making room: evicting idle regions for a call that ran out of memory, or from a range. */
#include "region.h"

#include "base/descriptors.h"

PyObject *md_retry_after_eviction(PyObject *function, PyObject *args, const md_domain *domain)
{
    md_fill_standard_descriptors(); /* every `pin` and `allocate` hook is called from here */
    /* Other threads may take the room that an eviction makes, so try again, up to a limit. */
    for (int attempt = 0;; attempt++) {
        uint64_t before = md_unpinned;
        md_hook_depth++;
        PyObject *result = PyObject_Call(function, args, NULL);
        md_hook_depth--;
        if (result || attempt == 32 || md_hook_depth ||
            !PyErr_ExceptionMatches(md_python.OutOfMemoryError))
            return result;
        md_raised refusal = md_set_aside();
        /* Evict the domain's own idle regions first. If it has none, evict those of all domains,
         * because limits such as locked memory are shared among them. */
        if (!domain || !md_cache_evict(NULL, domain))
            md_cache_evict(NULL, NULL);
        int status = md_finish_unpins();
        md_raise_again(refusal);
        if (status || md_unpinned == before)
            return NULL;
        PyErr_Clear();
    }
}

static PyObject *retry_after_eviction(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? md_retry_after_eviction(function, rest, NULL) : NULL;
    Py_XDECREF(rest);
    /* Leave the unpins that finalizers queued meanwhile to the progress thread. An interrupt while
     * unpinning here would lose the result. */
    if (md_cache_has_queued())
        sem_post(&md_cache_wakeup);
    return result;
}

static PyObject *evict(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long start, end;
    if (!PyArg_ParseTuple(args, "kk", &start, &end))
        return NULL;
    md_cache_evict_range(start, end);
    return md_drain_unpins() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef md_evict_functions[] = {
    {"retry_after_eviction", retry_after_eviction, METH_VARARGS, NULL},
    {"evict", evict, METH_VARARGS, NULL},
    {0},
};
