/* The front of a copy: reading its buffers and indices, and following it to its end. */
#pragma once

#include "py/cache/registration.h"

#include "copy/copy.h"

/* pairs.c */

/* The two sides of a copy, read and checked. A plan keeps one; other calls make one each. */
typedef struct {
    PyObject_HEAD
    PyObject *operation; /* its name, for errors */
    PyObject *views;     /* a tuple: each leaf's destination, and then its source */
    PyObject *name;      /* a function from a leaf's number to its place in the tree, or None */
    md_pair *pairs, one; /* those of the leaves that are not empty */
    md_axis *axes;
    uint64_t count;
    bool in_blocks, has_pad;
    int64_t pad;
    bool by_plugin; /* a buffer is of a type that only a plugin reaches */
    bool several_gpus;
    int device;               /* the first GPU among the buffers, or -1 */
    uintptr_t device_address; /* an address on it, or 0 */
    bool kept;                /* it is a plan's */
    bool apart;               /* no choice of blocks can make its pairs overlap */
    bool reads_written;
    /* What a plan's run checks: words that must not have changed, and the sides that need more. */
    md_watched *watched;
    md_side **sides; /* one for each view, or NULL if its leaf is empty */
    uint64_t *examined, watched_count, examined_count;
    PyObject *first_run; /* the InFlightCopy of a plan's first run, whose findings later runs use */
} md_pairs;

extern PyTypeObject *md_pairs_type;

static inline md_view *md_leaf_view(const md_pairs *self, uint64_t leaf, bool dst)
{
    return (md_view *)PyTuple_GetItem(self->views, (Py_ssize_t)(2 * leaf + !dst));
}

/* Reads one destination and one source for `copy`. Returns NULL with an error. */
md_pairs *md_pairs_of_two(PyObject *dst, PyObject *src);
/* Pairs.__new__ */
PyObject *md_pairs_new(PyTypeObject *type, PyObject *args, PyObject *keywords);
/* Adds a leaf's place to the message of the current exception, and returns -1. */
int md_blame(const md_pairs *self, uint64_t leaf);
/* Raises if `pairs` overlap, except that it sets `reads_written` for host memory. */
int md_check_overlap(const md_pairs *self, md_pair *pairs, bool *reads_written);

/* indices.c */

/* One side's block indices for one run. */
typedef struct {
    PyObject *owner; /* of `values`, or the View on the GPU; NULL if the side has no indices */
    int64_t *values; /* NULL unless they are on the host */
    Py_ssize_t count;
    md_launch_side on_gpu;
} md_indices;

/* Reads and checks both sides' indices; `[1]` is the destination's. Afterwards both have the same
 * count, and no pad is left unless one side is on the GPU. The caller releases the owners, also
 * after an error. Returns 0 or -1. */
int md_read_indices(const md_pairs *self, PyObject *dst, PyObject *src, PyObject *stream,
                    md_indices sides[2]);

/* transfer.c */

typedef struct {
    PyObject_HEAD
    md_link link;    /* among the queued ones, which that list keeps alive */
    md_pairs *pairs; /* these three last until the copy has run */
    PyObject *in_flight, *indices[2];
    PyObject *paths; /* the name of a plugin that made the copy, or NULL */
    md_copy_request request;
    uint64_t nbytes;
    int status;
    unsigned generation;
    unsigned users; /* threads that are using `request` without the GIL */
    char pending;
} md_transfer;

/* Returns a Transfer that keeps the pairs' buffers, or NULL with an error. */
md_transfer *md_transfer_new(md_pairs *pairs);
/* Puts a transfer among the queued ones, with one user. Returns 0 or -1. */
int md_transfer_enqueue(md_transfer *self);
/* Drops one user. `status` is MD_CUDA_NOT_READY, or says that the copy has ended, in which case the
 * last user lets its buffers go. Returns -1 only for an interrupt. */
int md_transfer_release(md_transfer *self, int status);
PyObject *md_finish_transfers(PyObject *module, PyObject *args);
void md_transfers_after_fork(void);

/* plan.c */

/* Pairs.keep */
PyObject *md_pairs_keep(md_pairs *self, PyObject *args);
/* Raises StaleError if a plan's memory was replaced. Returns 0 or -1. */
int md_verify_plan(md_pairs *self);
