/* From two lists of buffers to pairs: reading the views, matching their shapes, and checking them.
 */
#include "front.h"

PyTypeObject *md_pairs_type;

/* How the buffers are divided into blocks. `[1]` is the destination's. */
typedef struct {
    long long length;   /* of a block; 0 if blocks are indices along a dimension */
    long long sides[2]; /* the strides, or the dimensions */
} division;

int md_blame(const md_pairs *self, uint64_t leaf)
{
    if (self->name == Py_None || !PyErr_ExceptionMatches(PyExc_Exception))
        return -1;
    md_raised raised = md_set_aside();
    PyErr_NormalizeException(&raised.type, &raised.value, &raised.traceback);
    PyObject *place = PyObject_CallFunction(self->name, "K", (unsigned long long)leaf);
    PyObject *args =
        place ? Py_BuildValue("(N)", PyUnicode_FromFormat("%S (at %U)", raised.value, place))
              : NULL;
    if (args)
        PyObject_SetAttrString(raised.value, "args", args);
    Py_XDECREF(args);
    Py_XDECREF(place);
    return md_raise_again(raised);
}

static uint64_t element_bytes(const md_view *view)
{
    uint64_t bytes = (uint64_t)view->itemsize;
    for (int i = 0; i < view->ndim; i++)
        bytes *= (uint64_t)view->shape[i];
    return bytes;
}

/* Raises InvalidParamError. The format takes the operation, and each side's shape and strides. */
static int refuse(const md_pairs *self, const char *format, md_view *dst, md_view *src)
{
    PyObject *fields[4] = {md_get_dims((md_layout *)dst, NULL), md_get_dims((md_layout *)dst, dst),
                           md_get_dims((md_layout *)src, NULL), md_get_dims((md_layout *)src, src)};
    if (!PyErr_Occurred())
        PyErr_Format(md_python.InvalidParamError, format, self->operation, fields[0], fields[1],
                     fields[2], fields[3]);
    for (int i = 0; i < 4; i++)
        Py_XDECREF(fields[i]);
    return -1;
}

/* Walks a view's dimensions, without `skipped` and those of size 1. An element's own bytes count as
 * the last. Returns the size, or 0 after the last. */
static uint64_t next_dimension(const md_view *view, int skipped, int *cursor, int64_t *stride)
{
    for (int i; (i = (*cursor)++) <= view->ndim;) {
        int64_t size = i < view->ndim ? view->shape[i] : view->itemsize;
        *stride = i < view->ndim ? view->strides[i] : 1;
        if (i != skipped && size != 1)
            return (uint64_t)size;
    }
    return 0;
}

/* Gives a pair one axis for each dimension. Returns false if the shapes differ. */
static bool match_dimensions(md_pair *pair, const md_view *dst, int dst_skipped, const md_view *src,
                             int src_skipped)
{
    pair->length = 1;
    for (int dst_cursor = 0, src_cursor = 0;;) {
        md_axis axis;
        axis.size = next_dimension(dst, dst_skipped, &dst_cursor, &axis.dst);
        if (axis.size != next_dimension(src, src_skipped, &src_cursor, &axis.src) ||
            pair->axis_count == MD_MAX_AXES)
            return false;
        if (!axis.size)
            return true;
        pair->axes[pair->axis_count++] = axis;
    }
}

/* Returns the bytes of one index along a dimension if they are adjacent and in order, or else 0. */
static uint64_t dense_bytes(const md_view *view, int skipped)
{
    int64_t dense = view->itemsize;
    for (int i = view->ndim - 1; i >= 0; i--) {
        if (i != skipped && view->shape[i] != 1 && view->strides[i] != dense)
            return 0;
        dense *= i == skipped ? 1 : view->shape[i];
    }
    return (uint64_t)dense;
}

static bool is_plain_bytes(const md_view *view) { return view->ndim == 1 && view->itemsize == 1; }

