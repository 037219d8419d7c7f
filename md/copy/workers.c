#include "copy.h"
#include "base/thread.h"

#include <sched.h>

atomic_uint md_thread_limit = 1;

static struct crew {
    pthread_mutex_t turn, lock;
    pthread_cond_t called, finished;
    void (*work)(void *);
    void *job;
    unsigned threads, seats, taken, working;
} crew = {PTHREAD_MUTEX_INITIALIZER,
          PTHREAD_MUTEX_INITIALIZER,
          PTHREAD_COND_INITIALIZER,
          PTHREAD_COND_INITIALIZER,
          NULL,
          NULL,
          0,
          0,
          0,
          0};

void md_crew_after_fork(void)
{
    crew = (struct crew){.turn = PTHREAD_MUTEX_INITIALIZER,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .called = PTHREAD_COND_INITIALIZER,
                         .finished = PTHREAD_COND_INITIALIZER};
}

static void *serve(void *unused)
{
    pthread_mutex_lock(&crew.lock);
    for (;;) {
        while (crew.taken >= crew.seats)
            pthread_cond_wait(&crew.called, &crew.lock);
        crew.taken++;
        crew.working++;
        pthread_mutex_unlock(&crew.lock);
        crew.work(crew.job);
        pthread_mutex_lock(&crew.lock);
        crew.seats = 0; /* it came back because the job has no piece left */
        if (!--crew.working)
            pthread_cond_signal(&crew.finished);
    }
    return unused;
}

bool md_crew_take(bool wait)
{
    return !(wait ? pthread_mutex_lock : pthread_mutex_trylock)(&crew.turn);
}

void md_crew_return(void) { pthread_mutex_unlock(&crew.turn); }

void md_crew_run(void (*work)(void *), void *job, unsigned seats)
{
    cpu_set_t cores;
    if (seats > md_thread_limit)
        seats = md_thread_limit;
    if (!sched_getaffinity(0, sizeof cores, &cores) && seats > (unsigned)CPU_COUNT(&cores))
        seats = (unsigned)CPU_COUNT(&cores);
    while (crew.threads + 1 < seats && !md_thread_start(NULL, "ucx_md copy", serve, NULL))
        crew.threads++;
    pthread_mutex_lock(&crew.lock);
    crew.work = work;
    crew.job = job;
    crew.seats = seats;
    crew.taken = 1;
    pthread_mutex_unlock(&crew.lock);
    if (seats > crew.threads)
        pthread_cond_broadcast(&crew.called);
    else
        for (unsigned i = 1; i < seats; i++)
            pthread_cond_signal(&crew.called);
    work(job);
    /* Whoever has not woken by now is not waited for. */
    pthread_mutex_lock(&crew.lock);
    crew.seats = 0;
    while (crew.working)
        pthread_cond_wait(&crew.finished, &crew.lock);
    pthread_mutex_unlock(&crew.lock);
}
