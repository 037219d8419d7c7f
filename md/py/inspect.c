/* From an object to a View. Our own Buffers, the buffer protocol and torch are read here;
 * `ucx_md._inspect` reads the slower protocols, and calls back with what it found. */
#include "buffer.h"
#include "view.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

static bool lies_in(const md_view *view, uintptr_t base, uintptr_t length)
{
    return !view->length ||
           (base <= view->address && view->address + view->length <= base + length);
}

static int dangling(const md_view *view)
{
    PyErr_Format(md_python.StaleError,
                 "this %S no longer has its memory: what it views was resized, freed or closed",
                 (PyObject *)Py_TYPE(view->object));
    return -1;
}

/* Calls a method without arguments for an address or a size. */
static int ask(PyObject *object, PyObject *method, uintptr_t *value)
{
    PyObject *answer = PyObject_CallMethodObjArgs(object, method, NULL);
    *value = answer ? PyLong_AsSize_t(answer) : (size_t)-1;
    Py_XDECREF(answer);
    return *value == (size_t)-1 && PyErr_Occurred() ? -1 : 0;
}

static int storage_range(PyObject *storage, uintptr_t *base, uintptr_t *length)
{
    return ask(storage, md_names.data_ptr, base) || ask(storage, md_names.nbytes, length) ? -1 : 0;
}

/* Takes an owner's range from the view before, if that has just asked the same owner. */
static bool inherit(md_view *view, const md_view *previous, const PyObject *owner, md_anchor anchor)
{
    if (!previous || previous->owner != owner || previous->anchor != anchor ||
        !lies_in(view, previous->base, previous->base_length))
        return false;
    view->base = previous->base;
    view->base_length = previous->base_length;
    view->anchor = anchor;
    return true;
}

/* The storage is the owner: it outlives `tensor.data = other`, and shows `resize_`. */
static int own_by_storage(md_view *view, PyObject *tensor, const md_view *previous)
{
    view->owner = PyObject_CallMethodObjArgs(tensor, md_names.untyped_storage, NULL);
    if (inherit(view, previous, view->owner, MD_ANCHOR_STORAGE))
        return 0;
    if (!view->owner || storage_range(view->owner, &view->base, &view->base_length))
        return -1;
    view->anchor = MD_ANCHOR_STORAGE;
    return lies_in(view, view->base, view->base_length) ? 0 : dangling(view);
}

static int read_dlpack(md_view *view, const dl_tensor *tensor)
{
    switch (tensor->device_type) {
    case DL_CPU:
    case DL_CUDA_HOST:
    case DL_ROCM_HOST: view->mem_type = MD_HOST; break;
    case DL_CUDA: view->mem_type = MD_CUDA; break;
    case DL_CUDA_MANAGED: view->mem_type = MD_CUDA_MANAGED; break;
    case DL_ROCM: view->mem_type = MD_ROCM; break;
    case DL_ONE_API: view->mem_type = MD_ZE_DEVICE; break;
    default: view->mem_type = MD_TYPE_COUNT - 1;
    }
    view->device = view->mem_type == MD_HOST ? -1 : tensor->device_id;
    view->first = (uintptr_t)tensor->data + tensor->byte_offset;
    view->dtype_code = tensor->code;
    view->dtype_bits = tensor->bits;
    if (tensor->bits * tensor->lanes % 8) {
        PyErr_Format(md_python.UnsupportedError, "elements of %d bits have no byte addresses; "
                     "view the buffer as uint8", tensor->bits * tensor->lanes);
        return -1;
    }
    int64_t dense = view->itemsize = tensor->bits * tensor->lanes / 8;
    if (md_view_dimensions(view, tensor->ndim))
        return -1;
    for (int i = view->ndim - 1; i >= 0; i--) {
        view->shape[i] = tensor->shape[i];
        view->strides[i] = tensor->strides ? tensor->strides[i] * view->itemsize : dense;
        __builtin_mul_overflow(dense, tensor->shape[i], &dense);
    }
    return md_view_measure(view);
}