static int describe_whole(const md_pairs *self, md_pair *pair, md_view *dst, md_view *src,
                          bool same_shapes)
{
    if (dst->contiguous && src->contiguous && dst->length == src->length &&
        (!same_shapes || is_plain_bytes(dst) || is_plain_bytes(src) ||
         (dst->ndim == src->ndim &&
          !memcmp(dst->shape, src->shape, (size_t)dst->ndim * sizeof *dst->shape)))) {
        pair->length = dst->length;
        return 0;
    }
    if (element_bytes(dst) != element_bytes(src) && !same_shapes)
        return MD_FAIL(
            md_python.InvalidParamError,
            "%U: the destination has %llu bytes and the source %llu; slice the larger one",
            self->operation, (unsigned long long)element_bytes(dst),
            (unsigned long long)element_bytes(src));
    if (dst->length && src->length && match_dimensions(pair, dst, -1, src, -1))
        return 0;
    return refuse(self,
                  dst->itemsize == src->itemsize
                      ? "%U: the layouts differ: shape %R with strides %R from shape %R with "
                        "strides %R; give both the same shape"
                      : "%U: the layouts differ: shape %R with strides %R from shape %R with "
                        "strides %R, whose elements have "
                        "another size; give both the same shape and type",
                  dst, src);
}

static int describe_dimension(const md_pairs *self, md_pair *pair, md_view *views[2],
                              const division *blocks)
{
    int dims[2];
    for (int dst = 0; dst < 2; dst++) {
        const md_view *view = views[dst];
        long long dim = blocks->sides[dst];
        if (dim < -view->ndim || dim >= view->ndim)
            return MD_FAIL(md_python.InvalidParamError,
                           "%U: dim=%lld is out of range: %s has %d dimensions", self->operation,
                           dim, dst ? "dst" : "src", view->ndim);
        dims[dst] = (int)(dim < 0 ? dim + view->ndim : dim);
        md_side *side = dst ? &pair->dst : &pair->src;
        side->step = view->strides[dims[dst]];
        side->limit = (uint64_t)view->shape[dims[dst]];
    }
    for (int dst = 0; dst < 2; dst++)
        if (!views[dst]->length && md_side_of(pair, dst)->limit) /* its blocks are empty */
            return views[!dst]->length
                       ? refuse(self,
                                "%U: the blocks of shape %R with strides %R and of shape %R with "
                                "strides %R differ: only one is empty",
                                views[1], views[0])
                       : 0;
    /* Blocks whose elements are adjacent on both sides need only be of one size, as buffers do. */
    pair->length = dense_bytes(views[1], dims[1]);
    if ((pair->length && pair->length == dense_bytes(views[0], dims[0])) ||
        match_dimensions(pair, views[1], dims[1], views[0], dims[0]))
        return 0;
    return refuse(self,
                  "%U: the blocks differ: shape %R with strides %R from shape %R with strides %R; "
                  "without `dim`, both "
                  "must have the same shape and element size",
                  views[1], views[0]);
}

static bool same_layout(const md_view *a, const md_view *b)
{
    return b && a->ndim == b->ndim && a->itemsize == b->itemsize &&
           !memcmp(a->shape, b->shape, 2 * (size_t)a->ndim * sizeof *a->shape);
}

static int describe_bytes(const md_pairs *self, md_pair *pair, md_view *views[2],
                          md_view *previous[2], const division *blocks)
{
    pair->length = (uint64_t)blocks->length;
    for (int dst = 0; dst < 2; dst++) {
        md_side *side = dst ? &pair->dst : &pair->src;
        uint64_t length = views[dst]->length;
        side->base = views[dst]->address;
        side->step = blocks->sides[dst];
        side->limit =
            length < pair->length ? 0 : (length - pair->length) / (uint64_t)side->step + 1;
    }
    if ((views[0]->contiguous && views[1]->contiguous) ||
        (same_layout(views[0], previous[0]) && same_layout(views[1], previous[1])))
        return 0;
    return md_status_of(PyObject_CallFunction(md_python.check_rows, "OOOLLL", self->operation,
                                              views[1], views[0], blocks->length, blocks->sides[1],
                                              blocks->sides[0]));
}

