/* The base of `Buffer`: the methods and attributes of a layout over a block of memory. */
#include "buffer.h"

static PyObject *buffer_over(PyObject *type, PyObject *args)
{
    struct md_block_state state = {.generation = md_generation};
    int readonly, inherited;
    if (!PyArg_ParseTuple(args, "Okniipp", &state.owner, &state.address, &state.length,
                          &state.mem_type, &state.device, &readonly, &inherited))
        return NULL;
    md_buffer *self = md_buffer_new((PyTypeObject *)type, 1);
    md_block *block = self ? md_block_new() : NULL;
    if (!block) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    state.allocation = Py_NewRef(state.owner);
    state.inherited = inherited;
    bool is_cuda = state.mem_type == MD_CUDA || state.mem_type == MD_CUDA_MANAGED;
    if (is_cuda && state.length && md_cuda_running())
        state.stamp = (md_cuda_stamp){state.address, md_cuda_buffer_id(state.address)};
    block->state = state;
    md_buffer_cover(self, block);
    self->readonly = readonly;
    return (PyObject *)self;
}

/* Works out a view's range. Returns false if it leaves its parent's range, or if a size
 * overflows. */
static bool measure_within(md_buffer *view, const md_buffer *parent, int64_t offset)
{
    int64_t low = offset, high = offset, nbytes = view->bits / 8;
    bool empty = false;
    for (int i = 0; i < view->ndim; i++) {
        int64_t size = view->shape[i], reach, *edge = view->strides[i] < 0 ? &low : &high;
        empty |= !size;
        if (size < 0 || (size && (__builtin_mul_overflow(nbytes, size, &nbytes) ||
                                  __builtin_mul_overflow(size - 1, view->strides[i], &reach) ||
                                  __builtin_add_overflow(*edge, reach, edge))))
            return false;
    }
    if (empty)
        low = high = offset;
    else if (__builtin_add_overflow(high, view->bits / 8, &high))
        return false;
    view->first = parent->address + offset;
    view->address = parent->address + low;
    view->length = (uint64_t)high - low;
    return low >= 0 && (uint64_t)high <= parent->length;
}

static PyObject *buffer_layout(md_buffer *self, PyObject *args)
{
    PyObject *offset, *shape, *strides;
    unsigned char code, bits;
    int readonly;
    if (!PyArg_ParseTuple(args, "OO!O!bbp", &offset, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides, &code, &bits, &readonly))
        return NULL;
    Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim > MD_MAX_DIMS || ndim != PyTuple_Size(strides))
        return PyErr_Format(md_python.InvalidParamError,
                            "a view has at most %d dimensions, each with a stride; not %zd and %zd",
                            MD_MAX_DIMS, ndim, PyTuple_Size(strides));
    md_buffer *view = md_buffer_sibling(self, ndim);
    if (!view)
        return NULL;
    view->code = code;
    view->bits = bits;
    view->readonly |= readonly;
    int64_t start = PyLong_AsLongLong(offset);
    bool read = !md_layout_read(view, shape, strides);
    if (read && measure_within(view, self, start))
        return (PyObject *)view;
    Py_DECREF(view);
    if (!read && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return NULL;
    PyErr_Clear();
    return PyErr_Format(md_python.InvalidParamError,
                        "a view of shape %R, with %d-byte items and strides %R, at offset %R, "
                        "does not fit a Buffer of %zu bytes",
                        shape, bits / 8, strides, offset, (size_t)self->length);
}

static PyObject *buffer_close(md_buffer *self, PyObject *Py_UNUSED(args))
{
    PyObject *on_close = self->on_close;
    self->on_close = NULL;
    self->closed = true;
    PyObject *result =
        on_close && on_close != Py_None ? PyObject_CallNoArgs(on_close) : Py_NewRef(Py_None);
    Py_XDECREF(on_close);
    if (!self->lent)
        Py_CLEAR(self->block);
    return md_status_of(result) ? NULL : Py_NewRef(Py_None);
}

static PyObject *buffer_enter(PyObject *self, PyObject *Py_UNUSED(args))
{
    return md_buffer_check((md_buffer *)self) ? NULL : Py_NewRef(self);
}

