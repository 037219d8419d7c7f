/* Tells cheaply that two views have the same type of element, so that Python need not look. */
#include "view.h"

enum { UNKNOWN = -1, BYTES = DL_UINT << 8 | 8 };

/* Returns DLPack's code and bits as one number, or UNKNOWN, with or without an error. Python is
 * asked about NumPy's dtypes, and the answers for the last 16 are kept. */
static int element_key(md_view *view)
{
    static struct {
        PyObject *dtype;
        int key;
    } known[16];
    static size_t next;
    if (view->dtype_code >= 0)
        return view->dtype_bits ? view->dtype_code << 8 | view->dtype_bits : UNKNOWN;
    if (view->owner_check == MD_CHECK_SPAN || (view->itemsize == 1 && view->traits & MD_IS_BYTES))
        return BYTES;
    PyObject *dtype =
        view->traits & MD_IS_NDARRAY ? PyObject_GetAttr(view->object, md_names.dtype) : NULL;
    if (!dtype)
        return UNKNOWN;
    for (size_t i = 0; i < MD_LENGTH(known); i++)
        if (known[i].dtype == dtype) {
            Py_DECREF(dtype);
            return known[i].key;
        }
    int code, bits, key = UNKNOWN;
    PyObject *name, *letter, *found = PyObject_GetAttr((PyObject *)view, md_names.dtype);
    if (found && PyArg_ParseTuple(found, "OiiO", &name, &code, &bits, &letter)) {
        PyObject *forgotten = known[next].dtype;
        known[next].dtype = dtype;
        known[next].key = key = bits ? code << 8 | bits : UNKNOWN;
        next = (next + 1) % MD_LENGTH(known);
        dtype = forgotten;
    }
    Py_XDECREF(found);
    Py_XDECREF(dtype);
    return key;
}

int md_views_plainly_match(md_view *dst, md_view *src)
{
    if ((dst->traits | src->traits) & MD_IS_MASKED)
        return 0;
    int dst_key = element_key(dst);
    if (dst_key == UNKNOWN && PyErr_Occurred())
        return -1;
    int src_key = dst_key == BYTES ? BYTES : element_key(src);
    if (src_key == UNKNOWN)
        return PyErr_Occurred() ? -1 : 0;
    return src_key == BYTES || src_key == dst_key;
}

bool md_view_holds_integers(md_view *view, int *is_signed)
{
    int key = element_key(view);
    *is_signed = key >> 8 == DL_INT;
    return key != UNKNOWN && key >> 8 <= DL_UINT;
}
