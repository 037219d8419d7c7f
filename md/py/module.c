/* The module `ucx_md._core`. It shares a file with cffi's `ucx_md._md`, and so its state. */
#include "core.h"

#include "copy.h"

#include <unistd.h>

struct md_names md_names;
PyObject *md_mem_types, *md_access_type;
PyObject *md_invalid_param_error, *md_out_of_memory_error, *md_stale_error, *md_unsupported_error;
unsigned md_generation;

PyTypeObject *md_add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

void md_free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static PyObject *look_up(const char *module, const char *name)
{
    PyObject *path = PyUnicode_FromFormat("ucx_md.%s", module);
    PyObject *found = path ? PyImport_GetModule(path) : NULL;
    if (!found && !PyErr_Occurred())
        found = PyImport_Import(path);
    PyObject *value = found ? PyObject_GetAttrString(found, name) : NULL;
    Py_XDECREF(found);
    Py_XDECREF(path);
    return value;
}

PyObject *md_call(const char *module, const char *function, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *callable = args ? look_up(module, function) : NULL;
    PyObject *result = callable ? PyObject_Call(callable, args, NULL) : NULL;
    Py_XDECREF(callable);
    Py_XDECREF(args);
    return result;
}

md_raised md_set_aside(void)
{
    md_raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    return raised;
}

int md_raise_again(md_raised raised)
{
    if (raised.type)
        PyErr_Restore(raised.type, raised.value, raised.traceback);
    return PyErr_Occurred() ? -1 : 0;
}

int md_pause(void)
{
    Py_BEGIN_ALLOW_THREADS
    usleep(100);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

/* Another thread may have been anywhere, so nothing of the parent's is touched again. */
static void after_fork(void)
{
    md_generation++;
    md_cache_reset();
    md_watcher_after_fork();
    md_cuda_after_fork();
    md_crew_after_fork();
    md_holders_after_fork();
    md_transits_after_fork();
    md_janitor_after_fork();
}

static PyObject *generation(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLong(md_generation);
}

static PyObject *is_finalizing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(!Py_IsInitialized());
}

static int import_names(void)
{
#define INTERN(name) if (!(md_names.name = PyUnicode_InternFromString(#name))) return -1;
    MD_NAMES(INTERN)
#undef INTERN
    PyObject *types = look_up("_types", "MemoryType");
    md_mem_types = types ? PySequence_Tuple(types) : NULL;
    Py_XDECREF(types);
    return md_mem_types && (md_access_type = look_up("_types", "Access")) &&
                   (md_invalid_param_error = look_up("_errors", "InvalidParamError")) &&
                   (md_out_of_memory_error = look_up("_errors", "OutOfMemoryError")) &&
                   (md_stale_error = look_up("_errors", "StaleError")) &&
                   (md_unsupported_error = look_up("_errors", "UnsupportedError"))
               ? 0 : -1;
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyMethodDef functions[] = {
        {"generation", generation, METH_NOARGS, NULL},
        {"is_finalizing", is_finalizing, METH_NOARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ucx_md._core", .m_size = -1,
                                     .m_methods = functions};
    static int (*const parts[])(PyObject *) = {
        md_view_init,    md_inspect_init, md_domain_init, md_region_init, md_context_init,
        md_holder_init,  md_janitor_init, md_scope_init,  md_buffer_init, md_pool_init,
        md_indices_init, md_transit_init,
    };
    if (md_mem_types)
        return PyErr_Format(PyExc_ImportError, "ucx_md can be loaded only once in a process");
    md_cache_reset();
    pthread_atfork(NULL, NULL, after_fork);
    PyObject *module = import_names() ? NULL : PyModule_Create(&definition);
    for (size_t i = 0; module && i < MD_LENGTH(parts); i++)
        if (parts[i](module))
            Py_CLEAR(module);
    return module;
}