/* Each reader returns 0, or -1 with an error, or 1 to leave the object to Python. */

static int defer_to_python(void)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return -1;
    PyErr_Clear();
    return 1;
}

static int read_tensor(md_view *view, const dl_exchange *exchange, const md_view *previous)
{
    enum { COMPLEX = 5 };
    dl_tensor tensor;
    if (exchange->borrow(view->object, &tensor) || read_dlpack(view, &tensor))
        return defer_to_python();
    /* A lazy conjugate or negation is not in the bytes. */
    uintptr_t lazy = 0;
    if (tensor.code == COMPLEX && ask(view->object, md_names.is_conj, &lazy))
        return -1;
    if (!lazy && !view->contiguous && ask(view->object, md_names.is_neg, &lazy))
        return -1;
    if (lazy || (view->length && !tensor.data))
        return 1;
    return own_by_storage(view, view->object, previous) ? defer_to_python() : 0;
}

static int read_export(md_view *view, const Py_buffer *export)
{
    view->first = (uintptr_t)export->buf;
    view->readonly = export->readonly;
    int64_t dense = view->itemsize = export->itemsize;
    if (md_view_dimensions(view, export->ndim))
        return -1;
    for (int i = view->ndim - 1; i >= 0; i--) {
        view->shape[i] = export->shape ? export->shape[i] : export->len / export->itemsize;
        view->strides[i] = export->strides ? export->strides[i] : dense;
        __builtin_mul_overflow(dense, view->shape[i], &dense);
    }
    return md_view_measure(view);
}

/* Follows `base` and `obj` to the last object that can tell its range. */
static PyObject *find_root(PyObject *object, known_type *type, const PyObject *known_root)
{
    PyObject *root = Py_NewRef(object);
    for (int left = 64; left && (type->kind == NDARRAY || PyMemoryView_Check(root)); left--) {
        PyObject *link = type->kind == NDARRAY ? md_names.base : md_names.obj;
        PyObject *next = PyObject_GetAttr(root, link);
        known_type found = {NULL, OTHER, NULL};
        bool failed = !next || (next != Py_None && md_classify(next, &found));
        if (!failed && found.kind == STAND_IN) {
            PyObject *stand_in = next;
            next = PyObject_GetAttr(stand_in, md_names.base);
            Py_DECREF(stand_in);
            failed = !next || md_classify(next, &found);
        }
        if (failed)
            Py_CLEAR(root);
        if (failed || found.kind == OTHER || found.kind == STAND_IN) {
            Py_XDECREF(next);
            break;
        }
        Py_DECREF(root);
        root = next;
        *type = found;
        if (root == known_root)
            break;
    }
    return root;
}

/* Whether an export is the `len` bytes from `buf`, with its axes in any order. NumPy gives a
 * result the order of its operand, which may be neither C's nor Fortran's. */
static bool is_dense(const Py_buffer *export)
{
    Py_ssize_t reach = export->itemsize;
    for (int i = 0; export->len && export->strides && i < export->ndim; i++) {
        if (export->shape[i] > 1 && export->strides[i] <= 0)
            return false;
        reach += (export->shape[i] - 1) * export->strides[i];
    }
    return !export->len || !export->strides || reach == export->len;
}

