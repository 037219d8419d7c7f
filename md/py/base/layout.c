/* The storage and the Python attributes of a Buffer's or a View's layout. */
#include "layout.h"

int md_layout_reserve(void *object, int ndim)
{
    md_layout *self = object;
    self->shape = ndim <= MD_INLINE_DIMS ? self->inline_dims
                                         : PyMem_Calloc(2 * (size_t)ndim, sizeof(int64_t));
    if (!self->shape)
        return MD_NO_MEMORY_ERROR;
    self->ndim = ndim < 0 ? 0 : ndim;
    self->strides = self->shape + self->ndim;
    return 0;
}

int md_layout_read(void *object, PyObject *shape, PyObject *strides)
{
    md_layout *self = object;
    for (int i = 0; i < 2 * self->ndim && !PyErr_Occurred(); i++) {
        PyObject *item = PyTuple_GetItem(i < self->ndim ? shape : strides, i % self->ndim);
        self->shape[i] = item ? PyLong_AsLongLong(item) : 0;
    }
    return PyErr_Occurred() ? -1 : 0;
}

void md_layout_free(void *object)
{
    md_layout *self = object;
    if (self->shape != self->inline_dims)
        PyMem_Free(self->shape);
    md_free_object(object);
}

PyObject *md_get_mem_type(md_layout *self, void *Py_UNUSED(closure))
{
    return Py_XNewRef(PyTuple_GetItem(md_python.memory_types, self->mem_type));
}

PyObject *md_get_device(md_layout *self, void *Py_UNUSED(closure))
{
    return self->device < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(self->device);
}

PyObject *md_get_dims(md_layout *self, void *of_strides)
{
    PyObject *tuple = PyTuple_New(self->ndim);
    for (int i = 0; tuple && i < self->ndim; i++) {
        PyObject *item = PyLong_FromLongLong((of_strides ? self->strides : self->shape)[i]);
        if (!item || PyTuple_SetItem(tuple, i, item))
            Py_CLEAR(tuple);
    }
    return tuple;
}
