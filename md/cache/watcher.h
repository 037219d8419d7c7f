/* Hears from the kernel, through userfaultfd, of every watched page that is unmapped, moved or
 * dropped. Its thread never takes the GIL, allocates or frees: `free` may unmap, and an unmap
 * waits for this thread, so any of those could hang the process. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    MD_UNWATCHED,
    MD_WATCHED_SHARED, /* unmaps are seen, but truncating or punching the file is not */
    MD_WATCHED_PRIVATE,
} md_watch;

/* Starts the watcher, and returns NULL or the reason why there can be none. Only one thread may
 * call this at a time. `gone` runs under `lock`. The lock is taken before an event is read, because
 * reading the event lets the unmapping thread continue. */
const char *md_watcher_start(pthread_mutex_t *lock, void (*gone)(uintptr_t, uintptr_t));

/* Watches the whole mappings around a range. Watching a part would split them, which makes the
 * program's own mremap fail, and uses up vm.max_map_count. */
md_watch md_watcher_add(uintptr_t start, uintptr_t end);

/* Whether some thread has unmapped watched addresses, and the event may still be unread. Another
 * thread may already have mapped those addresses again. The caller must hold the lock; if the
 * answer is false, every event has been handled. */
bool md_watcher_busy(void);

/* Closes the descriptors that a forked child inherited. The child has no watcher until it starts
 * one. */
void md_watcher_after_fork(void);