/* Whether a destination's rows meet, within a block or between blocks. */
static bool writes_twice(const md_pair *pair)
{
    if (pair->dst.limit < 2 || pair->axis_count == MD_MAX_AXES)
        return md_overlaps_itself(pair);
    md_box box;
    md_pair *whole = md_box_of(pair, &box);
    whole->axes[whole->axis_count++] = (md_axis){pair->dst.limit, pair->dst.step, pair->src.step};
    md_pair_simplify(whole, true);
    return md_overlaps_itself(whole);
}

static void note_memory(md_pairs *self, const md_view *view)
{
    if (view->mem_type == MD_HOST || !view->length)
        return;
    self->by_plugin |= view->mem_type > MD_CUDA_MANAGED;
    self->several_gpus |= self->device_address && view->device != self->device;
    if (!self->device_address) {
        self->device = view->device;
        self->device_address = view->address;
    }
}

/* Appends a leaf's pair, unless it is empty. Its axes go to the end of `self->axes`. */
static int add_pair(md_pairs *self, uint32_t leaf, md_view *views[2], md_view *previous[2],
                    const division *blocks, bool same_shapes, size_t *axis_count)
{
    md_box box;
    md_pair *pair = &box.pair;
    *pair = (md_pair){
        .dst = {.base = views[1]->first, .limit = 1, .host = views[1]->mem_type == MD_HOST},
        .src = {.base = views[0]->first, .limit = 1, .host = views[0]->mem_type == MD_HOST},
        .count = 1,
        .axes = box.axes,
        .leaf = leaf};
    int status = !blocks          ? describe_whole(self, pair, views[1], views[0], same_shapes)
                 : blocks->length ? describe_bytes(self, pair, views, previous, blocks)
                                  : describe_dimension(self, pair, views, blocks);
    if (status || !pair->length)
        return status;
    md_pair_simplify(pair, true);
    if (writes_twice(pair))
        return refuse(
            self,
            "%U: with shape %R and strides %R the destination's elements overlap or interleave; "
            "give it memory of its own for each element",
            views[1], views[0]);
    int plain = md_views_plainly_match(views[1], views[0]);
    if (plain < 0 ||
        (!plain && md_status_of(PyObject_CallFunctionObjArgs(
                       md_python.warn_of_values, self->operation, views[1], views[0], NULL))))
        return -1;
    if (pair->axis_count) {
        md_axis *axes = PyMem_Realloc(self->axes, (*axis_count + pair->axis_count) * sizeof *axes);
        if (!axes)
            return MD_NO_MEMORY_ERROR;
        memcpy((self->axes = axes) + *axis_count, pair->axes, pair->axis_count * sizeof *axes);
        *axis_count += pair->axis_count;
    }
    self->pairs[self->count++] = *pair;
    note_memory(self, views[1]);
    note_memory(self, views[0]);
    return 0;
}

int md_check_overlap(const md_pairs *self, md_pair *pairs, bool *reads_written)
{
    uint32_t leaves[2];
    int found = md_find_overlap(pairs, self->count, leaves);
    if (found == MD_CANNOT_TELL)
        return MD_NO_MEMORY_ERROR;
    if (!found || (*reads_written = found == MD_READS_WRITTEN && !self->device_address))
        return 0;
    PyErr_Format(md_python.InvalidParamError,
                 found == MD_WRITES_TWICE
                     ? "%U: two destinations overlap"
                     : "%U: a source overlaps a destination, so the result would depend on the "
                       "GPU's timing; go through a temporary buffer",
                 self->operation);
    md_blame(self, leaves[0]);
    return leaves[0] == leaves[1] ? -1 : md_blame(self, leaves[1]);
}

