/* A View is any buffer, reduced to addresses and kept alive. */
#pragma once

#include "py/base/dlpack.h"
#include "py/base/layout.h"

/* As `ucx_md._views.reading.kind_of` numbers them. */
typedef enum { OTHER, NDARRAY, TENSOR, STAND_IN, EXPORTER } kind;

typedef struct {
    PyObject *type;
    kind kind;
    const dl_exchange *exchange;
} known_type;

/* Finds the kind of an object's type. Returns 0, or -1 with an error. */
int md_classify(PyObject *object, known_type *found);

/* How to ask the owner whether it still has its memory. */
typedef enum {
    MD_CHECK_NOTHING,
    MD_CHECK_BUFFER,
    MD_CHECK_STORAGE,
    MD_CHECK_SPAN,
} md_owner_check;

typedef struct {
    MD_LAYOUT_HEAD;
    PyObject *object, *owner;
    PyObject *parent;  /* for a Span: a View of its owner, if that is a buffer */
    PyObject *capsule; /* for DLPack: what keeps the export open */
    uintptr_t base, base_length; /* the owner's whole range */
    char contiguous, has_stream;
    md_owner_check owner_check;
    int dtype_code, dtype_bits;
    int64_t itemsize;
    uintptr_t stream;
    Py_buffer export; /* of the owner, which stops it from resizing or closing */
} md_view;

extern PyTypeObject *md_view_type;

/* Returns a blank View that keeps `object` alive, or NULL with an error. */
md_view *md_view_new(PyObject *object);
/* Works out the view's range from `first`, `itemsize` and the dimensions, and sets the owner's
 * range to the same. Returns 0, or -1 with an error. */
int md_view_measure(md_view *view);

/* Returns a View of any buffer, or NULL with an error. `previous` is NULL, or a View that was made
 * just now: if the object has the same owner, the owner is not asked for its range again. */
md_view *md_inspect(PyObject *object, const md_view *previous);
/* Returns false if the owner has given up the view's memory. It sets no error. */
bool md_view_is_current(const md_view *view);
