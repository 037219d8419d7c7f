/* Copies by the CPU, which are complete when they return. */
#pragma once

#include "pair.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MD_MAX_THREADS = 32 };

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

/* rows.c */

/* Plans the slices of a pair that one thread copies at a time. They fit a core's cache. */
void md_slices_of(const md_pair *pair, md_grid *grid);
/* Copies a slice on this thread, and may reorder its axes. With `streaming`, long rows bypass the
 * cache. */
void md_copy_slice(md_pair *slice, bool streaming);

/* host_copy.c */

/* A job from this size on waits its turn at the workers. A smaller one uses them only if they are
 * free, so that it never waits for a large one. */
enum { MD_LARGE_JOB = 32 << 20 };

/* Faults in the pages of large host destinations that nobody has touched. The caller has the
 * workers. */
void md_populate(const md_pair *pairs, uint64_t count);
/* Copies between host buffers that do not overlap. Without `may_wait`, not even a large job waits
 * for the workers. */
void md_copy_on_host(const md_pair *pairs, uint64_t count, bool may_wait);
/* Copies a pair's source to `address`, and makes that the pair's source. The pair must have axes of
 * its own. */
void md_set_source_aside(md_pair *pair, uintptr_t address, bool may_wait);