/* Reads the leaves. `buffers[1]` has the destinations. */
static int read_leaves(md_pairs *self, PyObject *const *buffers[2], Py_ssize_t count,
                       const division *blocks, bool same_shapes)
{
    const char *operation = PyUnicode_AsUTF8AndSize(self->operation, NULL);
    md_view *previous[2] = {NULL, NULL};
    md_pointer last[2] = {0};
    md_answer located[2] = {0};
    size_t axis_count = 0;
    if (!(self->views = PyTuple_New(2 * count)))
        return -1;
    if (count > UINT32_MAX ||
        !(self->pairs = count > 1 ? PyMem_Malloc((size_t)count * sizeof(md_pair)) : &self->one))
        return MD_NO_MEMORY_ERROR;
    for (Py_ssize_t i = 0; i < count; i++) {
        md_view *views[2];
        for (int dst = 1; dst >= 0; dst--)
            if (!(views[dst] = md_inspect(buffers[dst][i], previous[dst])) ||
                PyTuple_SetItem(self->views, 2 * i + !dst, (PyObject *)views[dst]) ||
                (dst && md_view_check_writable(views[dst], operation)))
                return md_blame(self, (uint64_t)i);
        uint64_t before = self->count;
        if (add_pair(self, (uint32_t)i, views, previous, blocks, same_shapes, &axis_count))
            return md_blame(self, (uint64_t)i);
        for (int dst = 1; dst >= 0 && self->count > before; dst--) {
            md_pair *pair = &self->pairs[before];
            /* One question to the driver shows that the memory is there, and serves the route. */
            if (views[dst]->mem_type == MD_CUDA && !blocks && md_is_flat(pair) && md_cuda_running())
                md_locate(pair, dst, &located[dst]);
            if (!md_side_of(pair, dst)->known &&
                md_view_check_mapped(views[dst], operation, &last[dst]))
                return md_blame(self, (uint64_t)i);
        }
        memcpy(previous, views, sizeof previous);
    }
    axis_count = 0;
    for (md_pair *pair = self->pairs; pair < self->pairs + self->count;
         axis_count += pair++->axis_count)
        pair->axes = pair->axis_count ? self->axes + axis_count : NULL;
    /* Whether blocks overlap depends on the indices of each run. */
    return blocks ? 0 : md_check_overlap(self, self->pairs, &self->reads_written);
}

static md_pairs *new_pairs(PyObject *operation, PyObject *name)
{
    md_pairs *self = (md_pairs *)PyType_GenericAlloc(md_pairs_type, 0);
    if (self) {
        self->operation = Py_NewRef(operation);
        self->name = Py_NewRef(name);
        self->device = -1;
    }
    return self;
}

md_pairs *md_pairs_of_two(PyObject *dst, PyObject *src)
{
    md_pairs *self = new_pairs(md_names.copy, Py_None);
    if (self && read_leaves(self, (PyObject *const *[]){&src, &dst}, 1, NULL, false))
        Py_CLEAR(self);
    return self;
}

PyObject *md_pairs_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *operation, *dsts, *srcs, *name, *divided, *pad = Py_None;
    int same_shapes;
    division blocks;
    if (!PyArg_ParseTuple(args, "UO!O!OpO", &operation, &PyList_Type, &dsts, &PyList_Type, &srcs,
                          &name, &same_shapes, &divided) ||
        (divided != Py_None && !PyArg_ParseTuple(divided, "LLLO", &blocks.length, &blocks.sides[1],
                                                 &blocks.sides[0], &pad)))
        return NULL;
    /* The caller made both lists for this call, so nothing else changes them. */
    Py_ssize_t count = PyList_Size(dsts);
    PyObject **buffers = PyMem_Malloc(2 * (size_t)count * sizeof *buffers);
    md_pairs *self = buffers ? new_pairs(operation, name) : (md_pairs *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; self && i < count; i++) {
        buffers[i] = PyList_GetItem(srcs, i);
        buffers[count + i] = PyList_GetItem(dsts, i);
    }
    if (self) {
        self->in_blocks = divided != Py_None;
        self->has_pad = pad != Py_None;
        self->pad = self->has_pad ? PyLong_AsLongLong(pad) : 0;
    }
    if (self &&
        (PyErr_Occurred() || read_leaves(self, (PyObject *const *[]){buffers, buffers + count},
                                         count, self->in_blocks ? &blocks : NULL, same_shapes)))
        Py_CLEAR(self);
    PyMem_Free(buffers);
    return (PyObject *)self;
}
