/* Block indices: read from a sequence or an integer array into a private copy, and checked. */
#include "front.h"

enum { MANY = 1 << 22 }; /* Python checks that more indices than this fit in RAM */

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

static const char *const NAMES[] = {"src_blocks", "dst_blocks"};

/* Gives a side room for its values. */
static int reserve(md_indices *side, Py_ssize_t count)
{
    if (count > PY_SSIZE_T_MAX / 16)
        return MD_NO_MEMORY_ERROR;
    if (!(side->owner = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof *side->values)))
        return -1;
    side->values = (int64_t *)PyBytes_AsString(side->owner);
    side->count = count;
    return 0;
}

/* Returns a View if the indices are an integer array that needs no help from Python, and otherwise
 * None, or NULL with an error. */
static PyObject *plain_array(const md_pairs *self, PyObject *given, int *is_signed)
{
    known_type type;
    if (md_classify(given, &type))
        return NULL;
    if (type.kind != NDARRAY && type.kind != TENSOR)
        Py_RETURN_NONE;
    md_view *view = md_inspect(given, NULL);
    if (!view || (view->ndim == 1 && view->shape[0] <= MANY && !(view->traits & MD_IS_MASKED) &&
                  (view->mem_type == MD_HOST || (view->mem_type == MD_CUDA && self->kept)) &&
                  md_view_holds_integers(view, is_signed)))
        return (PyObject *)view;
    Py_DECREF((PyObject *)view);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int keep_on_gpu(const md_pairs *self, md_view *view, bool is_signed, bool dst,
                       md_indices *side)
{
    side->owner = Py_NewRef((PyObject *)view);
    side->count = view->shape[0];
    side->on_gpu =
        (md_launch_side){.limit = UINT64_MAX,
                         .indices = view->first,
                         .stride = view->strides[0],
                         .kind = MD_ON_GPU,
                         .width = (int32_t)(is_signed ? -view->itemsize : view->itemsize)};
    for (uint64_t i = 0; i < self->count; i++)
        side->on_gpu.limit = md_min(side->on_gpu.limit, md_side_of(&self->pairs[i], dst)->limit);
    if ((view->first | (uint64_t)view->strides[0]) % (uint64_t)view->itemsize ||
        view->device != self->device)
        return MD_FAIL(md_python.InvalidParamError,
                       "%U: %s must be aligned, and on the GPU of the buffers", self->operation,
                       NAMES[dst]);
    return md_view_check_mapped(view, NAMES[dst], &(md_pointer){0});
}

static int read_side(const md_pairs *self, PyObject *given, PyObject *stream, bool dst,
                     md_indices *side)
{
    int is_signed = true, status = -1;
    bool listed = PyList_CheckExact(given) || PyTuple_CheckExact(given);
    PyObject *source = listed ? PySequence_Tuple(given) : plain_array(self, given, &is_signed);
    if (source == Py_None) {
        Py_DECREF(source);
        PyObject *answer = PyObject_CallFunction(md_python.prepare_indices, "sOOO", NAMES[dst],
                                                 given, stream, self->kept ? Py_True : Py_False);
        source = answer && PyArg_ParseTuple(answer, "Op", &source, &is_signed) ? Py_NewRef(source)
                                                                               : NULL;
        Py_XDECREF(answer);
    }
    md_view *view = source && Py_IS_TYPE(source, md_view_type) ? (md_view *)source : NULL;
    if (view && view->mem_type != MD_HOST && view->length)
        status = keep_on_gpu(self, view, is_signed, dst, side);
    else if (source && !reserve(side, view ? view->shape[0] : PyTuple_Size(source)))
        status = !side->count ? 0
                 : view       ? read_array(view, is_signed, side->values, side->count)
                              : read_tuple(source, side->values, side->count);
    Py_XDECREF(source);
    return status;
}

static bool is_pad(const md_pairs *self, const md_indices *side, Py_ssize_t i)
{
    return self->has_pad && side->values && side->values[i] == self->pad;
}

/* Passes over each pair of indices that has a pad on either side. */
static int drop_pads(const md_pairs *self, md_indices sides[2])
{
    Py_ssize_t kept = 0, count = sides[0].count;
    for (int dst = 0; dst < 2; dst++)
        if (!sides[dst].owner) {
            if (reserve(&sides[dst], count))
                return -1;
            /* A counted position is never a pad. */
            for (Py_ssize_t i = 0; i < count; i++)
                if (!is_pad(self, &sides[!dst], i)) {
                    sides[dst].values[kept] = i;
                    sides[!dst].values[kept++] = sides[!dst].values[i];
                }
            sides[0].count = sides[1].count = kept;
            return 0;
        }
    for (Py_ssize_t i = 0; i < count; i++)
        if (!is_pad(self, &sides[0], i) && !is_pad(self, &sides[1], i)) {
            sides[0].values[kept] = sides[0].values[i];
            sides[1].values[kept++] = sides[1].values[i];
        }
    sides[0].count = sides[1].count = kept;
    return 0;
}

/* Raises if an index occurs twice. None is over `highest`, except that a pad is -1. */
static int check_repeats(const md_pairs *self, const md_indices *side, uint64_t highest)
{
    const uint64_t *indices = (uint64_t *)side->values;
    size_t count = (size_t)side->count, i = 0;
    /* Use a bitmap if it would be small, and otherwise an open-addressed hash set. */
    bool dense = highest / 64 < 4 * count;
    int bits = 65 - __builtin_clzll(count | 1);
    size_t slots = dense ? highest / 64 + 1 : (size_t)1 << bits;
    uint64_t *seen = PyMem_Calloc(slots, sizeof *seen);
    if (!seen)
        return MD_NO_MEMORY_ERROR;
    for (; i < count; i++) {
        uint64_t index = indices[i], mark = dense ? (uint64_t)1 << index % 64 : index + 1;
        if (index > highest)
            continue;
        size_t slot = dense ? index / 64 : index * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (!dense && seen[slot] && seen[slot] != mark)
            slot = (slot + 1) % slots;
        if (seen[slot] & mark)
            break;
        seen[slot] |= mark;
    }
    PyMem_Free(seen);
    return i == count
               ? 0
               : MD_FAIL(md_python.InvalidParamError, "%U: destination block %llu is repeated",
                         self->operation, (unsigned long long)indices[i]);
}

/* Checks that a side's indices lie within every buffer. Where the other side is on the GPU, a pad
 * stays in its place, and becomes -1. */
static int check_side(const md_pairs *self, md_indices sides[2], bool dst)
{
    md_indices *side = &sides[dst];
    int64_t low = 0, high = side->values ? -1 : side->count - 1;
    for (Py_ssize_t i = 0; side->values && i < side->count; i++) {
        if (sides[!dst].on_gpu.kind && is_pad(self, side, i)) {
            side->values[i] = -1;
            continue;
        }
        low = side->values[i] < low ? side->values[i] : low;
        high = side->values[i] > high ? side->values[i] : high;
    }
    for (const md_pair *pair = self->pairs; pair < self->pairs + self->count; pair++) {
        const md_side *own = md_side_of(pair, dst);
        if (low < 0 || (high >= 0 && (uint64_t)high >= own->limit)) {
            PyErr_Format(md_python.InvalidParamError,
                         "%U: index %lld in %s is out of range: %s has %llu blocks of %llu bytes, "
                         "%lld apart",
                         self->operation, (long long)(low < 0 ? low : high), NAMES[dst],
                         dst ? "dst" : "src", (unsigned long long)own->limit,
                         (unsigned long long)md_block_bytes(pair), (long long)own->step);
            return md_blame(self, pair->leaf);
        }
    }
    return dst && side->values && self->count && high >= 0
               ? check_repeats(self, side, (uint64_t)high)
               : 0;
}

int md_read_indices(const md_pairs *self, PyObject *dst, PyObject *src, PyObject *stream,
                    md_indices sides[2])
{
    if ((dst != Py_None && read_side(self, dst, stream, true, &sides[1])) ||
        (src != Py_None && read_side(self, src, stream, false, &sides[0])))
        return -1;
    if (dst != Py_None && src != Py_None && sides[0].count != sides[1].count)
        return MD_FAIL(md_python.InvalidParamError, "%U: %zd dst_blocks, but %zd src_blocks",
                       self->operation, sides[1].count, sides[0].count);
    sides[0].count = sides[1].count = sides[dst != Py_None].count;
    if (self->has_pad && !sides[0].on_gpu.kind && !sides[1].on_gpu.kind && drop_pads(self, sides))
        return -1;
    for (int is_dst = 1; is_dst >= 0; is_dst--)
        if (!sides[is_dst].on_gpu.kind && check_side(self, sides, is_dst))
            return -1;
    return 0;
}
