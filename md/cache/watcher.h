/* Hears from the kernel, through userfaultfd, of every watched page that is unmapped, moved or
 * dropped. Its thread never takes the GIL, allocates or frees: `free` may unmap, and an unmap
 * waits for this thread, so any of those could hang the process. */
#pragma once

#include "userfaultfd.h"

#include <pthread.h>

typedef enum {
    MD_UNWATCHED,
    /* Unmaps are reported, but that proves no idle region: the memory is a file's, which may be
     * truncated or punched, or the kernel is not trusted. */
    MD_WATCHED_PARTLY,
    MD_WATCHED_FULLY,
} md_watch;

typedef void md_range_handler(uintptr_t start, uintptr_t end);

/* Starts the watcher unless it runs. Only one thread may call this at a time. The handlers run
 * under `lock`: `gone` for pages that were lost, and `unwatched` before a range is watched that may
 * not have been. The lock is taken before an event is read, because reading the event lets the
 * unmapping thread continue. */
md_watcher_problem md_watcher_start(pthread_mutex_t *lock, md_range_handler *gone,
                                    md_range_handler *unwatched);

/* Whether the kernel reveals every unmap in progress. If not, events still make regions stale, but
 * the lack of one proves nothing. */
bool md_watcher_trusted(void);

/* Watches the whole mappings around a range. Watching a part would split them, which makes the
 * program's own mremap fail, and uses up vm.max_map_count. */
md_watch md_watcher_add(uintptr_t start, uintptr_t end);

/* Whether some thread has unmapped watched addresses, and the event may still be unread. Another
 * thread may already have mapped those addresses again. The caller must hold the lock; if the
 * answer is false, every event has been handled. */
bool md_watcher_busy(void);

/* Whether these whole pages lie in one watched, anonymous mapping, with no unmap in progress. That
 * answers md_watcher_busy too, in the same system call. */
bool md_watcher_covers(uintptr_t start, uintptr_t end);

/* Returns the end of the longest part of a range, from its start, that md_watcher_covers
 * accepts. */
uintptr_t md_watcher_reach(uintptr_t start, uintptr_t end);

/* Closes the descriptors that a forked child inherited. The child has no watcher until it starts
 * one. */
void md_watcher_after_fork(void);
