/* Maps host pages, places them, faults them in and keeps them from forked children. */
#include "pages.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/thread.h"

/* Spelt out, because the headers at build time may be older than the kernel. */
enum { POPULATE_WRITE = 23, POLICY_PREFERRED = 1, POLICY_BIND = 2, FIXED_NOREPLACE = 0x100000 };
enum { MAX_NODES = 1024, MAX_THREADS = 256, STEP = 8 << 20 };

/* A guard page on each side stops overruns, and keeps the kernel from merging the mapping with a
 * neighbour: /proc then reports huge pages and NUMA nodes for it alone. */
int md_pages_map(size_t length, size_t alignment, uintptr_t *address)
{
    size_t page = getpagesize(), reserved;
    if (__builtin_add_overflow(length, alignment + page, &reserved))
        return ENOMEM;
    char *base = mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return errno;
    char *start = (char *)(((uintptr_t)base + alignment) & -alignment);
    char *low = start - page, *high = start + length + page;
    if (mprotect(start, length, PROT_READ | PROT_WRITE)) {
        int error = errno;
        munmap(base, reserved);
        return error;
    }
    if (base < low)
        munmap(base, low - base);
    if (high < base + reserved)
        munmap(high, base + reserved - high);
    *address = (uintptr_t)start;
    return 0;
}

void md_pages_unmap(uintptr_t *address, size_t length)
{
    if (*address)
        munmap((void *)(*address - getpagesize()), length + 2 * getpagesize());
    *address = 0;
}

int md_pages_huge(uintptr_t address, size_t length, bool wanted)
{
    return madvise((void *)address, length, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE) ? errno : 0;
}

int md_pages_place(uintptr_t address, size_t length, unsigned node, bool strict)
{
    enum { BITS = 8 * sizeof(long) };
    unsigned long nodes[MAX_NODES / BITS] = {0};
    if (node >= MAX_NODES)
        return EINVAL;
    nodes[node / BITS] = 1ul << node % BITS;
    long policy = strict ? POLICY_BIND : POLICY_PREFERRED;
    return syscall(SYS_mbind, address, length, policy, nodes, MAX_NODES + 1l, 0l) ? errno : 0;
}

typedef struct {
    uintptr_t start, end;
    atomic_uintptr_t next;
    atomic_int error;
    pthread_rwlock_t gate;
} job;

static int populate(uintptr_t start, uintptr_t end)
{
    while (madvise((void *)start, end - start, POPULATE_WRITE)) {
        if (errno == EINVAL) { /* before Linux 5.14 */
            for (size_t page = getpagesize(); start < end; start += page)
                *(volatile char *)start = 0;
            break;
        }
        if (errno != EINTR && errno != EAGAIN)
            return errno;
    }
    return 0;
}

static void *work(void *argument)
{
    job *job = argument;
    pthread_rwlock_rdlock(&job->gate);
    pthread_rwlock_unlock(&job->gate);
    for (uintptr_t at; !job->error && (at = atomic_fetch_add(&job->next, STEP)) < job->end;) {
        int error = populate(at < job->start ? job->start : at,
                             job->end - at < STEP ? job->end : at + STEP);
        if (error)
            job->error = error;
    }
    return NULL;
}

int md_pages_prefault(uintptr_t address, size_t length, unsigned threads)
{
    /* Steps are aligned, so that no two threads clear the same huge page. */
    job job = {address, address + length, address & -(uintptr_t)STEP, 0,
               PTHREAD_RWLOCK_INITIALIZER};
    pthread_t helpers[MAX_THREADS];
    unsigned started = 0;
    if (threads > length / STEP)
        threads = length / STEP;

    /* Start all threads before any of them works. Starting a thread maps its stack, which waits for
     * every populate in progress, so they would otherwise run one after another. */
    pthread_rwlock_wrlock(&job.gate);
    while (started + 1 < threads && started < MAX_THREADS &&
           !md_thread_start(&helpers[started], "ucx_md prefault", work, &job))
        started++;
    pthread_rwlock_unlock(&job.gate);

    work(&job);
    while (started)
        pthread_join(helpers[--started], NULL);
    return job.error;
}

typedef struct withheld {
    struct withheld *next;
    uintptr_t address;
    size_t length;
} withheld;

static withheld *withheld_ranges;
/* Held only to link or unlink a range, and across fork. */
static pthread_mutex_t withheld_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_ranges(void) { pthread_mutex_lock(&withheld_lock); }
static void unlock_ranges(void) { pthread_mutex_unlock(&withheld_lock); }

/* Withholds every range again just before a fork, because another library may have undone that.
 * Before Linux 5.12, libibverbs applies MADV_DOFORK to whatever it deregisters. */
static void prepare_fork(void)
{
    lock_ranges();
    for (withheld *range = withheld_ranges; range; range = range->next)
        madvise((void *)range->address, range->length, MADV_DONTFORK);
}

/* In a forked child, maps inaccessible pages over each withheld range. Otherwise the child's next
 * mmap could land there, and an inherited array would silently read its zeros. */
static void plug_holes(void)
{
    for (withheld *range = withheld_ranges; range; range = range->next) {
        void *plug = mmap((void *)range->address, range->length, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | FIXED_NOREPLACE, -1, 0);
        if (plug != MAP_FAILED && plug != (void *)range->address)
            munmap(plug, range->length);
    }
    unlock_ranges();
}

static void watch_forks(void) { pthread_atfork(prepare_fork, unlock_ranges, plug_holes); }

int md_pages_withhold(uintptr_t address, size_t length)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    withheld *range = malloc(sizeof *range);
    if (!range || madvise((void *)address, length, MADV_DONTFORK)) {
        int error = errno;
        free(range);
        return error;
    }
    lock_ranges();
    *range = (withheld){withheld_ranges, address, length};
    withheld_ranges = range;
    unlock_ranges();
    return 0;
}

void md_pages_forget(uintptr_t address)
{
    lock_ranges();
    withheld **link = &withheld_ranges;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    withheld *range = *link;
    if (range)
        *link = range->next;
    unlock_ranges();
    free(range);
}
