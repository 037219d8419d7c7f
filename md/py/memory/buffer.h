/* Blocks of memory and the Buffers over them: what block.c, buffer.c, lending.c and pool.c
 * share. */
#pragma once

#include "cuda/driver.h"
#include "py/base/layout.h"

/* The memory that a Buffer, its views and its exports share; it goes with the last of them.
 *
 * The collector cannot see through it, on purpose. It would finalize the owner of a Buffer in a
 * garbage cycle while that cycle's other finalizers can still reach the memory. */
typedef struct md_block {
    PyObject_HEAD
    struct md_block_state {
        PyObject *owner; /* the allocation object, or the Pool */
        PyObject *allocation; /* the allocation object; `owner` keeps it alive */
        void (*give_back)(struct md_block *); /* set for a block of a Pool */
        uintptr_t address, length;
        size_t piece; /* which part of the Pool it came from */
        int mem_type, device;
        unsigned generation;
        md_cuda_stamp stamp;
        bool inherited; /* whether a forked child has this memory too */
    } state;
    /* If this is set, it is called when the block dies, with a new block that keeps the memory. If
     * that call raises, the new block is passed to `on_release.defer` instead. */
    PyObject *on_release;
} md_block;

enum { MD_MAX_DIMS = 64 };

typedef struct {
    MD_LAYOUT_HEAD;
    md_block *block; /* NULL once closed, unless `lent` */
    PyObject *on_close;
    uint8_t code, bits; /* DLPack's */
    bool closed;
    bool lent; /* someone has the address, and keeps only this object alive */
} md_buffer;

extern PyTypeObject *md_block_type, *md_buffer_type;

/* Returns a new, blank block, or NULL with an error. */
md_block *md_block_new(void);
/* Returns a new, blank Buffer with room for `ndim` dimensions, or NULL with an error. */
md_buffer *md_buffer_new(PyTypeObject *type, int ndim);

/* Makes a blank Buffer of one dimension cover all of a block's bytes. It steals the reference to
 * the block. */
void md_buffer_cover(md_buffer *self, md_block *block);

/* Returns a Buffer of the same block, with no layout yet. */
md_buffer *md_buffer_sibling(md_buffer *self, int ndim);

/* Returns a Buffer with the same memory and layout. */
md_buffer *md_buffer_twin(md_buffer *self);

/* Returns -1 with an error if the memory of a Buffer that has a block is the parent's, or has ended
 * with its CUDA context; else 0. */
int md_buffer_check_memory(const md_buffer *self);
/* The same for any Buffer, and also fails if it is closed. */
int md_buffer_check(md_buffer *self);

/* Whether the elements lie without gaps in C order or, with `fortran`, in Fortran order. */
bool md_buffer_contiguous(const md_buffer *self, bool fortran);


/* lending.c: the buffer protocol's slot that exports a Buffer. */
int md_buffer_get(md_buffer *self, Py_buffer *view, int flags);
/* lending.c: the buffer protocol's slot that ends an export. */
void md_buffer_release(PyObject *self, Py_buffer *view);
/* lending.c: Buffer._capsule, which returns a DLPack capsule. */
PyObject *md_buffer_capsule(md_buffer *self, PyObject *args);
