/* The watcher: a thread that reads userfaultfd's events for the pages of pinned regions. */
#include "watcher.h"

#include "base/descriptors.h"
#include "base/maps.h"
#include "base/thread.h"

#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_int watcher_fd = -1;
static atomic_bool trusted;
static pthread_mutex_t *event_lock;
static md_range_handler *on_gone, *on_unwatched;

bool md_watcher_trusted(void) { return trusted; }

bool md_watcher_busy(void)
{
    int fd = watcher_fd, answer = fd < 0 ? 0 : md_uffd_probe(fd);
    if (answer != EBADF && answer != ENOTTY)
        return answer == EAGAIN;
    /* The program has closed our descriptor, and may have reused its number. Events may have been
     * lost, so every watched region is now stale. */
    watcher_fd = -1;
    on_gone(0, UINTPTR_MAX);
    return true;
}

bool md_watcher_covers(uintptr_t start, uintptr_t end)
{
    return md_uffd_probe_range(watcher_fd, start, end) == EINVAL;
}

uintptr_t md_watcher_reach(uintptr_t start, uintptr_t end)
{
    uintptr_t page = (uintptr_t)getpagesize(), covered = start + page;
    if (md_watcher_covers(start, end))
        return end;
    if (!md_watcher_covers(start, covered))
        return start;
    while (end - covered > page) {
        uintptr_t middle = covered + ((end - covered) / 2 & -page);
        *(md_watcher_covers(start, middle) ? &covered : &end) = middle;
    }
    return covered;
}

static void *listen_for_events(void *descriptor)
{
    for (int fd = (int)(intptr_t)descriptor;;) {
        struct pollfd ready = {fd, POLLIN, 0};
        struct uffd_msg events[32];
        /* Poll with a timeout. If the program closes the descriptor, the poll keeps it open, and
         * every unmap waits until the poll returns. */
        poll(&ready, 1, 1000);
        pthread_mutex_lock(event_lock);
        md_watcher_busy(); /* for its check that the descriptor is still ours */
        bool lost = watcher_fd < 0;
        ssize_t size = lost ? 0 : read(fd, events, sizeof events);
        for (ssize_t i = 0; i < size / (ssize_t)sizeof *events; i++) {
            const struct uffd_msg *event = &events[i];
            if (event->event == UFFD_EVENT_REMAP)
                on_gone(event->arg.remap.from, event->arg.remap.from + event->arg.remap.len);
            else if (event->event == UFFD_EVENT_UNMAP || event->event == UFFD_EVENT_REMOVE)
                on_gone(event->arg.remove.start, event->arg.remove.end);
        }
        pthread_mutex_unlock(event_lock);
        if (lost)
            return NULL;
    }
}

md_watcher_problem md_watcher_start(pthread_mutex_t *lock, md_range_handler *gone,
                                    md_range_handler *unwatched)
{
    static md_watcher_problem problem;
    if (watcher_fd >= 0)
        return problem;
    md_fill_standard_descriptors();
    int fd = md_uffd_open(&problem);
    if (fd < 0)
        return problem;
    /* Publish the descriptor only once it has a reader, or a watched unmap would wait for ever. The
     * lock holds the new thread back until then. */
    pthread_mutex_lock(lock);
    event_lock = lock;
    on_gone = gone;
    on_unwatched = unwatched;
    trusted = !problem.reason;
    if (md_thread_start(NULL, "ucx_md watcher", listen_for_events, (void *)(intptr_t)fd)) {
        problem = (md_watcher_problem){"no thread can be started", true};
        close(fd);
    } else {
        watcher_fd = fd;
    }
    pthread_mutex_unlock(lock);
    return problem;
}

/* Whether the process has used half of the mappings that it may have, at which point watching
 * stops. Each watch may cost a mapping, because a watched mapping does not merge with later
 * neighbours, nor a watched heap with its growth. */
static bool is_crowded(void)
{
    static atomic_long watches_left;
    static atomic_bool crowded;
    if (--watches_left < 0) {
        long limit = md_maps_limit();
        watches_left = limit / 16;
        crowded = md_maps_count() > limit / 2;
    }
    return crowded;
}

/* Reports the part of a range that is about to be watched for the first time. A region there lost
 * its pages with no event, and watching their successors would make it look fresh again. */
static void report_unwatched(uintptr_t start, uintptr_t end)
{
    for (uintptr_t reach; start < end && (reach = md_watcher_reach(start, end)) > start;)
        start = reach;
    if (start < end) {
        pthread_mutex_lock(event_lock);
        on_unwatched(start, end);
        pthread_mutex_unlock(event_lock);
    }
}

md_watch md_watcher_add(uintptr_t start, uintptr_t end)
{
    int fd = watcher_fd < 0 || is_crowded() ? -1 : watcher_fd;
    md_mapped mapped;
    /* Another thread may change the far parts of a mapping between the two calls. */
    for (int attempt = 0; fd >= 0 && attempt < 2; attempt++) {
        if (md_maps_query(start, end, &mapped) != 1)
            break;
        bool provable = mapped.private_anonymous && trusted;
        if (provable)
            report_unwatched(mapped.start, mapped.end);
        if (md_uffd_subscribe(fd, mapped.start, mapped.end))
            return provable ? MD_WATCHED_FULLY : MD_WATCHED_PARTLY;
        if (!mapped.private_anonymous)
            break;
    }
    return MD_UNWATCHED;
}

void md_watcher_after_fork(void)
{
    int fd = atomic_exchange(&watcher_fd, -1);
    if (fd >= 0)
        close(fd); /* it would watch the parent's memory */
    md_maps_after_fork();
}
