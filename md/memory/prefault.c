/* Faults host pages in on several threads. One thread clears pages at a fraction of RAM's speed. */
#include "pages.h"

#include "base/thread.h"
#include "base/tree.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Spelt out, because the headers at build time may be older than the kernel. */
enum { POPULATE_READ = 22, POPULATE_WRITE = 23, COLLAPSE = 25, POLICY_DEFAULT = 0 };
enum { MAX_THREADS = 256, STEP = 8 << 20 };

typedef struct {
    uintptr_t start, end;
    int advice;
    bool blank;       /* the pages are new, so writing a zero to one loses nothing */
    size_t huge_size; /* the size of the huge pages to collapse them into, or 0 */
    int node;         /* the NUMA node that the helper threads prefer, or -1 */
    uintptr_t step;
    atomic_uintptr_t next;
    atomic_int error;
    atomic_bool cannot_collapse;
    pthread_rwlock_t gate;
} job;

static int populate(const job *job, uintptr_t start, uintptr_t end)
{
    while (madvise((void *)start, end - start, job->advice)) {
        if (errno == EINVAL && job->blank) { /* before Linux 5.14 */
            for (size_t page = getpagesize(); start < end; start += page)
                *(volatile char *)start = 0;
            break;
        }
        if (errno != EINTR && errno != EAGAIN)
            return errno;
    }
    return 0;
}

/* The kernel collapses only a range that has a page already. That page also decides the NUMA node.
 * A range that is not collapsed gets small pages afterwards, so no failure is an error. */
static void collapse(job *job, uintptr_t start, uintptr_t end)
{
    size_t size = job->huge_size;
    start += -start % size;
    for (; start + size <= end && !job->cannot_collapse; start += size) {
        if (populate(job, start, start + getpagesize()))
            return;
        /* EAGAIN means that something had a passing reference to the page. */
        for (int tries = 3; tries-- && madvise((void *)start, size, COLLAPSE);) {
            if (errno == EINVAL) /* before Linux 6.1, or huge pages are off for this process */
                job->cannot_collapse = true;
            if (errno != EAGAIN)
                break;
        }
    }
}

static void work(job *job)
{
    for (uintptr_t at; !job->error && (at = atomic_fetch_add(&job->next, job->step)) < job->end;) {
        uintptr_t start = md_max(at, job->start), end = md_min(at + job->step, job->end);
        if (job->huge_size)
            collapse(job, start, end);
        int error = populate(job, start, end);
        if (error)
            job->error = error;
    }
}

static void *help(void *argument)
{
    job *job = argument;
    if (job->node >= 0)
        md_pages_prefer_node((unsigned)job->node);
    pthread_rwlock_rdlock(&job->gate);
    pthread_rwlock_unlock(&job->gate);
    work(job);
    return NULL;
}

static int run(job *job, unsigned threads)
{
    /* Steps are aligned, so that no two threads clear the same huge page. */
    job->step = md_max(STEP, job->huge_size);
    job->next = job->start & -job->step;
    job->gate = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
    pthread_t helpers[MAX_THREADS];
    unsigned started = 0;
    threads = (unsigned)md_min(threads, (job->end - job->start) / job->step);

    /* Start all threads before any of them works. Starting a thread maps its stack, which waits for
     * every populate in progress, so they would otherwise run one after another. */
    pthread_rwlock_wrlock(&job->gate);
    while (started + 1 < threads && started < MAX_THREADS &&
           !md_thread_start(&helpers[started], "ucx_md prefault", help, job))
        started++;
    pthread_rwlock_unlock(&job->gate);

    work(job);
    while (started)
        pthread_join(helpers[--started], NULL);
    return job->error;
}

int md_pages_prefault(uintptr_t address, size_t length, size_t collapse_size, unsigned threads)
{
    return run(&(job){.start = address, .end = address + length, .advice = POPULATE_WRITE,
                      .blank = true, .huge_size = collapse_size, .node = -1},
               threads);
}

/* Returns the NUMA node that this thread's faults go to, or -1 if it has a policy, which new
 * threads inherit. */
static int local_node(void)
{
    int policy;
    unsigned node;
    bool local = !syscall(SYS_get_mempolicy, &policy, NULL, 0l, NULL, 0l) &&
                 policy == POLICY_DEFAULT && !syscall(SYS_getcpu, NULL, &node, NULL);
    return local ? (int)node : -1;
}

int md_pages_bring_in(uintptr_t address, size_t length, bool write, unsigned threads)
{
    return run(&(job){.start = address, .end = address + length,
                      .advice = write ? POPULATE_WRITE : POPULATE_READ, .node = local_node()},
               threads);
}
