/* The base of `Pool`: taking a block and giving it back. The GIL is the only lock, so nothing
 * between reading the pool's state and changing it may run Python code. */
#include "buffer.h"

#include "base/tree.h"
#include "memory/buddy.h"

typedef struct {
    PyObject_HEAD
    md_block *region; /* NULL once the pool is closed and its last block is back */
    PyTypeObject *buffer_type;
    md_buddy **pieces; /* one between each two seams, so that no block straddles a seam */
    size_t piece_count;
    unsigned shift; /* the allocator's unit is 1 << shift bytes */
    bool open;
    size_t capacity, requested, used, blocks;
} pool;

static void release_region(pool *self)
{
    while (self->piece_count)
        md_buddy_destroy(self->pieces[--self->piece_count]);
    PyMem_Free(self->pieces);
    self->pieces = NULL;
    self->capacity = 0;
    Py_CLEAR(self->region);
}

static uint64_t units(const pool *self, uint64_t nbytes)
{
    return nbytes ? ((nbytes - 1) >> self->shift) + 1 : 0;
}

static void give_back(md_block *block)
{
    pool *self = (pool *)block->state.owner;
    uint64_t count = units(self, block->state.length);
    if (count)
        md_buddy_give(self->pieces[block->state.piece], block->state.address >> self->shift, count);
    self->requested -= block->state.length;
    self->used -= count << self->shift;
    if (!--self->blocks && !self->open)
        release_region(self);
}

static bool usable(const pool *self)
{
    return self->open && self->region->state.generation == md_generation;
}

static int carve(pool *self, md_block *block, uint64_t nbytes, uint64_t alignment)
{
    uint64_t count = units(self, nbytes), start = 0;
    size_t piece = 0;
    for (; count; piece++) {
        if (piece == self->piece_count)
            return MD_BUDDY_FULL;
        int status = md_buddy_take(self->pieces[piece], count, units(self, alignment), &start);
        if (status == MD_BUDDY_OK)
            break;
        if (status != MD_BUDDY_FULL)
            return status;
    }
    block->state = self->region->state;
    block->state.owner = Py_NewRef((PyObject *)self);
    block->state.give_back = give_back;
    block->state.address = start << self->shift;
    block->state.length = nbytes;
    block->state.piece = piece;
    self->requested += nbytes;
    self->used += count << self->shift;
    self->blocks++;
    return MD_BUDDY_OK;
}

