/* What comes before a domain's `pin`: the watcher, the pages, and the hook's arguments. */
#include "region.h"

enum { WORTH_PREFAULTING = 32 << 20 }; /* bytes */

int md_ensure_watcher(void)
{
    static unsigned started_in = UINT_MAX; /* a generation */
    if (started_in == md_generation)
        return 0;
    unsigned generation = md_generation;
    PyObject *mode = PyObject_CallNoArgs(md_python.start_watcher);
    if (mode && PyTuple_GetItem(mode, 0) == Py_True)
        started_in = generation;
    return md_status_of(mode);
}

/* Sets a field of a frozen object. It takes the reference to `value`, which may be NULL. */
static int set(PyObject *object, PyObject *name, PyObject *value)
{
    int status = value ? PyObject_GenericSetAttr(object, name, value) : -1;
    Py_XDECREF(value);
    return status;
}

/* Makes a Span without its constructor, whose checks these values have passed. That would be a
 * quarter of what a miss adds to the driver's time. */
static PyObject *span_of(const md_region *region, int device)
{
    uintptr_t address = region->node.start, length = region->node.end - address;
    if (!address) /* a wide alignment reached down to 0 */
        return PyErr_Format(md_python.InvalidParamError,
                            "cannot register the %zu bytes at address 0", (size_t)length);
    PyObject *span = PyType_GenericAlloc((PyTypeObject *)md_python.Span, 0);
    if (span &&
        (set(span, md_names.address, PyLong_FromSize_t(address)) ||
         set(span, md_names.length, PyLong_FromSize_t(length)) ||
         set(span, md_names.owner, Py_NewRef(Py_None)) ||
         set(span, md_names.mem_type,
             Py_XNewRef(PyTuple_GetItem(md_python.memory_types, region->mem_type))) ||
         set(span, md_names.device, device < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(device))))
        Py_CLEAR(span);
    return span;
}

PyObject *md_prepare_pin(const md_region *region, int device, unsigned access)
{
    if (region->mem_type == MD_HOST && region->node.end - region->node.start >= WORTH_PREFAULTING &&
        md_status_of(PyObject_CallFunction(md_python.prefault, "(OkkN)", region->domain,
                                           region->node.start, region->node.end,
                                           PyBool_FromLong(access & MD_WRITE))))
        return NULL;
    PyObject *span = span_of(region, device);
    PyObject *flags = span ? PyObject_CallFunction(md_python.access_flags, "I", access) : NULL;
    PyObject *arguments = flags ? PyTuple_Pack(2, span, flags) : NULL;
    Py_XDECREF(flags);
    Py_XDECREF(span);
    return arguments;
}
