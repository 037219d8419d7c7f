/* The lifetime of a block of memory, and making the Buffers that lie over one. */
#include "buffer.h"

static PyTypeObject *block_type;
PyTypeObject *md_buffer_type;

md_block *md_block_new(void) { return (md_block *)PyType_GenericAlloc(block_type, 0); }

/* Moves the memory to a new block, which `on_release` keeps for as long as it needs. */
static void defer_release(md_block *self)
{
    PyObject *type, *value, *traceback, *result = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    md_block *deferred = md_block_new();
    if (deferred) {
        deferred->state = self->state;
        result = PyObject_CallFunctionObjArgs(self->on_release, deferred, NULL);
    }
    /* A Ctrl-C must neither free the memory early nor be lost. */
    if (deferred && !result) {
        md_raised raised = md_set_aside();
        result = PyObject_CallMethod(self->on_release, "defer", "O", deferred);
        Py_CLEAR(result);
        md_raise_again(raised);
        if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
            PyErr_Clear();
            PyErr_SetInterrupt();
            result = Py_NewRef(Py_None);
        }
    }
    if (!result)
        PyErr_WriteUnraisable(self->on_release);
    Py_XDECREF(result);
    Py_XDECREF((PyObject *)deferred);
    Py_DECREF(self->on_release);
    PyErr_Restore(type, value, traceback);
}

static void block_dealloc(PyObject *object)
{
    md_block *self = (md_block *)object;
    if (self->on_release) {
        defer_release(self);
    } else {
        if (self->state.give_back)
            self->state.give_back(self);
        Py_XDECREF(self->state.owner);
    }
    md_free_object(object);
}

md_buffer *md_buffer_new(PyTypeObject *type, int ndim)
{
    md_buffer *self = (md_buffer *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->shape =
        ndim <= MD_INLINE_DIMS ? self->inline_dims : PyMem_Malloc(2 * ndim * sizeof(int64_t));
    if (!self->shape) {
        Py_DECREF(self);
        return (md_buffer *)PyErr_NoMemory();
    }
    self->strides = self->shape + ndim;
    self->ndim = ndim;
    return self;
}

static void attach(md_buffer *self, md_block *block)
{
    self->block = block;
    self->mem_type = block->state.mem_type;
    self->device = block->state.device;
}

void md_buffer_cover(md_buffer *self, md_block *block)
{
    attach(self, block);
    self->address = self->first = block->state.address;
    self->shape[0] = self->length = block->state.length;
    self->strides[0] = 1;
    self->code = 1;
    self->bits = 8;
}

int md_buffer_check(md_buffer *self)
{
    if (self->closed || !self->block) {
        PyErr_Format(md_python.InvalidParamError, "the Buffer of %zu bytes at %p is closed",
                     (size_t)self->length, (void *)self->address);
        return -1;
    }
    if (self->block->state.inherited || self->block->state.generation == md_generation)
        return 0;
    PyErr_Format(md_python.StaleError,
                 "the Buffer of %zu bytes at %p stayed in the parent process: a forked child "
                 "gets neither device memory nor what was allocated with inherit=False",
                 (size_t)self->length, (void *)self->address);
    return -1;
}

md_buffer *md_buffer_sibling(md_buffer *self, int ndim)
{
    md_buffer *other = md_buffer_new(Py_TYPE((PyObject *)self), ndim);
    /* Checked afterwards, since allocating can run a finalizer that closes `self`. */
    if (!other || md_buffer_check(self)) {
        Py_XDECREF((PyObject *)other);
        return NULL;
    }
    attach(other, (md_block *)Py_NewRef((PyObject *)self->block));
    other->readonly = self->readonly;
    return other;
}

md_buffer *md_buffer_twin(md_buffer *self)
{
    md_buffer *twin = md_buffer_sibling(self, self->ndim);
    if (twin) {
        twin->address = self->address;
        twin->length = self->length;
        twin->first = self->first;
        twin->code = self->code;
        twin->bits = self->bits;
        memcpy(twin->shape, self->shape, 2 * self->ndim * sizeof(int64_t));
    }
    return twin;
}

bool md_buffer_contiguous(const md_buffer *self, bool fortran)
{
    int64_t stride = self->bits / 8;
    for (int i = 0; self->length && i < self->ndim; i++) {
        int axis = fortran ? i : self->ndim - 1 - i;
        if (self->shape[axis] != 1 && self->strides[axis] != stride)
            return false;
        stride *= self->shape[axis];
    }
    return true;
}

static PyType_Spec block_spec = {
    .name = "ucx_md._native.core.Block",
    .basicsize = sizeof(md_block),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, block_dealloc}, {0}},
};

int md_block_init(PyObject *module)
{
    return (block_type = md_add_type(module, &block_spec)) ? 0 : -1;
}