/* Returns a Buffer; None if there is no room or the pool cannot be used; or NULL. */
static PyObject *take(pool *self, uint64_t nbytes, uint64_t alignment)
{
    if (!usable(self))
        Py_RETURN_NONE;
    md_buffer *buffer = md_buffer_new(self->buffer_type, 1);
    md_block *block = buffer ? md_block_new() : NULL;
    int status = !block         ? MD_BUDDY_NO_MEMORY
                 : usable(self) ? carve(self, block, nbytes, alignment)
                                : MD_BUDDY_FULL;
    if (status == MD_BUDDY_OK) {
        md_buffer_cover(buffer, block);
        return (PyObject *)buffer;
    }
    Py_XDECREF((PyObject *)block);
    Py_XDECREF((PyObject *)buffer);
    return status == MD_BUDDY_FULL ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *pool_take(PyObject *self, PyObject *args)
{
    unsigned long long nbytes, alignment;
    return PyArg_ParseTuple(args, "KK", &nbytes, &alignment) ? take((pool *)self, nbytes, alignment)
                                                             : NULL;
}

/* Returns the value of an exact int that fits 64 signed bits, and -1 for anything else. */
static long long plain_size(PyObject *number)
{
    int overflow;
    return PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
}

/* The usual call ends here. Sizes as text, a full pool and every error go to `Pool._alloc`. */
static PyObject *pool_alloc(PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *names)
{
    Py_ssize_t named = names ? PyTuple_Size(names) : 0;
    if (count == 1 && (!named || (named == 1 && !PyUnicode_CompareWithASCIIString(
                                                    PyTuple_GetItem(names, 0), "alignment")))) {
        long long nbytes = plain_size(args[0]);
        long long alignment = named && args[1] != Py_None ? plain_size(args[1]) : 1;
        if (nbytes >= 0 && alignment > 0 && !(alignment & (alignment - 1))) {
            PyObject *buffer = take((pool *)self, nbytes, alignment);
            if (buffer != Py_None)
                return buffer;
            Py_DECREF(buffer);
        }
    }
    PyObject *method = PyObject_GetAttrString(self, "_alloc"), *result = NULL;
    PyObject *positional = method ? PyTuple_New(count) : NULL;
    PyObject *keywords = positional ? PyDict_New() : NULL;
    bool ready = keywords;
    for (Py_ssize_t i = 0; ready && i < count + named; i++)
        ready = !(i < count ? PyTuple_SetItem(positional, i, Py_NewRef(args[i]))
                            : PyDict_SetItem(keywords, PyTuple_GetItem(names, i - count), args[i]));
    if (ready)
        result = PyObject_Call(method, positional, keywords);
    Py_XDECREF(keywords);
    Py_XDECREF(positional);
    Py_XDECREF(method);
    return result;
}

static PyObject *pool_open(pool *self, PyObject *args)
{
    PyObject *region, *ranges;
    unsigned shift;
    if (!PyArg_ParseTuple(args, "O!IO!", md_buffer_type, &region, &shift, &PyList_Type, &ranges) ||
        md_buffer_check((md_buffer *)region))
        return NULL;
    if (self->buffer_type)
        return PyErr_Format(md_python.InvalidParamError,
                            "a Pool is set up once, over an open Buffer");
    size_t count = PyList_Size(ranges);
    if (!(self->pieces = PyMem_Calloc(count, sizeof(md_buddy *))))
        return PyErr_NoMemory();
    while (self->piece_count < count) {
        unsigned long long start, end;
        md_buddy **piece = &self->pieces[self->piece_count];
        if (!PyArg_ParseTuple(PyList_GetItem(ranges, self->piece_count), "KK", &start, &end) ||
            !(*piece = md_buddy_create(start, end))) {
            release_region(self);
            return PyErr_Occurred() ? NULL : PyErr_NoMemory();
        }
        self->piece_count++;
        self->capacity += (end - start) << shift;
    }
    self->region = (md_block *)Py_NewRef((PyObject *)((md_buffer *)region)->block);
    self->buffer_type = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(region));
    self->shift = shift;
    self->open = true;
    Py_RETURN_NONE;
}

static PyObject *pool_close(pool *self, PyObject *Py_UNUSED(args))
{
    self->open = false;
    if (!self->blocks)
        release_region(self);
    Py_RETURN_NONE;
}

static PyObject *pool_counts(pool *self, PyObject *Py_UNUSED(args))
{
    uint64_t largest = 0;
    for (size_t i = 0; i < self->piece_count; i++)
        largest = md_max(largest, md_buddy_largest(self->pieces[i]));
    return Py_BuildValue("nnnnnn", self->capacity, self->requested, self->used,
                         self->capacity - self->used, (size_t)largest << self->shift, self->blocks);
}

static void pool_dealloc(PyObject *object)
{
    release_region((pool *)object);
    Py_XDECREF((PyObject *)((pool *)object)->buffer_type);
    md_free_object(object);
}

static PyMethodDef pool_methods[] = {
    {"alloc", (PyCFunction)(void (*)(void))pool_alloc, METH_FASTCALL | METH_KEYWORDS,
     "alloc($self, /, nbytes, *, alignment=None)\n--\n\n"
     "Return a block of `nbytes` as a Buffer, uncleared. This never waits for the GPU.\n\n"
     "`alignment` is a power of two, for a block that needs more than the pool's. The block goes\n"
     "back to the pool when its last view has died and the copies queued on it have run."},
    {"_open", (PyCFunction)pool_open, METH_VARARGS, NULL},
    {"_take", pool_take, METH_VARARGS, NULL},
    {"_counts", (PyCFunction)pool_counts, METH_NOARGS, NULL},
    {"_close", (PyCFunction)pool_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec md_pool_spec =
    MD_TYPE_SPEC("ucx_md._native.core.PoolBase", pool, Py_TPFLAGS_BASETYPE,
                 {Py_tp_dealloc, pool_dealloc}, {Py_tp_methods, pool_methods});
