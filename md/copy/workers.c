/* The workers: a pool of threads that share one copy job at a time. */
#include "host.h"
#include "base/thread.h"

#include <sched.h>

atomic_uint md_thread_limit = 1;

#define NO_WORKERS                                                                                 \
    {.job_lock = PTHREAD_MUTEX_INITIALIZER,                                                        \
     .lock = PTHREAD_MUTEX_INITIALIZER,                                                            \
     .work_ready = PTHREAD_COND_INITIALIZER,                                                       \
     .finished = PTHREAD_COND_INITIALIZER}

static struct workers {
    pthread_mutex_t job_lock, lock;
    pthread_cond_t work_ready, finished;
    void (*work)(void *);
    void *job;
    unsigned threads, wanted, taken, working;
} workers = NO_WORKERS;

void md_workers_after_fork(void) { workers = (struct workers)NO_WORKERS; }

static void *serve(void *unused)
{
    pthread_mutex_lock(&workers.lock);
    for (;;) {
        while (workers.taken >= workers.wanted)
            pthread_cond_wait(&workers.work_ready, &workers.lock);
        workers.taken++;
        workers.working++;
        pthread_mutex_unlock(&workers.lock);
        workers.work(workers.job);
        pthread_mutex_lock(&workers.lock);
        workers.wanted = 0; /* `work` returned, so the job has no piece left */
        if (!--workers.working)
            pthread_cond_signal(&workers.finished);
    }
    return unused;
}

bool md_workers_take(bool wait)
{
    return !(wait ? pthread_mutex_lock : pthread_mutex_trylock)(&workers.job_lock);
}

void md_workers_return(void) { pthread_mutex_unlock(&workers.job_lock); }

void md_workers_run(void (*work)(void *), void *job, unsigned wanted)
{
    cpu_set_t cores;
    wanted = (unsigned)md_min(wanted, md_thread_limit);
    if (!sched_getaffinity(0, sizeof cores, &cores))
        wanted = (unsigned)md_min(wanted, CPU_COUNT(&cores));
    while (workers.threads + 1 < wanted && !md_thread_start(NULL, "ucx_md copy", serve, NULL))
        workers.threads++;
    pthread_mutex_lock(&workers.lock);
    workers.work = work;
    workers.job = job;
    workers.wanted = wanted;
    workers.taken = 1;
    pthread_mutex_unlock(&workers.lock);
    if (wanted > workers.threads)
        pthread_cond_broadcast(&workers.work_ready);
    else
        for (unsigned i = 1; i < wanted; i++)
            pthread_cond_signal(&workers.work_ready);
    work(job);
    /* Wait only for the workers that have begun. Those that wake later find no job. */
    pthread_mutex_lock(&workers.lock);
    workers.wanted = 0;
    while (workers.working)
        pthread_cond_wait(&workers.finished, &workers.lock);
    pthread_mutex_unlock(&workers.lock);
}
