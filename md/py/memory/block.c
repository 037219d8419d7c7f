/* The lifetime of a block of memory, and making the Buffers that lie over one. */
#include "buffer.h"

#include "py/base/dlpack.h"

PyTypeObject *md_block_type, *md_buffer_type;

md_block *md_block_new(void) { return (md_block *)PyType_GenericAlloc(md_block_type, 0); }

/* Moves the memory to a new block, which `on_release` keeps for as long as it needs. */
static void defer_release(md_block *self)
{
    md_raised pending = md_set_aside();
    PyObject *result = NULL;
    md_block *deferred = md_block_new();
    if (deferred) {
        deferred->state = self->state;
        result = PyObject_CallFunctionObjArgs(self->on_release, deferred, NULL);
    }
    /* If the call failed, hand the block to `on_release.defer`, so that the memory is not freed
     * early. */
    if (deferred && !result) {
        md_raised raised = md_set_aside();
        PyObject *defer = PyObject_GetAttrString(self->on_release, "defer");
        if (defer)
            md_run_undo(defer, (PyObject *)deferred, true, &raised);
        Py_XDECREF(defer);
        md_raise_again(raised);
    }
    if (!result && !md_postpone_interrupt(false))
        PyErr_WriteUnraisable(self->on_release);
    Py_XDECREF(result);
    Py_XDECREF((PyObject *)deferred);
    Py_DECREF(self->on_release);
    md_raise_again(pending);
}

static void block_dealloc(md_block *self)
{
    if (self->on_release) {
        defer_release(self);
    } else {
        if (self->state.give_back)
            self->state.give_back(self);
        Py_XDECREF(self->state.owner);
    }
    md_free_object((PyObject *)self);
}

md_buffer *md_buffer_new(PyTypeObject *type, int ndim)
{
    md_buffer *self = (md_buffer *)PyType_GenericAlloc(type, 0);
    if (self && md_layout_reserve(self, ndim))
        Py_CLEAR(self);
    return self;
}

void md_buffer_cover(md_buffer *self, md_block *block)
{
    self->block = block;
    self->mem_type = block->state.mem_type;
    self->device = block->state.device;
    self->address = self->first = block->state.address;
    self->shape[0] = self->length = block->state.length;
    self->strides[0] = 1;
    self->code = DL_UINT;
    self->bits = 8;
}

int md_buffer_check_memory(const md_buffer *self)
{
    const struct md_block_state *memory = &self->block->state;
    if (!memory->inherited && memory->generation != md_generation)
        return MD_FAIL(md_python.StaleError,
                       "the Buffer of %zu bytes at %p stayed in the parent process: a forked child "
                       "gets neither device memory nor what was allocated with inherit=False",
                       (size_t)self->length, (void *)self->address);
    if (!md_cuda_stamp_holds(memory->stamp))
        return MD_FAIL(md_python.StaleError,
                       "the Buffer of %zu bytes at %p has lost its memory: its CUDA context was "
                       "reset or destroyed, or has had a fault; allocate or attach it again",
                       (size_t)self->length, (void *)self->address);
    return 0;
}

int md_buffer_check(md_buffer *self)
{
    if (self->closed || !self->block)
        return MD_FAIL(md_python.InvalidParamError, "the Buffer of %zu bytes at %p is closed",
                       (size_t)self->length, (void *)self->address);
    return md_buffer_check_memory(self);
}

md_buffer *md_buffer_sibling(md_buffer *self, int ndim)
{
    md_buffer *other = md_buffer_new(Py_TYPE((PyObject *)self), ndim);
    /* Checked afterwards, since allocating can run a finalizer that closes `self`. */
    if (!other || md_buffer_check(self)) {
        Py_XDECREF((PyObject *)other);
        return NULL;
    }
    other->block = (md_block *)Py_NewRef((PyObject *)self->block);
    other->mem_type = self->mem_type;
    other->device = self->device;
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

PyType_Spec md_block_spec =
    MD_TYPE_SPEC("ucx_md._native.core.Block", md_block, Py_TPFLAGS_DISALLOW_INSTANTIATION,
                 {Py_tp_dealloc, block_dealloc});
