/* Opens a userfaultfd, asks it questions, and tests that the kernel's answers can be trusted. */
#include "userfaultfd.h"

#include "base/maps.h"
#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

/* Linux 5.13's UFFDIO_CONTINUE, which older headers lack. */
typedef struct {
    uint64_t start, length, mode, mapped;
} continuation;
#define CONTINUE _IOWR(UFFDIO, 7, continuation)

enum { PATIENCE_MILLISECONDS = 10000, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

/* The mode is write-protect. No page is ever protected, so the kernel sends the events but traps no
 * fault. */
bool md_uffd_subscribe(int fd, uintptr_t start, uintptr_t end)
{
    struct uffdio_register request = {{start, end - start}, UFFDIO_REGISTER_MODE_WP, 0};
    return !ioctl(fd, UFFDIO_REGISTER, &request);
}

/* The kernel checks for an unmap in progress before it rejects this empty range. */
int md_uffd_probe(int fd)
{
    struct uffdio_writeprotect nothing = {{0, 0}, 0};
    return ioctl(fd, UFFDIO_WRITEPROTECT, &nothing) ? errno : 0;
}

/* The kernel looks the mapping up, and only then rejects the call as one for shared memory. A
 * write-protect call would tell as much, but it walks the page tables and splits huge pages. */
int md_uffd_probe_range(int fd, uintptr_t start, uintptr_t end)
{
    continuation request = {start, end - start, 0, 0};
    return ioctl(fd, CONTINUE, &request) ? errno : 0;
}

/* Unmaps a page by mapping over it, so that no other thread can take its address. */
static void *replace_page(void *page)
{
    return mmap(page, (size_t)getpagesize(), PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
}

/* Waits until `replace_page` has taken a page away, and so is waiting for its event to be read. */
static void await_replacement(uintptr_t page)
{
    uint64_t deadline = md_nanoseconds() + PATIENCE_MILLISECONDS * 1000000ull;
    while (!md_maps_absent(page, page + 1) && md_nanoseconds() < deadline)
        usleep(20);
}

/* Reads the next event, and returns the address that was unmapped, or 0 if no event comes. */
static uintptr_t read_unmap(int fd)
{
    struct pollfd ready = {fd, POLLIN, 0};
    struct uffd_msg event;
    while (poll(&ready, 1, PATIENCE_MILLISECONDS) < 0 && errno == EINTR)
        continue;
    return read(fd, &event, sizeof event) == sizeof event ? event.arg.remove.start : 0;
}

/* Checks that the probes say what the freshness of hits depends on, which no kernel promises. Two
 * threads each unmap one of two pages. Before Linux 5.15 the kernel has a flag for unmaps in
 * progress, not a count, so the first to finish hides the other. Distributions backport such fixes,
 * so the version would not tell. Returns whether unmaps are reported at all. */
static bool try_out(int fd, char *pages, md_watcher_problem *problem)
{
    uintptr_t start = (uintptr_t)pages, size = (uintptr_t)getpagesize(), end = start + 2 * size;
    pages[0] = pages[size] = 1;
    bool exact = md_uffd_probe_range(fd, start, end) == ENOENT;
    if (!md_uffd_subscribe(fd, start, end)) {
        *problem = errno == ENOMEM
            ? (md_watcher_problem){"no memory for the watcher's self-test", true}
            : (md_watcher_problem){"this kernel's userfaultfd has no write-protect mode", false};
        return false;
    }
    exact &= md_uffd_probe_range(fd, start, end) == EINVAL;

    pthread_t threads[2];
    unsigned started = 0;
    while (started < 2 &&
           !md_thread_start(&threads[started], "ucx_md test", replace_page, pages + started * size))
        await_replacement(start + started++ * size);
    for (unsigned i = 0; i < started; i++) {
        exact &= md_uffd_probe(fd) == EAGAIN && md_uffd_probe_range(fd, start, end) == EAGAIN;
        uintptr_t unmapped = read_unmap(fd);
        if (!unmapped) {
            problem->reason = "this kernel's userfaultfd does not report unmaps";
            return false;
        }
        pthread_join(threads[unmapped != start], NULL);
    }
    if (started < 2)
        *problem = (md_watcher_problem){"no thread can be started", true};
    else if (!exact || md_uffd_probe(fd) == EAGAIN)
        problem->reason = "this kernel's userfaultfd can hide an unmap in progress, as it does "
                          "before Linux 5.15";
    return started == 2;
}

int md_uffd_open(md_watcher_problem *problem)
{
    static char refusal[128];
    int flags = O_CLOEXEC | O_NONBLOCK;
    int fd = (int)syscall(SYS_userfaultfd, flags | UFFD_USER_MODE_ONLY);
    if (fd < 0 && errno == EINVAL) /* before Linux 5.11 */
        fd = (int)syscall(SYS_userfaultfd, flags);
    if (fd < 0) {
        int error = errno;
        snprintf(refusal, sizeof refusal, "userfaultfd is not available: %s", strerror(error));
        *problem =
            (md_watcher_problem){refusal, error == EMFILE || error == ENFILE || error == ENOMEM};
        return -1;
    }
    struct uffdio_api api = {
        UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP,
        0};
    size_t size = 2 * (size_t)getpagesize();
    char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    bool usable = false;
    *problem = (md_watcher_problem){0};
    if (pages == MAP_FAILED)
        *problem = (md_watcher_problem){"no memory for the watcher's self-test", true};
    else if (ioctl(fd, UFFDIO_API, &api))
        problem->reason = "this kernel's userfaultfd has no unmap events";
    else
        usable = try_out(fd, pages, problem);
    /* Unsubscribe first. Unmapping a page that is still subscribed would wait for a reader. */
    if (!usable) {
        ioctl(fd, UFFDIO_UNREGISTER, &(struct uffdio_range){(uintptr_t)pages, size});
        close(fd);
    }
    if (pages != MAP_FAILED)
        munmap(pages, size);
    return usable ? fd : -1;
}