/* Makes the root the owner, in place of the object itself. */
static int own_by_root(md_view *view, PyObject *root, kind root_kind, const md_view *previous)
{
    if (root_kind == TENSOR)
        return own_by_storage(view, root, previous);
    /* An array is kept from resizing by references to it, and needs no export. */
    if (root_kind == NDARRAY && !PyMemoryView_Check(view->object) &&
        inherit(view, previous, root, MD_ANCHOR_BUFFER)) {
        view->owner = Py_NewRef(root);
        return 0;
    }
    Py_buffer export;
    if (PyObject_GetBuffer(root, &export, PyBUF_STRIDES)) {
        bool closed = root_kind != NDARRAY && PyErr_ExceptionMatches(PyExc_ValueError);
        return defer_to_python() < 0 ? -1 : closed ? dangling(view) : 0;
    }
    bool dense = is_dense(&export);
    if (!dense || !lies_in(view, (uintptr_t)export.buf, (uintptr_t)export.len)) {
        PyBuffer_Release(&export);
        return dense && root_kind == NDARRAY ? dangling(view) : 0;
    }
    /* Holding the root's export instead leaves the user free to release a memoryview. */
    PyBuffer_Release(&view->export);
    view->export = export;
    view->base = (uintptr_t)export.buf;
    view->base_length = (uintptr_t)export.len;
    view->owner = Py_NewRef(root);
    view->anchor = MD_ANCHOR_BUFFER;
    return 0;
}

static int holds_objects(md_view *view, kind object_kind)
{
    if (view->itemsize < (int64_t)sizeof(PyObject *))
        return 0;
    if (object_kind != NDARRAY) {
        const char *format = view->export.format;
        return format && !strcmp(format + strspn(format, "@=<>!"), "O");
    }
    PyObject *dtype = PyObject_GetAttr(view->object, md_names.dtype);
    PyObject *answer = dtype ? PyObject_GetAttr(dtype, md_names.hasobject) : NULL;
    int result = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    Py_XDECREF(dtype);
    return result;
}

static int read_exporter(md_view *view, known_type type, const md_view *previous)
{
    /* NumPy has no format for some dtypes, and is slow to make one for the others. */
    int flags = type.kind == NDARRAY ? PyBUF_STRIDES : PyBUF_RECORDS_RO;
    if (PyObject_GetBuffer(view->object, &view->export, flags)) {
        view->export.obj = NULL;
        return defer_to_python();
    }
    int objects = read_export(view, &view->export) ? -1 : holds_objects(view, type.kind);
    if (objects > 0)
        PyErr_SetString(PyExc_TypeError, "an array of Python objects is no buffer of bytes");
    const PyObject *known_root = previous && previous->anchor == MD_ANCHOR_BUFFER
                                     ? previous->owner : NULL;
    PyObject *root = objects ? NULL : find_root(view->object, &type, known_root);
    int status = root ? 0 : -1;
    if (root && root != view->object)
        status = own_by_root(view, root, type.kind, previous);
    Py_XDECREF(root);
    if (!status && !view->owner) {
        view->owner = Py_NewRef(view->object);
        if (is_dense(&view->export))
            view->anchor = MD_ANCHOR_BUFFER;
    }
    return status;
}

static int read_buffer(md_view *view, md_buffer *buffer)
{
    if (md_buffer_check(buffer) || md_view_dimensions(view, buffer->ndim))
        return -1;
    const struct md_block_state *memory = &buffer->block->is;
    view->owner = Py_NewRef(memory->give_back ? (PyObject *)buffer->block : memory->owner);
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
        return read_tensor(view, type.exchange, previous);
    if (type.kind != NDARRAY && PyObject_TypeCheck(view->object, md_buffer_type))
        return read_buffer(view, (md_buffer *)view->object);
    return type.kind == OTHER || type.kind == STAND_IN ? 1 : read_exporter(view, type, previous);
}

md_view *md_inspect(PyObject *object) { return md_inspect_next(object, NULL); }

md_view *md_inspect_next(PyObject *object, const md_view *previous)
{
    if (Py_IS_TYPE(object, md_view_type))
        return (md_view *)Py_NewRef(object);
    md_view *view = md_view_new(object);
    int status = view ? read_natively(view, previous) : -1;
    if (!status)
        return view;
    Py_XDECREF((PyObject *)view);
    return status < 0 ? NULL : (md_view *)PyObject_CallFunction(md_python.inspect_slowly, "(O)", object);
}

