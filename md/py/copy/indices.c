/* Block indices: read from a sequence or an integer array into a private copy, and checked. */
#include "py/views/view.h"

static int read_array(const md_view *view, bool is_signed, int64_t *indices, Py_ssize_t count)
{
#define READ(type)                                                                                 \
    for (Py_ssize_t i = 0; i < count; i++) {                                                       \
        type item;                                                                                 \
        memcpy(&item, (void *)(view->first + (uintptr_t)(i * view->strides[0])), sizeof item);     \
        indices[i] = item;                                                                         \
    }                                                                                              \
    return 0
    switch (is_signed ? -view->itemsize : view->itemsize) {
    case -1: READ(int8_t);
    case 1: READ(uint8_t);
    case -2: READ(int16_t);
    case 2: READ(uint16_t);
    case -4: READ(int32_t);
    case 4: READ(uint32_t);
    case -8:
    case 8: READ(int64_t);
    }
#undef READ
    return MD_FAIL(PyExc_TypeError, "block indices must be integers of 8 to 64 bits");
}

static int read_tuple(PyObject *tuple, int64_t *indices, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        int overflow;
        PyObject *item = PyTuple_GetItem(tuple, i);
        indices[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow)
            indices[i] = overflow < 0 ? INT64_MIN : INT64_MAX;
        else if (PyBool_Check(item))
            PyErr_SetString(PyExc_TypeError, "block indices must be integers, not a mask of bools");
        else if (indices[i] != -1)
            continue;
        if (PyErr_Occurred())
            return -1;
    }
    return 0;
}

/* Takes a tuple or a View of one dimension, and whether the View's integers are signed. Returns the
 * indices as bytes of int64, the lowest index and the highest. */
static PyObject *read_indices(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source;
    int is_signed;
    if (!PyArg_ParseTuple(args, "Op", &source, &is_signed))
        return NULL;
    const md_view *view = Py_IS_TYPE(source, md_view_type) ? (md_view *)source : NULL;
    Py_ssize_t count = view && view->ndim == 1 ? view->shape[0] : PyTuple_Size(source);
    if (count > PY_SSIZE_T_MAX / 16)
        return PyErr_NoMemory();
    PyObject *bytes = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * 8);
    if (!bytes)
        return NULL;
    int64_t *indices = (int64_t *)PyBytes_AsString(bytes), low = INT64_MAX, high = INT64_MIN;
    if (view ? read_array(view, is_signed, indices, count) : read_tuple(source, indices, count)) {
        Py_DECREF(bytes);
        return NULL;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        low = indices[i] < low ? indices[i] : low;
        high = indices[i] > high ? indices[i] : high;
    }
    return Py_BuildValue("NLL", bytes, (long long)low, (long long)high);
}

/* Takes the bytes from read_indices, with no negative index, and the highest index. Returns an
 * index that occurs twice, or None. */
static PyObject *find_repeat(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *bytes;
    unsigned long long highest;
    if (!PyArg_ParseTuple(args, "SK", &bytes, &highest))
        return NULL;
    const uint64_t *indices = (uint64_t *)PyBytes_AsString(bytes);
    size_t count = (size_t)PyBytes_Size(bytes) / 8, i = 0;
    /* Use a bitmap if it would be small, and otherwise an open-addressed hash set. */
    bool dense = highest / 64 < 4 * count;
    int bits = 65 - __builtin_clzll(count | 1);
    size_t slots = dense ? highest / 64 + 1 : (size_t)1 << bits;
    uint64_t *seen = PyMem_Calloc(slots, sizeof *seen);
    if (!seen)
        return PyErr_NoMemory();
    for (; dense && i < count && indices[i] <= highest &&
           !(seen[indices[i] / 64] >> indices[i] % 64 & 1);
         i++)
        seen[indices[i] / 64] |= (uint64_t)1 << indices[i] % 64;
    for (; !dense && i < count; i++) {
        size_t slot = indices[i] * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (seen[slot] && seen[slot] != indices[i] + 1)
            slot = (slot + 1) % slots;
        if (seen[slot])
            break;
        seen[slot] = indices[i] + 1;
    }
    PyMem_Free(seen);
    return i < count ? PyLong_FromUnsignedLongLong(indices[i]) : Py_NewRef(Py_None);
}

PyMethodDef md_indices_functions[] = {
    {"read_indices", read_indices, METH_VARARGS, NULL},
    {"find_repeat", find_repeat, METH_VARARGS, NULL},
    {0},
};
