/* The copy engine, as the Python glue calls it. A status is the driver's, or one of those here. */
#pragma once

#include "pair.h"

#include "cuda/driver.h"

#include <stdatomic.h>

enum {
    MD_CAPTURING = -1,  /* the stream is capturing a graph, and this copy may not be captured */
    MD_NO_STAGING = -2, /* `staging` more bytes of pinned memory are needed */
    MD_NO_MEMORY = -3,
    MD_NEEDS_KERNEL = -4, /* the indices are on the GPU, but no kernel reaches the buffers */
    MD_NEEDS_PINNED = -5, /* a graph cannot replay a copy of pageable memory */
    MD_BAD_INDEX = -6,    /* an index on the GPU was out of range */
};

/* The paths. */
enum {
    MD_MEMMOVE = 1,
    MD_DIRECT = 2,
    MD_DRIVER_STAGED = 4,
    MD_STAGED = 8,
    MD_KERNEL = 16,
    MD_ALL_PATHS = 31
};

typedef struct {
    uintptr_t stream;
    uintptr_t device_address; /* an address on the GPU whose default stream is meant, or 0 */
    int device;               /* the GPU whose default stream is meant, or -1 */
    bool queued;              /* return when the work is queued, rather than when it is done */
    bool several_gpus;        /* the pairs are not all on one */
    bool may_stage;           /* there is room to allocate more staging */
    bool may_capture;
    bool reads_written; /* all is on the host, and every source must be read before any write */
    /* For indices that the kernel reads on the GPU: where they are. `kind` is 0 for other sides. */
    md_launch_side gpu_dst, gpu_src;
    bool has_pad;
    int64_t pad;
    /* Whether we have pinned any part of a range. The driver can tell only of one address. */
    bool (*has_pin)(uintptr_t start, uintptr_t end);

    /* Results. */
    unsigned paths;
    uint64_t staging;
    bool captured;
    atomic_bool graph_gone; /* every graph that holds the captured copy has been destroyed */

    /* What a queued copy keeps until md_copy_request_free. */
    struct md_context_state *state;
    md_handle event;
    md_pair *routed; /* the pairs with their paths; those between host buffers come first */
    uint64_t routed_count, host_count;
    void *aside;          /* sources that are set aside for the host's pairs */
    struct md_slot *slot; /* sources that are set aside for the GPU */
    volatile uint32_t *fault;
} md_copy_request;

/* `kernels` is PTX. Returns false without memory. */
bool md_copy_configure(const char *kernels, unsigned threads);

/* What the driver last said of a range, and whether kernels see that range where the CPU does.
 * Neighbours in a list often lie in one allocation, which then needs no second question. */
typedef struct {
    md_pointer found;
    bool mapped;
    uintptr_t asked; /* the address, which is all that an answer about pageable memory covers */
} md_answer;

/* Asks the driver about one side of a pair, and sets `located`. `last` starts as zeros. */
void md_locate(md_pair *pair, bool dst, md_answer *last);
/* Loads the kernels for the GPU at an address, so that a later copy need not. */
void md_copy_prepare(uintptr_t device_address);

/* Copies pairs that do not overlap, and passes over those whose `count` is 0. The pairs' axes and
 * indices must last until the request is freed. After a failure nothing is in flight, and the
 * request may be given again. */
int md_copy(const md_pair *pairs, uint64_t count, md_copy_request *request);
/* Waits for a stream's work so far. */
int md_stream_finish(uintptr_t stream, uintptr_t device_address);
/* Returns 0 once a queued copy is done, MD_CUDA_NOT_READY before that, or what went wrong. A
 * captured copy counts as done. */
int md_copy_request_poll(const md_copy_request *request);
/* Gives back what a request kept. Its copy must be done. This makes no driver call. */
void md_copy_request_free(md_copy_request *request);

/* Writes the names of paths, such as "direct+kernel", into `MD_PATH_TEXT` bytes. */
enum { MD_PATH_TEXT = 48 };
void md_name_paths(unsigned paths, char *text);
