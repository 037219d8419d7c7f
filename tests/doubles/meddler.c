/* Tests preload this library into a subprocess to delay the unmap watcher, hide events from it or
 * refuse it a thread, by wrapping its calls to libc. */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

_Atomic int meddler_drop_watches;    /* UFFDIO_REGISTER only pretends to watch */
_Atomic int meddler_hide_unmaps;     /* the kernel never admits to an unmap in progress */
_Atomic int meddler_old_kernel;      /* there is no PROCMAP_QUERY */
_Atomic int meddler_sleep_unread;    /* microseconds between an event's arrival and its read */
_Atomic int meddler_sleep_unhandled; /* microseconds between an event's read and its handling */
_Atomic int meddler_refuse_thread;   /* the thread start that fails: 1 is the next */
_Atomic int meddler_count;           /* how often any of these took effect */

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static __typeof__(&ioctl) real_ioctl;
static __typeof__(&poll) real_poll;
static __typeof__(&read) real_read;
static __typeof__(&pthread_create) real_create;

/* Look the functions up at load time. A later dlsym could deadlock, because it takes locks that
 * another thread may hold while it waits for the watcher. */
__attribute__((constructor)) static void look_up(void)
{
    real_ioctl = REAL(ioctl);
    real_poll = REAL(poll);
    real_read = REAL(read);
    real_create = REAL(pthread_create);
}

static int answer(int error)
{
    meddler_count++;
    errno = error;
    return error ? -1 : 0;
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (meddler_drop_watches && request == UFFDIO_REGISTER)
        return answer(0);
    bool probes_range = _IOC_TYPE(request) == UFFDIO && _IOC_NR(request) == 7;
    if ((meddler_hide_unmaps && request == UFFDIO_WRITEPROTECT) ||
        ((meddler_hide_unmaps || meddler_drop_watches) && probes_range))
        return answer(EINVAL);
    if (meddler_old_kernel && _IOC_TYPE(request) == 'f' && _IOC_NR(request) == 17)
        return answer(ENOTTY);
    return (real_ioctl ? real_ioctl : REAL(ioctl))(fd, request, argument);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    if (meddler_refuse_thread && !--meddler_refuse_thread)
        return EAGAIN;
    return (real_create ? real_create : REAL(pthread_create))(thread, attributes, run, argument);
}

static void hold_up_watcher(int microseconds)
{
    char name[16] = "";
    if (microseconds && !prctl(PR_GET_NAME, name) && !strcmp(name, "ucx_md watcher")) {
        meddler_count++;
        usleep((useconds_t)microseconds);
    }
}

int poll(struct pollfd *fds, nfds_t count, int timeout)
{
    int ready = (real_poll ? real_poll : REAL(poll))(fds, count, timeout);
    if (ready > 0)
        hold_up_watcher(meddler_sleep_unread);
    return ready;
}

ssize_t read(int fd, void *buffer, size_t size)
{
    ssize_t got = (real_read ? real_read : REAL(read))(fd, buffer, size);
    if (got > 0)
        hold_up_watcher(meddler_sleep_unhandled);
    return got;
}
