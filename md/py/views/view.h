/* A View is any buffer, reduced to addresses and kept alive. */
#pragma once

#include "cuda/driver.h"
#include "py/base/dlpack.h"
#include "py/base/layout.h"

/* As `ucx_md._views.reading.kind_of` numbers them. */
typedef enum { OTHER, NDARRAY, TENSOR, STAND_IN, EXPORTER } kind;

/* What else is known of a type, and so of a view, as `ucx_md._views.reading.kind_of` numbers it. */
enum {
    MD_BORROWS = 1,         /* the memory may be anyone's, so its type and rights are in doubt */
    MD_MAY_NAME_STREAM = 2, /* it, or a base, may have the CUDA array interface too */
    MD_IS_MASKED = 4,
    MD_IS_NDARRAY = 8,
    MD_IS_BYTES = 16,
    MD_IS_TENSOR = 32, /* only of a view, whose object is a torch tensor */
};

typedef struct {
    PyObject *type;
    kind kind;
    int traits;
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

/* Where a torch tensor's memory is, as the fields of the tensor and of its storage have it. */
typedef struct {
    uint64_t storage, offset, data, nbytes, deleter;
} md_torch_place;

typedef struct {
    MD_LAYOUT_HEAD;
    PyObject *object, *owner;
    PyObject *parent;            /* for a Span: a View of its owner, if that is a buffer */
    PyObject *capsule;           /* for DLPack: what keeps the export open */
    uintptr_t base, base_length; /* the owner's whole range */
    char contiguous, has_stream;
    md_owner_check owner_check;
    md_cuda_stamp stamp;  /* of the memory of our own Buffer */
    md_torch_place place; /* zeros unless the object is a tensor whose fields could be read */
    int traits, dtype_code, dtype_bits;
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
/* Whether a view is of a torch tensor that plainly still has the same memory. It calls nothing. */
bool md_tensor_is_untouched(const md_view *view);
/* Returns false if a view is of a torch tensor that now starts elsewhere. `tensor.data = other`
 * does that, though the old storage lives on. It may set an error, and then returns false. */
bool md_tensor_stays(const md_view *view);
/* A word of memory, and the value that it had. */
typedef struct {
    const uint64_t *word;
    uint64_t value;
} md_watched;
enum { MD_TENSOR_WORDS = 7 };
/* Lists the words that show whether an untouched tensor still is, and returns how many. They must
 * be compared in order, up to the first that differs, because earlier ones point to later ones. */
unsigned md_watch_tensor(const md_view *view, md_watched *words, bool with_storage);
/* Whether a view's object may only borrow its memory, so that its type and rights are in doubt. */
bool md_view_borrows(const md_view *view);

/* Finds the stream on which the producer of a view, or of a Span's owner, queues its work. Returns
 * 1 if there is one, 0 with `*stream` zero if there is none, or -1 with an error. It may run Python
 * code. */
int md_view_stream(const md_view *view, uintptr_t *stream);
/* Returns 0 if a view may be written, or is empty, and otherwise -1 with an error. It makes one
 * system call for host memory that the object only borrows, and none for any other. */
int md_view_check_writable(const md_view *view, const char *operation);
/* Returns -1 with an error if part of a view of CUDA memory is not mapped, and otherwise 0. `last`
 * keeps the driver's latest answer for the next view of the same call, and starts as zeros. */
int md_view_check_mapped(const md_view *view, const char *operation, md_pointer *last);
/* Returns 1 if a copy between two views plainly keeps the values, 0 if
 * `ucx_md._copy.usage.warn_of_values` must judge that, or -1 with an error. */
int md_views_plainly_match(md_view *dst, md_view *src);
/* Whether a view's elements are plainly integers, and if so whether they are signed. It may set an
 * error, and then returns false. */
bool md_view_holds_integers(md_view *view, int *is_signed);
