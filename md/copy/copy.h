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

/* The lowest byte and the end of a side's blocks. */
void md_side_range(const md_pair *pair, const md_side *side, uintptr_t *start, uintptr_t *end);

/* context_state.c: what the engine keeps for each CUDA context. All calls need it to be current. */

typedef struct {
    uint64_t dst, src;
} md_item;

enum { MD_MAX_DESCRIPTORS = 4096 };

/* A kernel's list of blocks, in pinned memory. It is free again when its event has passed. */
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
    md_link lists; /* longest in use first */
    unsigned list_count;
    md_handle stream, events[MD_CHUNKS_IN_FLIGHT]; /* the pipeline's */
} md_context_state;

extern _Atomic(const char *) md_kernel_text;

int md_context_state_find(md_handle context, md_context_state **state);
bool md_kernel_available(md_context_state *state);
int md_kernel_launch(const md_context_state *state, const md_item *items, uint64_t count, uint64_t length,
                   bool over_link, md_handle stream);
int md_descriptors_take(md_context_state *state, md_descriptors **list);
/* The list stays untouched until `stream` has got this far. */
int md_descriptors_return(md_context_state *state, md_descriptors *list, md_handle stream);

/* workers.c: threads that sleep until there is a job. */

extern atomic_uint md_thread_limit;

/* One job has the crew at a time. False if another has, and not `wait`. */
bool md_workers_take(bool wait);
void md_workers_return(void);
/* Runs `work` on this thread and on up to `threads - 1` others, and returns when all have. It must
 * return only when the job has no piece left to begin. */
void md_workers_run(void (*work)(void *job), void *job, unsigned threads);
void md_workers_after_fork(void);

/* stores.c */

typedef void md_mover(void *dst, const void *src, size_t length);

/* The copies that this processor can run, best first, then NULL. The last is memcpy; the others
 * bypass the cache, and fence. */
md_mover *const *md_movers(void);

/* host_copy.c and staging.c: the CPU's copies, which are complete when they return. */

/* The part of one block from `*cursor` on, which this advances. False at `end`. */
bool md_next_part(const md_pair *pair, uint64_t *cursor, uint64_t end, md_item *part, uint64_t *length);
/* Copies with `move`, or with memmove if that is NULL or the copy is short. */
void md_move(md_mover *move, uintptr_t dst, uintptr_t src, uint64_t length);
/* Between pageable memory and the GPU, through pinned staging. */
int md_stage(const md_pair *pair, md_context_state *state, md_handle context, bool kernel, md_copy_request *request);
void md_copy_on_host(const md_pair *pair, bool wait_for_threads);
