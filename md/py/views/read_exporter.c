/* Reading an object with the buffer protocol, and finding the base array that owns its memory. */
#include "py/memory/buffer.h"
#include "readers.h"

static int read_export(md_view *view, const Py_buffer *export)
{
    view->first = (uintptr_t)export->buf;
    view->readonly = export->readonly;
    int64_t dense = view->itemsize = export->itemsize;
    if (md_layout_reserve(view, export->ndim))
        return -1;
    for (int i = view->ndim - 1; i >= 0; i--) {
        view->shape[i] = export->shape ? export->shape[i] : export->len / export->itemsize;
        view->strides[i] = export->strides ? export->strides[i] : dense;
        __builtin_mul_overflow(dense, view->shape[i], &dense);
    }
    return md_view_measure(view);
}

/* Follows `base` and `obj` to the last object that can tell its range, and gathers the traits
 * of what it passes. */
static PyObject *find_root(md_view *view, known_type *type, const md_view *previous)
{
    enum { OF_BASES = MD_BORROWS | MD_MAY_NAME_STREAM };
    const PyObject *known_root =
        previous && previous->owner_check == MD_CHECK_BUFFER ? previous->owner : NULL;
    PyObject *root = Py_NewRef(view->object);
    view->traits = type->traits;
    for (int left = 64; left && (type->kind == NDARRAY || PyMemoryView_Check(root)); left--) {
        PyObject *link = type->kind == NDARRAY ? md_names.base : md_names.obj;
        PyObject *next = PyObject_GetAttr(root, link);
        known_type found = {NULL, OTHER, 0, NULL};
        bool failed = !next || (next != Py_None && md_classify(next, &found));
        if (!failed && found.kind == STAND_IN) {
            PyObject *stand_in = next;
            next = PyObject_GetAttr(stand_in, md_names.base);
            Py_DECREF(stand_in);
            failed = !next || md_classify(next, &found);
        }
        if (failed)
            Py_CLEAR(root);
        /* A memoryview of no object was made from a bare address. */
        view->traits |= next == Py_None && link == md_names.obj ? MD_BORROWS
                                                                : found.traits & OF_BASES;
        if (failed || found.kind == OTHER || found.kind == STAND_IN) {
            Py_XDECREF(next);
            break;
        }
        Py_DECREF(root);
        root = next;
        *type = found;
        if (root == known_root) {
            view->traits |= previous->traits & OF_BASES;
            break;
        }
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
        return md_own_by_storage(view, root, previous);
    /* An array is kept from resizing by references to it, and needs no export. */
    if (root_kind == NDARRAY && !PyMemoryView_Check(view->object) &&
        md_inherit_owner(view, previous, root, MD_CHECK_BUFFER)) {
        view->owner = Py_NewRef(root);
        return 0;
    }
    Py_buffer export;
    if (PyObject_GetBuffer(root, &export, PyBUF_STRIDES)) {
        bool closed = root_kind != NDARRAY && PyErr_ExceptionMatches(PyExc_ValueError);
        return md_defer_to_python() < 0 ? -1 : closed ? md_raise_dangling(view) : 0;
    }
    bool dense = is_dense(&export);
    if (!dense || !md_lies_in(view, (uintptr_t)export.buf, (uintptr_t)export.len)) {
        PyBuffer_Release(&export);
        return dense && root_kind == NDARRAY ? md_raise_dangling(view) : 0;
    }
    /* Holding the root's export instead leaves the user free to release a memoryview. */
    PyBuffer_Release(&view->export);
    view->export = export;
    view->base = (uintptr_t)export.buf;
    view->base_length = (uintptr_t)export.len;
    view->owner = Py_NewRef(root);
    view->owner_check = MD_CHECK_BUFFER;
    return 0;
}

/* Makes a Buffer of ours the owner. It tells what the buffer protocol does not: that its memory is
 * managed, or gone. A Buffer that has lent its memory keeps it, even if it is closed. */
static int own_by_buffer(md_view *view, md_buffer *root)
{
    if (!root->block)
        return md_raise_dangling(view);
    if (md_buffer_check_memory(root))
        return -1;
    root->lent = true;
    view->mem_type = root->mem_type;
    view->device = root->device;
    view->stamp = root->block->state.stamp;
    if (md_lies_in(view, root->address, root->length)) {
        view->base = root->address;
        view->base_length = root->length;
    }
    view->owner = Py_NewRef((PyObject *)root);
    PyBuffer_Release(&view->export);
    return 0;
}

/* Whether a format of the struct module has an object. A field's name stands between colons. */
static bool format_has_object(const char *format)
{
    for (bool in_name = false; format && *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

static int holds_objects(md_view *view, kind object_kind)
{
    if (view->itemsize < (int64_t)sizeof(PyObject *))
        return 0;
    if (object_kind != NDARRAY)
        return format_has_object(view->export.format);
    PyObject *dtype = PyObject_GetAttr(view->object, md_names.dtype);
    PyObject *answer = dtype ? PyObject_GetAttr(dtype, md_names.hasobject) : NULL;
    int result = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    Py_XDECREF(dtype);
    return result;
}

int md_read_exporter(md_view *view, known_type type, const md_view *previous)
{
    /* NumPy has no format for some dtypes, and is slow to make one for the others. */
    int flags = type.kind == NDARRAY ? PyBUF_STRIDES : PyBUF_RECORDS_RO;
    if (PyObject_GetBuffer(view->object, &view->export, flags)) {
        view->export.obj = NULL;
        return md_defer_to_python();
    }
    int objects = read_export(view, &view->export) ? -1 : holds_objects(view, type.kind);
    if (objects > 0)
        PyErr_SetString(PyExc_TypeError, "an array of Python objects is no buffer of bytes");
    PyObject *root = objects ? NULL : find_root(view, &type, previous);
    int status = root ? 0 : -1;
    if (root && type.kind == EXPORTER && PyObject_TypeCheck(root, md_buffer_type))
        status = own_by_buffer(view, (md_buffer *)root);
    else if (root && root != view->object)
        status = own_by_root(view, root, type.kind, previous);
    Py_XDECREF(root);
    if (!status && !view->owner) {
        view->owner = Py_NewRef(view->object);
        if (is_dense(&view->export))
            view->owner_check = MD_CHECK_BUFFER;
    }
    return status;
}
