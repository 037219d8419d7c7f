/* The watcher: a thread that reads userfaultfd's events for the pages of pinned regions. */
#include "watcher.h"

#include "base/maps.h"
#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

static atomic_int watcher_fd = -1;
static pthread_mutex_t *event_lock;
static void (*on_gone)(uintptr_t, uintptr_t);

/* Registers a range in write-protect mode. No page is ever protected, so the kernel sends the
 * events but traps no fault. */
static bool subscribe(int fd, uintptr_t start, uintptr_t end)
{
    struct uffdio_register request = {{start, end - start}, UFFDIO_REGISTER_MODE_WP, 0};
    return !ioctl(fd, UFFDIO_REGISTER, &request);
}

/* Returns EAGAIN while an unmap is in progress: the kernel checks for that before it rejects this
 * empty range. */
static int probe(int fd)
{
    struct uffdio_writeprotect nothing = {{0, 0}, 0};
    return ioctl(fd, UFFDIO_WRITEPROTECT, &nothing) ? errno : 0;
}

bool md_watcher_busy(void)
{
    int fd = watcher_fd, answer = fd < 0 ? 0 : probe(fd);
    if (answer != EBADF && answer != ENOTTY)
        return answer == EAGAIN;
    /* The program has closed our descriptor, and may have reused its number. Events may have been
     * lost, so every watched region is now stale. */
    watcher_fd = -1;
    on_gone(0, UINTPTR_MAX);
    return true;
}

static void *listen_for_events(void *unused)
{
    for (int fd = watcher_fd;;) {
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
            return unused;
    }
}

static int open_userfaultfd(void)
{
    int flags = O_CLOEXEC | O_NONBLOCK;
    int fd = (int)syscall(SYS_userfaultfd, flags | UFFD_USER_MODE_ONLY);
    if (fd < 0 && errno == EINVAL) /* before Linux 5.11 */
        fd = (int)syscall(SYS_userfaultfd, flags);
    return fd;
}

static void *unmap_page(void *page)
{
    munmap(page, (size_t)getpagesize());
    return NULL;
}

/* Checks once that `probe` reveals an unmap in progress. The freshness of hits depends on that, and
 * no kernel promises it. */
static const char *try_out(int fd)
{
    size_t size = (size_t)getpagesize();
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return "no memory for the watcher's self-test";
    struct uffdio_range range = {(uintptr_t)page, size};
    const char *problem = NULL;
    pthread_t thread;
    if (!subscribe(fd, range.start, range.start + size))
        problem = "this kernel's userfaultfd has no write-protect mode";
    else if (md_thread_start(&thread, "ucx_md test", unmap_page, page))
        problem = "no thread can be started";
    if (problem) {
        ioctl(fd, UFFDIO_UNREGISTER, &range);
        munmap(page, size);
        return problem;
    }
    struct pollfd ready = {fd, POLLIN, 0};
    struct uffd_msg event;
    while (poll(&ready, 1, 10000) < 0 && errno == EINTR)
        continue;
    bool seen = probe(fd) == EAGAIN;
    if (read(fd, &event, sizeof event) != sizeof event) {
        pthread_detach(thread);
        return "this kernel's userfaultfd does not report unmaps";
    }
    pthread_join(thread, NULL);
    return seen && probe(fd) != EAGAIN ? NULL
                                       : "this kernel's userfaultfd hides unmaps in progress";
}

const char *md_watcher_start(pthread_mutex_t *lock, void (*gone)(uintptr_t, uintptr_t))
{
    static char refusal[128];
    if (watcher_fd >= 0)
        return NULL;
    int fd = open_userfaultfd();
    if (fd < 0) {
        snprintf(refusal, sizeof refusal, "userfaultfd is not available: %s", strerror(errno));
        return refusal;
    }
    struct uffdio_api api = {
        UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP,
        0};
    const char *problem =
        ioctl(fd, UFFDIO_API, &api) ? "this kernel's userfaultfd has no unmap events" : try_out(fd);
    event_lock = lock;
    on_gone = gone;
    watcher_fd = problem ? -1 : fd;
    if (!problem && md_thread_start(NULL, "ucx_md watcher", listen_for_events, NULL))
        problem = "no thread can be started";
    if (problem) {
        watcher_fd = -1;
        close(fd);
    }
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

md_watch md_watcher_add(uintptr_t start, uintptr_t end)
{
    int fd = watcher_fd < 0 || is_crowded() ? -1 : watcher_fd;
    md_mapped mapped;
    /* Another thread may change the far parts of a mapping between the two calls. */
    for (int attempt = 0; fd >= 0 && attempt < 2; attempt++) {
        if (md_maps_query(start, end, &mapped) != 1)
            break;
        if (subscribe(fd, mapped.start, mapped.end))
            return mapped.private_anonymous ? MD_WATCHED_PRIVATE : MD_WATCHED_SHARED;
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
