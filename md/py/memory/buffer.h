/* What buffer.c, lending.c and pool.c share. */
#pragma once

#include "py/base/runtime.h"

/* The memory that a Buffer, its views and its exports share; it goes with the last of them.
 *
 * The collector cannot see through it, on purpose. It would finalize the owner of a Buffer in a
 * garbage cycle while that cycle's other finalizers can still reach the memory. */
typedef struct md_block {
    PyObject_HEAD
    struct md_block_state {
        PyObject *owner; /* the keeper, or the Pool */
        PyObject *allocation; /* the whole allocation's; `owner` keeps it alive */
        void (*give_back)(struct md_block *); /* set for a block of a Pool */
        uintptr_t address, length;
        size_t piece; /* which part of the Pool it came from */
        int mem_type, device;
        unsigned generation;
        bool inherited; /* whether a forked child has this memory too */
    } state;
    /* If set, called at the end with an object that keeps the memory; if that raises, its
     * `later` is. */
    PyObject *on_release;
} md_block;

enum { MD_INLINE_DIMS = 4, MD_MAX_DIMS = 64 };

typedef struct {
    PyObject_HEAD
    md_block *block; /* NULL once closed, unless `lent` */
    PyObject *on_close;
    uintptr_t address, length, first;
    int mem_type, device, ndim;
    uint8_t code, bits; /* DLPack's */
    bool readonly, closed;
    bool lent; /* someone has the address, and keeps only this object alive */
    int64_t *shape, *strides;
    int64_t inline_dims[2 * MD_INLINE_DIMS];
} md_buffer;

extern PyTypeObject *md_buffer_type;

/* Each returns a new reference, or NULL. A new block and a new Buffer are blank. */
md_block *md_block_new(void);
md_buffer *md_buffer_new(PyTypeObject *type, int ndim);

/* Makes a blank Buffer of one dimension the bytes of a block, and takes that reference. */
void md_buffer_cover(md_buffer *self, md_block *block);

/* Returns a Buffer of the same block, with no layout yet. */
md_buffer *md_buffer_sibling(md_buffer *self, int ndim);

/* Returns a Buffer with the same memory and layout. */
md_buffer *md_buffer_twin(md_buffer *self);

/* Returns -1 with an error if the Buffer is closed, or its memory is the parent's; else 0. */
int md_buffer_check(md_buffer *self);

bool md_buffer_contiguous(const md_buffer *self, bool fortran);

int md_block_init(PyObject *module);
int md_buffer_init(PyObject *module);
int md_pool_init(PyObject *module);

/* In lending.c. */
int md_buffer_get(PyObject *self, Py_buffer *view, int flags);
void md_buffer_release(PyObject *self, Py_buffer *view);
PyObject *md_buffer_capsule(PyObject *self, PyObject *args);
