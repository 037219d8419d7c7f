/* What a Buffer and a View have in common: where their elements lie in memory. */
#pragma once

#include "runtime.h"

enum { MD_INLINE_DIMS = 4 };

/* The first fields of both types, as PyObject_HEAD is of every object. `address` and `length` run
 * from the lowest byte to the highest, and `first` is the address of element 0. `device` is -1 for
 * host memory. The strides are in bytes, and follow the shape in one array. */
#define MD_LAYOUT_HEAD                                                                             \
    PyObject_HEAD uintptr_t address, length, first;                                                \
    int mem_type, device, ndim;                                                                    \
    int64_t *shape, *strides, inline_dims[2 * MD_INLINE_DIMS];                                     \
    bool readonly

typedef struct __attribute__((may_alias)) {
    MD_LAYOUT_HEAD;
} md_layout;

/* Makes room in a Buffer or View for `ndim` sizes and strides. Returns 0, or -1 with an error. */
int md_layout_reserve(void *object, int ndim);
/* Fills that room from two tuples. Returns 0, or -1 if an error is set, even an earlier one. */
int md_layout_read(void *object, PyObject *shape, PyObject *strides);
/* Frees a Buffer or View, with its shape and strides. */
void md_layout_free(void *object);
/* Getters for the attributes that both types have. */
PyObject *md_get_mem_type(md_layout *self, void *closure);
PyObject *md_get_device(md_layout *self, void *closure);
/* Gets the strides if `of_strides` is not NULL, and otherwise the shape. */
PyObject *md_get_dims(md_layout *self, void *of_strides);
