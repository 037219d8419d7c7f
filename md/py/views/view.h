/* A View is any buffer, reduced to addresses and kept alive. */
#pragma once

#include "py/base/dlpack.h"
#include "py/base/runtime.h"

/* As `ucx_md._views.reading.kind_of` numbers them. */
typedef enum { OTHER, NDARRAY, TENSOR, STAND_IN, EXPORTER } kind;

typedef struct {
    PyObject *type;
    kind kind;
    const dl_exchange *exchange;
} known_type;

/* Finds the kind of an object's type. Returns 0, or -1 with an error. */
int md_classify(PyObject *object, known_type *found);

enum { MD_INLINE_DIMENSIONS = 4 };

/* How to ask the owner whether it still has its memory. */
typedef enum {
    MD_CHECK_NOTHING,
    MD_CHECK_BUFFER,
    MD_CHECK_STORAGE,
    MD_CHECK_SPAN,
} md_owner_check;

typedef struct {
    PyObject_HEAD
    PyObject *object, *owner;
    PyObject *parent;  /* for a Span: a View of its owner, if that is a buffer */
    PyObject *capsule; /* for DLPack: what keeps the export open */
    uintptr_t address, length, first, base, base_length;
    int mem_type, device;
    char readonly, contiguous, has_stream;
    md_owner_check owner_check;
    int ndim, dtype_code, dtype_bits;
    int64_t itemsize, *shape, *strides;
    uintptr_t stream;
    Py_buffer export; /* of the owner, which stops it from resizing or closing */
    int64_t dimensions[2 * MD_INLINE_DIMENSIONS];
} md_view;

extern PyTypeObject *md_view_type;

md_view *md_view_new(PyObject *object);
/* Makes room for the shape and the strides. */
int md_view_dimensions(md_view *view, int ndim);
/* Works out the range from `first`, `itemsize` and the dimensions; the base is the same. */
int md_view_measure(md_view *view);

md_view *md_inspect(PyObject *object);
/* The same, and faster if the object has the owner of `previous`, which was made just now. */
md_view *md_inspect_next(PyObject *object, const md_view *previous);
/* False if the owner has let go of the memory. Sets no error. */
bool md_view_is_current(const md_view *view);

int md_view_init(PyObject *module);
int md_inspect_init(PyObject *module);
int md_indices_init(PyObject *module);
