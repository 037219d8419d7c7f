/* What all of the CPython glue shares: the table of callbacks, and exception handling. */
#include "runtime.h"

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

md_raised md_set_aside(void)
{
    md_raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    return raised;
}

void md_keep_first(md_raised *first)
{
    if (first->type)
        PyErr_Clear();
    else
        *first = md_set_aside();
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

static PyObject *generation(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLong(md_generation);
}

static PyObject *is_finalizing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(!Py_IsInitialized());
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
    {"set_callbacks", set_callbacks, METH_O, NULL},
    {0},
};
