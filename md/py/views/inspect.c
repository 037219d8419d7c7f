/* Turns an object into a View. Our own Buffers, the buffer protocol and torch are read in C;
 * `ucx_md._views.reading` reads the slower protocols, and calls back with what it found. */
#include "py/memory/buffer.h"
#include "readers.h"

static int read_buffer(md_view *view, md_buffer *buffer)
{
    if (md_buffer_check(buffer) || md_layout_reserve(view, buffer->ndim))
        return -1;
    const struct md_block_state *memory = &buffer->block->state;
    view->owner = Py_NewRef(memory->give_back ? (PyObject *)buffer->block : memory->owner);
    view->stamp = memory->stamp;
    view->first = buffer->first;
    view->mem_type = buffer->mem_type;
    view->device = buffer->device;
    view->readonly = buffer->readonly;
    view->itemsize = buffer->bits / 8;
    view->dtype_code = buffer->code;
    view->dtype_bits = buffer->bits;
    memcpy(view->shape, buffer->shape, 2 * (size_t)view->ndim * sizeof *view->shape);
    int status = md_view_measure(view);
    view->base = memory->address;
    view->base_length = memory->length;
    return status;
}

static int read_natively(md_view *view, const md_view *previous)
{
    known_type type;
    if (md_classify(view->object, &type))
        return -1;
    if (type.kind == TENSOR)
        return md_read_tensor(view, type.exchange, previous);
    if (type.kind != NDARRAY && PyObject_TypeCheck(view->object, md_buffer_type))
        return read_buffer(view, (md_buffer *)view->object);
    return type.kind == OTHER || type.kind == STAND_IN ? 1 : md_read_exporter(view, type, previous);
}

/* An array or a CPU tensor calls any memory that it borrows host memory, so ask the driver. */
static void find_true_type(md_view *view)
{
    md_pointer found;
    if (view->mem_type == MD_HOST && view->length && md_view_borrows(view) && md_cuda_running() &&
        !md_cuda_pointer(view->address, &found) && found.on_device) {
        view->mem_type = found.managed ? MD_CUDA_MANAGED : MD_CUDA;
        view->device = found.device;
    }
}

md_view *md_inspect(PyObject *object, const md_view *previous)
{
    if (Py_IS_TYPE(object, md_view_type))
        return (md_view *)Py_NewRef(object);
    md_view *view = md_view_new(object);
    int status = view ? read_natively(view, previous) : -1;
    if (status)
        Py_CLEAR(view);
    if (status > 0)
        view = (md_view *)PyObject_CallFunction(md_python.inspect_slowly, "(O)", object);
    if (view)
        find_true_type(view);
    return view;
}

static PyObject *inspect(PyObject *Py_UNUSED(module), PyObject *object)
{
    return (PyObject *)md_inspect(object, NULL);
}

static PyObject *types_of(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    PyObject *types = count < 0 ? NULL : PySet_New(NULL), *previous = NULL;
    for (Py_ssize_t i = 0; types && i < count; i++) {
        PyObject *type = (PyObject *)Py_TYPE(PyTuple_GetItem(tuple, i));
        if (type != previous && PySet_Add(types, type))
            Py_CLEAR(types);
        previous = type;
    }
    return types;
}

static int set_stream(md_view *view, PyObject *stream)
{
    view->has_stream = stream != Py_None;
    view->stream = view->has_stream ? PyLong_AsSize_t(stream) : 0;
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *view_of_capsule(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object, *capsule, *stream;
    int readonly;
    if (!PyArg_ParseTuple(args, "OOpO", &object, &capsule, &readonly, &stream))
        return NULL;
    const dl_tensor *tensor;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        tensor = &((dl_legacy *)PyCapsule_GetPointer(capsule, "dltensor"))->tensor;
    } else {
        const dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (!managed || managed->major != 1 || managed->flags & DL_COPIED)
            return PyErr_Format(PyExc_BufferError,
                                "__dlpack__ gave a copy, or no DLPack 1.x capsule");
        readonly |= managed->flags & DL_READ_ONLY;
        tensor = &managed->tensor;
    }
    md_view *view = md_view_new(object);
    if (!view)
        return NULL;
    /* The capsule stays unconsumed, so its own destructor releases the export. */
    view->capsule = Py_NewRef(capsule);
    view->owner = Py_NewRef(object);
    view->readonly = readonly;
    view->traits = MD_BORROWS;
    if (md_read_dlpack(view, tensor) || set_stream(view, stream))
        Py_CLEAR(view);
    return (PyObject *)view;
}

static PyObject *view_of_fields(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object, *owner, *shape, *strides, *mem_type, *device, *stream;
    const char *check;
    unsigned long first;
    long long itemsize;
    int readonly;
    if (!PyArg_ParseTuple(args, "OOs(kO!O!L)OOpO", &object, &owner, &check, &first, &PyTuple_Type,
                          &shape, &PyTuple_Type, &strides, &itemsize, &mem_type, &device, &readonly,
                          &stream))
        return NULL;
    md_view *view = md_view_new(object);
    if (!view)
        return NULL;
    view->first = first;
    view->itemsize = itemsize;
    view->mem_type = (int)PySequence_Index(md_python.memory_types, mem_type);
    view->device = device == Py_None ? -1 : (int)PyLong_AsLong(device);
    view->readonly = readonly;
    int status = md_layout_reserve(view, (int)PyTuple_Size(shape)) ||
                 md_layout_read(view, shape, strides) || md_view_measure(view) ||
                 set_stream(view, stream);
    if (!status && !strcmp(check, "storage")) {
        view->traits = MD_IS_TENSOR;
        status = md_own_by_storage(view, owner, NULL);
    } else if (!status) {
        bool parent = Py_IS_TYPE(owner, md_view_type);
        view->owner_check = strcmp(check, "span") ? MD_CHECK_NOTHING : MD_CHECK_SPAN;
        view->traits = view->owner_check == MD_CHECK_SPAN ? 0 : MD_BORROWS;
        view->parent = parent ? Py_NewRef(owner) : NULL;
        if (owner != Py_None)
            view->owner = Py_XNewRef(parent ? ((md_view *)owner)->owner : owner);
    }
    if (status)
        Py_CLEAR(view);
    return (PyObject *)view;
}

PyMethodDef md_inspect_functions[] = {
    {"inspect", inspect, METH_O, NULL},
    {"is_readable", md_is_readable, METH_O, NULL},
    {"types_of", types_of, METH_O, NULL},
    {"view_of_capsule", view_of_capsule, METH_VARARGS, NULL},
    {"view_of_fields", view_of_fields, METH_VARARGS, NULL},
    {0},
};
