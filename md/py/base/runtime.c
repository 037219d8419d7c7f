/* What all of the CPython glue shares: the table of callbacks, and facts about the process. */
#include "runtime.h"

#include "base/descriptors.h"

#include <unistd.h>

struct md_python md_python;
struct md_names md_names;
unsigned md_generation;

int md_status_of(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

void md_free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

int md_pause(void)
{
    Py_BEGIN_ALLOW_THREADS
    usleep(100);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

static PyObject *generation(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLong(md_generation);
}

static PyObject *is_finalizing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(!Py_IsInitialized());
}

static PyObject *fill_standard_descriptors(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    md_fill_standard_descriptors();
    Py_RETURN_NONE;
}

/* The table, the callbacks and the types exist once in a process, so they serve one interpreter. */
PyObject *md_require_main_interpreter(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (!PyInterpreterState_GetID(PyInterpreterState_Get()))
        Py_RETURN_NONE;
    return PyErr_Format(PyExc_ImportError,
                        "ucx_md cannot be used in a subinterpreter; use it in the main interpreter "
                        "(mod_wsgi: WSGIApplicationGroup %%{GLOBAL}), or in another process");
}

static PyObject *set_callbacks(PyObject *Py_UNUSED(module), PyObject *table)
{
#define READ(name) if (!(md_python.name = PyObject_GetAttrString(table, #name))) return NULL;
    MD_CALLBACKS(READ)
    Py_RETURN_NONE;
}

PyMethodDef md_runtime_functions[] = {
    {"generation", generation, METH_NOARGS, NULL},
    {"is_finalizing", is_finalizing, METH_NOARGS, NULL},
    {"fill_standard_descriptors", fill_standard_descriptors, METH_NOARGS, NULL},
    {"require_main_interpreter", md_require_main_interpreter, METH_NOARGS, NULL},
    {"set_callbacks", set_callbacks, METH_O, NULL},
    {0},
};
