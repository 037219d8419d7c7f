/* The copy engine, as Python calls it. Statuses are the driver's, or the negative ones here. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MD_CAPTURING = -1, MD_NO_STAGING = -2, MD_NO_MEMORY = -3 };
enum { MD_MEMMOVE = 1, MD_DIRECT = 2, MD_DRIVER_STAGED = 4, MD_STAGED = 8, MD_KERNEL = 16 };

typedef struct {
    uintptr_t base;
    uint64_t stride;
    const int64_t *blocks; /* NULL stands for 0, 1, 2 and so on */
    bool host;
} md_side;

/* `count` blocks of `length` bytes. */
typedef struct {
    md_side dst, src;
    uint64_t length, count;
} md_pair;

typedef struct {
    uintptr_t stream;
    bool queued;              /* return when the work is queued on `stream`, not done */
    uintptr_t device_address; /* an address on the GPU whose default stream is meant, or 0 */
    bool several_gpus;        /* the pairs are not all on one GPU */
    bool may_stage;           /* there is room to allocate staging, should there be none yet */
    unsigned paths;           /* out: the paths that were taken */
    uint64_t staging;         /* out: the bytes of staging that could not be allocated */
    uintptr_t context, event; /* out, if queued */
} md_copy_request;

/* Sets the kernel's PTX, which only the first call does, and the limit on copy threads. */
void md_copy_configure(const char *kernel, unsigned threads);
/* Copies the pairs. If it fails it leaves nothing in flight, so the call may be repeated. */
int md_copy(const md_pair *pairs, uint64_t count, md_copy_request *request);
/* Waits for a stream's work so far. */
int md_stream_finish(uintptr_t stream, uintptr_t device_address);
/* Returns 0 once a queued copy is done, or MD_CUDA_NOT_READY if it is not and `wait` is false. */
int md_copy_request_poll(const md_copy_request *request, bool wait);
/* Destroys the request's event, if it has one. */
void md_copy_request_free(md_copy_request *request);

enum { MD_DISJOINT, MD_READS_WRITTEN, MD_WRITES_TWICE };
/* Returns the worst way in which the blocks overlap, or MD_NO_MEMORY. */
int md_find_overlap(const md_pair *pairs, uint64_t count);
