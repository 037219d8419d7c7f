/* What the parts of the copy engine share. */
#pragma once

#include "copy_api.h"
#include "cuda/driver.h"
#include "base/list.h"
#include "base/tree.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MD_MAX_THREADS = 32, MD_CHUNKS_IN_FLIGHT = 8 };

static inline uintptr_t md_block_address(const md_side *side, uint64_t i)
{
    return side->base + (side->blocks ? (uint64_t)side->blocks[i] : i) * side->stride;
}

/* Finds the range that a side's blocks span. */
void md_side_range(const md_pair *pair, const md_side *side, uintptr_t *start, uintptr_t *end);

/* context_state.c: what the engine keeps for each CUDA context. All calls need it to be current. */

typedef struct {
    uint64_t dst, src;
} md_item;

enum { MD_MAX_DESCRIPTORS = 4096 };

/* A descriptor buffer: the blocks for one launch of the kernel, in pinned memory. It is free again
 * once its event has completed. */
typedef struct {
    md_link link;
    md_item *items;
    md_handle event;
} md_descriptors;

typedef struct md_context_state {
    struct md_context_state *next;
    unsigned long long id;
    md_handle kernel; /* NULL if this GPU cannot load it */
    bool kernel_tried;
    md_link buffers; /* descriptor buffers, least recently used first */
    unsigned buffer_count;
    md_handle stream, events[MD_CHUNKS_IN_FLIGHT]; /* for staged copies */
} md_context_state;

extern _Atomic(const char *) md_kernel_text;

/* Finds a context's state, and creates it at first use. */
int md_context_state_find(md_handle context, md_context_state **state);
/* Loads the kernel at first use. Returns whether this GPU can run it. */
bool md_kernel_available(md_context_state *state);
/* Launches the kernel on `count` blocks of `length` bytes. `over_link` says that one side is host
 * memory. */
int md_kernel_launch(const md_context_state *state, const md_item *items, uint64_t count,
                     uint64_t length, bool over_link, md_handle stream);
/* Takes a free descriptor buffer. If all are in use it allocates more or, at the limit, waits. */
int md_descriptors_take(md_context_state *state, md_descriptors **batch);
/* Gives a descriptor buffer back. It is not reused until the work now on `stream` is done. */
int md_descriptors_return(md_context_state *state, md_descriptors *batch, md_handle stream);

/* workers.c: threads that sleep until there is a job. */

extern atomic_uint md_thread_limit;

/* Reserves the workers, which run one job at a time. Returns false if another job has them and
 * `wait` is false. */
bool md_workers_take(bool wait);
/* Ends the reservation that md_workers_take made. */
void md_workers_return(void);
/* Runs `work` on this thread and on up to `threads - 1` workers, and returns when all have
 * finished. `work` must not return while the job has a piece that nobody has begun. */
void md_workers_run(void (*work)(void *job), void *job, unsigned threads);
void md_workers_after_fork(void);

/* stores.c: copy functions that bypass the cache. */

typedef void md_mover(void *dst, const void *src, size_t length);

/* Returns the copy functions that this processor can run, best first and ending with NULL. The last
 * is memcpy; the others bypass the cache, and end with a fence. */
md_mover *const *md_movers(void);

/* host_copy.c and staging.c: the CPU's copies, which are complete when they return. */

/* Sees a pair's blocks as one run of bytes. Finds the part of one block that starts at `*cursor`,
 * and advances the cursor past it. Returns false at `end`. */
bool md_next_part(const md_pair *pair, uint64_t *cursor, uint64_t end, md_item *part,
                  uint64_t *length);
/* Copies with `move`, or with memmove if that is NULL or the copy is short. */
void md_move(md_mover *move, uintptr_t dst, uintptr_t src, uint64_t length);
/* Copies between pageable memory and the GPU, through pinned staging memory. */
int md_stage(const md_pair *pair, md_context_state *state, md_handle context, bool kernel,
             md_copy_request *request);
/* Copies between host buffers. If the workers are busy and `wait_for_threads` is false, this thread
 * does it all. */
void md_copy_on_host(const md_pair *pair, bool wait_for_threads);