bool md_view_anchored(const md_view *view)
{
    uintptr_t base = 0, length = 0, page = (uintptr_t)getpagesize();
    Py_buffer export;
    switch (view->length ? view->anchor : MD_ANCHOR_NONE) {
    case MD_ANCHOR_NONE:
        return true;
    case MD_ANCHOR_SPAN:
        if (view->guard != Py_None)
            return md_view_anchored((md_view *)view->guard);
        base = view->address & -page;
        return view->mem_type != MD_HOST ||
               !msync((void *)base, view->address + view->length - base, MS_ASYNC) ||
               errno != ENOMEM;
    case MD_ANCHOR_STORAGE:
        if (storage_range(view->owner, &base, &length))
            length = 0;
        break;
    case MD_ANCHOR_BUFFER:
        if (PyMemoryView_Check(view->owner))
            return true;
        if (!PyObject_GetBuffer(view->owner, &export, PyBUF_STRIDES)) {
            base = (uintptr_t)export.buf;
            length = (uintptr_t)export.len;
            PyBuffer_Release(&export);
        }
    }
    /* An interrupt says nothing about the memory: pass it on, and keep the last verdict. */
    if (PyErr_Occurred() && defer_to_python() < 0) {
        PyErr_Clear();
        PyErr_SetInterrupt();
        return true;
    }
    return base == view->base && length == view->base_length;
}

static PyObject *inspect(PyObject *Py_UNUSED(module), PyObject *object)
{
    return (PyObject *)md_inspect(object);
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
    view->guard = Py_NewRef(capsule);
    view->owner = Py_NewRef(object);
    view->readonly = (char)readonly;
    if (read_dlpack(view, tensor) || set_stream(view, stream))
        Py_CLEAR(view);
    return (PyObject *)view;
}

static int read_dimensions(md_view *view, PyObject *shape, PyObject *strides)
{
    if (md_view_dimensions(view, (int)PyTuple_Size(shape)))
        return -1;
    for (int i = 0; i < 2 * view->ndim && !PyErr_Occurred(); i++) {
        PyObject *item = PyTuple_GetItem(i < view->ndim ? shape : strides, i % view->ndim);
        view->shape[i] = item ? PyLong_AsLongLong(item) : 0;
    }
    return PyErr_Occurred() ? -1 : md_view_measure(view);
}

static PyObject *view_of_fields(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object, *owner, *shape, *strides, *stream;
    unsigned long first;
    long long itemsize;
    int anchor, mem_type, device, readonly;
    if (!PyArg_ParseTuple(args, "OOikO!O!LiipO", &object, &owner, &anchor, &first, &PyTuple_Type,
                          &shape, &PyTuple_Type, &strides, &itemsize, &mem_type, &device,
                          &readonly, &stream))
        return NULL;
    md_view *view = md_view_new(object);
    if (!view)
        return NULL;
    view->first = first;
    view->itemsize = itemsize;
    view->mem_type = mem_type;
    view->device = device;
    view->readonly = (char)readonly;
    int status = read_dimensions(view, shape, strides) || set_stream(view, stream);
    if (!status && anchor == MD_ANCHOR_STORAGE) {
        status = own_by_storage(view, owner, NULL);
    } else if (!status) {
        bool parent = Py_IS_TYPE(owner, md_view_type);
        view->anchor = anchor;
        view->guard = Py_NewRef(parent ? owner : Py_None);
        if (owner != Py_None)
            view->owner = Py_XNewRef(parent ? ((md_view *)owner)->owner : owner);
    }
    if (status)
        Py_CLEAR(view);
    return (PyObject *)view;
}

int md_inspect_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"inspect", inspect, METH_O, NULL},
        {"view_of_capsule", view_of_capsule, METH_VARARGS, NULL},
        {"view_of_fields", view_of_fields, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