static PyObject *buffer_check(PyObject *self, PyObject *Py_UNUSED(args))
{
    return md_buffer_check((md_buffer *)self) ? NULL : Py_NewRef(Py_None);
}

static PyObject *buffer_lend(md_buffer *self, PyObject *Py_UNUSED(args))
{
    if (md_buffer_check(self))
        return NULL;
    self->lent = true;
    Py_RETURN_NONE;
}

static PyObject *buffer_on_release(md_buffer *self, PyObject *callback)
{
    if (md_buffer_check(self))
        return NULL;
    if (!self->block->on_release)
        self->block->on_release = Py_NewRef(callback);
    return Py_NewRef(self->block->on_release);
}

static PyObject *get_allocation(md_buffer *self, void *Py_UNUSED(closure))
{
    return md_buffer_check(self) ? NULL : Py_NewRef(self->block->state.allocation);
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_BuildValue("ii", ((md_buffer *)self)->code, ((md_buffer *)self)->bits);
}

static PyObject *get_contiguous(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(md_buffer_contiguous((md_buffer *)self, false));
}

static int buffer_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((md_buffer *)self)->on_close);
    return 0;
}

static int buffer_clear(PyObject *self)
{
    Py_CLEAR(((md_buffer *)self)->on_close);
    return 0;
}

static void buffer_dealloc(md_buffer *self)
{
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->on_close);
    Py_CLEAR(self->block);
    md_layout_free(self);
}

static PyMethodDef buffer_methods[] = {
    {"close", (PyCFunction)buffer_close, METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Refuse new calls and let go of the memory, which is released once no view, array,\n"
     "registration or queued copy uses it. Any thread may call this, any number of times."},
    {"__enter__", buffer_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)buffer_close, METH_VARARGS, NULL},
    {"_over", buffer_over, METH_VARARGS | METH_CLASS, NULL},
    {"_layout", (PyCFunction)buffer_layout, METH_VARARGS, NULL},
    {"_capsule", (PyCFunction)md_buffer_capsule, METH_VARARGS, NULL},
    {"_check", buffer_check, METH_NOARGS, NULL},
    {"_lend", (PyCFunction)buffer_lend, METH_NOARGS, NULL},
    {"_on_release", (PyCFunction)buffer_on_release, METH_O, NULL},
    {0},
};

static PyMemberDef buffer_members[] = {
    {"address", T_ULONG, offsetof(md_buffer, address), READONLY, "The address of the lowest byte."},
    {"length", T_ULONG, offsetof(md_buffer, length), READONLY,
     "The bytes from the lowest to the highest."},
    {"readonly", T_BOOL, offsetof(md_buffer, readonly), READONLY, "Whether writing is refused."},
    {"_closed", T_BOOL, offsetof(md_buffer, closed), READONLY, NULL},
    {"_first", T_ULONG, offsetof(md_buffer, first), READONLY, NULL},
    {"_on_close", T_OBJECT, offsetof(md_buffer, on_close), 0, NULL},
    {0},
};

static PyGetSetDef buffer_getters[] = {
    {"mem_type", (getter)md_get_mem_type, NULL, "The memory's `MemoryType`.", NULL},
    {"device", (getter)md_get_device, NULL, "The device's ordinal; None for host memory.", NULL},
    {"shape", (getter)md_get_dims, NULL, "The size of each dimension, in elements.", NULL},
    {"strides", (getter)md_get_dims, NULL, "The step along each dimension, in bytes.", "strides"},
    {"_contiguous", get_contiguous, NULL, NULL, NULL},
    {"_dlpack_dtype", get_dtype, NULL, NULL, NULL},
    {"_allocation", (getter)get_allocation, NULL, NULL, NULL},
    {0},
};

PyType_Spec md_buffer_spec =
    MD_TYPE_SPEC("ucx_md._native.core.BufferBase", md_buffer,
                 Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                 {Py_tp_dealloc, buffer_dealloc}, {Py_tp_traverse, buffer_traverse},
                 {Py_tp_clear, buffer_clear}, {Py_tp_methods, buffer_methods},
                 {Py_tp_members, buffer_members}, {Py_tp_getset, buffer_getters},
                 {Py_bf_getbuffer, md_buffer_get}, {Py_bf_releasebuffer, md_buffer_release});
