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

/* `gone` runs under `lock`, which is taken before the event is read: reading it is what lets
 * the unmapping thread go on. Returns NULL, or why there is no watcher. One caller at a time. */
const char *md_watcher_start(pthread_mutex_t *lock, void (*gone)(uintptr_t, uintptr_t));

/* Watches the whole mappings around a range. Watching a part would split them, which makes the
 * program's own mremap fail, and uses up vm.max_map_count. */
md_watch md_watcher_add(uintptr_t start, uintptr_t end);

/* Whether some thread has freed watched addresses, which anyone may already have mapped anew,
 * and its event may be unread. If not, the caller, who holds the lock, has seen every event. */
bool md_watcher_busy(void);

void md_watcher_after_fork(void);
