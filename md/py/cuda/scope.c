/* CudaScope: a `with` block in a CUDA context. In C, so that no interrupt can split it. */
#include "py/base/runtime.h"

#include "cuda/driver.h"

#include <pthread.h>

typedef struct {
    PyObject_HEAD
    int device;
    unsigned long address, context;
    bool entered;
    pthread_t thread;
    md_scope scope;
} cuda_scope;

static PyObject *new_scope(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    cuda_scope *self = (cuda_scope *)PyType_GenericAlloc(type, 0);
    if (self && !PyArg_ParseTuple(args, "ik|k", &self->device, &self->address, &self->context))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *enter(cuda_scope *self, PyObject *Py_UNUSED(args))
{
    if (self->entered)
        return PyErr_Format(md_python.InvalidParamError, "this CUDA scope is already in use");
    self->entered = true;
    self->thread = pthread_self();
    md_pointer found = {.context = self->context};
    int status;
    Py_BEGIN_ALLOW_THREADS /* making a context takes a third of a second */
    if (self->address)
        md_cuda_pointer(self->address, &found);
    status = md_cuda_enter(found.on_device ? found.device : self->device, (md_handle)found.context,
                           &self->scope);
    Py_END_ALLOW_THREADS
    if (!status)
        return PyLong_FromLong(self->scope.device);
    self->entered = false;
    return PyObject_CallFunction(md_python.check_cuda, "(si)", "opening a CUDA context", status);
}

static PyObject *leave(cuda_scope *self, PyObject *Py_UNUSED(args))
{
    if (self->entered)
        md_cuda_leave(&self->scope);
    self->entered = false;
    Py_RETURN_NONE;
}

/* Python 3.14 may raise an interrupt between `__enter__` and the block. It then drops the scope
 * without calling `__exit__`. */
static void dealloc(cuda_scope *self)
{
    if (self->entered && PyErr_Occurred() && pthread_equal(self->thread, pthread_self()))
        md_cuda_leave(&self->scope);
    md_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"__enter__", (PyCFunction)enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)leave, METH_VARARGS, NULL},
    {0},
};

PyType_Spec md_scope_spec = MD_TYPE_SPEC("ucx_md._native.core.CudaScope", cuda_scope, 0,
                                         {Py_tp_new, new_scope}, {Py_tp_dealloc, dealloc},
                                         {Py_tp_methods, methods});
