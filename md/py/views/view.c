/* The View type: its range arithmetic, and its attributes for Python. */
#include "view.h"

PyTypeObject *md_view_type;

md_view *md_view_new(PyObject *object)
{
    md_view *view = (md_view *)PyType_GenericAlloc(md_view_type, 0);
    if (view) {
        view->object = Py_NewRef(object);
        view->device = view->dtype_code = -1;
    }
    return view;
}

int md_view_measure(md_view *view)
{
    int64_t low = 0, high = view->itemsize, dense = view->itemsize;
    bool empty = !view->itemsize, wrong = view->itemsize < 0;
    view->contiguous = true;
    for (int i = view->ndim - 1; i >= 0; i--) {
        int64_t reach, *edge = view->strides[i] < 0 ? &low : &high;
        empty |= !view->shape[i];
        view->contiguous &= view->shape[i] == 1 || view->strides[i] == dense;
        wrong |= view->shape[i] < 0 ||
                 __builtin_mul_overflow(view->shape[i] - 1, view->strides[i], &reach) ||
                 __builtin_add_overflow(*edge, reach, edge);
        if (__builtin_mul_overflow(dense, view->shape[i], &dense))
            view->contiguous = false;
    }
    view->contiguous |= empty;
    view->base = view->address = empty ? view->first : view->first + (uintptr_t)low;
    view->base_length = view->length = empty ? 0 : (uintptr_t)high - (uintptr_t)low;
    wrong |= view->address > view->first || view->address + view->length < view->first;
    if (wrong && !empty)
        return MD_FAIL(md_python.InvalidParamError,
                       "the buffer's shape and strides overflow 64 bits");
    return 0;
}

static int traverse(md_view *view, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)view));
    Py_VISIT(view->object);
    Py_VISIT(view->owner);
    Py_VISIT(view->parent);
    Py_VISIT(view->capsule);
    /* Hide an exported memoryview from the garbage collector, which cannot clear one. */
    if (view->export.obj && !PyMemoryView_Check(view->export.obj))
        Py_VISIT(view->export.obj);
    return 0;
}

static void dealloc(md_view *view)
{
    PyObject_GC_UnTrack(view);
    if (view->export.obj)
        PyBuffer_Release(&view->export);
    Py_XDECREF(view->parent);
    Py_XDECREF(view->capsule);
    Py_XDECREF(view->owner);
    Py_XDECREF(view->object);
    md_layout_free(view);
}

static PyObject *get_dtype(md_view *view, void *Py_UNUSED(closure))
{
    return PyObject_CallFunction(md_python.element_type, "Oii", view, view->dtype_code,
                                 view->dtype_bits);
}

static PyObject *get_stream(md_view *view, void *Py_UNUSED(closure))
{
    uintptr_t stream;
    int named = md_view_stream(view, &stream);
    return named < 0 ? NULL : named ? PyLong_FromSize_t(stream) : Py_NewRef(Py_None);
}

static PyObject *get_masked(md_view *view, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(view->traits & MD_IS_MASKED);
}

static PyObject *check_writable(md_view *view, PyObject *name)
{
    const char *operation = PyUnicode_AsUTF8AndSize(name, NULL);
    return !operation || md_view_check_writable(view, operation) ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"check_writable", (PyCFunction)check_writable, METH_O, NULL},
    {0},
};

#define MEMBER(name, kind) {#name, kind, offsetof(md_view, name), READONLY, NULL}

static PyMemberDef members[] = {
    MEMBER(object, T_OBJECT),
    MEMBER(owner, T_OBJECT),
    MEMBER(address, T_ULONG),
    MEMBER(length, T_ULONG),
    MEMBER(first, T_ULONG),
    MEMBER(base, T_ULONG),
    MEMBER(readonly, T_BOOL),
    MEMBER(base_length, T_ULONG),
    MEMBER(contiguous, T_BOOL),
    MEMBER(itemsize, T_LONGLONG),
    MEMBER(dtype_code, T_INT),
    MEMBER(dtype_bits, T_INT),
    {0},
};

static PyGetSetDef properties[] = {
    {"shape", (getter)md_get_dims, NULL, NULL, NULL},
    {"strides", (getter)md_get_dims, NULL, NULL, "strides"},
    {"mem_type", (getter)md_get_mem_type, NULL, NULL, NULL},
    {"device", (getter)md_get_device, NULL, NULL, NULL},
    {"dtype", (getter)get_dtype, NULL, NULL, NULL},
    {"masked", (getter)get_masked, NULL, NULL, NULL},
    {"stream", (getter)get_stream, NULL, NULL, NULL},
    {0},
};

PyType_Spec md_view_spec =
    MD_TYPE_SPEC("ucx_md._native.core.View", md_view,
                 Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, {Py_tp_dealloc, dealloc},
                 {Py_tp_traverse, traverse}, {Py_tp_members, members}, {Py_tp_getset, properties},
                 {Py_tp_methods, methods});
