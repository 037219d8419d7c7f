/* Runs each stream's work in order, on threads of its own. Their number is fixed, so that
 * tests for leaked threads see no change. */
#include "sim.h"

#include <signal.h>
#include <time.h>

#define WORKERS 4
#define POLL_NS 500000 /* Events of other processes are polled, as those cannot wake us. */

static pthread_cond_t runnable = PTHREAD_COND_INITIALIZER, progress = PTHREAD_COND_INITIALIZER;
static struct stream *busy;

static void wait_for(pthread_cond_t *condition, bool poll)
{
    struct timespec deadline;
    if (!poll) {
        pthread_cond_wait(condition, &lock);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + POLL_NS) / 1000000000;
    deadline.tv_nsec = (deadline.tv_nsec + POLL_NS) % 1000000000;
    pthread_cond_timedwait(condition, &lock, &deadline);
}

bool reached(struct point point)
{
    return !point.counter || __atomic_load_n(point.counter, __ATOMIC_ACQUIRE) >= point.value;
}

void await(struct point point)
{
    if (point.shared)
        point.shared->references++;
    while (!reached(point))
        wait_for(&progress, point.shared);
    if (point.shared)
        backing_release(point.shared);
}

static void run_head(struct stream *stream)
{
    struct work *work = stream->head;
    stream->running = true;
    int error = work->run ? work->run(work) : OK;
    if (error)
        stream->context->sticky = error;
    stream->running = false;
    if (!(stream->head = work->next)) {
        struct stream **link = &busy;
        while (*link != stream)
            link = &(*link)->next_busy;
        *link = stream->next_busy;
    }
    if (work->after.shared)
        backing_release(work->after.shared);
    free(work);
    stream->completed++;
    pthread_cond_broadcast(&progress);
    if (busy)
        pthread_cond_signal(&runnable);
}

static void *serve(void *unused)
{
    pthread_mutex_lock(&lock);
    for (;;) {
        struct stream *ready = NULL;
        bool poll = false, more = false;
        for (struct stream *stream = busy; stream; stream = stream->next_busy) {
            if (stream->running || stream->head->by_caller)
                continue;
            poll |= stream->head->after.shared != NULL;
            if (reached(stream->head->after)) {
                more |= ready != NULL;
                ready = stream;
            }
        }
        if (!ready) {
            wait_for(&runnable, poll);
            continue;
        }
        /* This work may take long, and other streams must not wait for it. */
        if (more || poll)
            pthread_cond_signal(&runnable);
        run_head(ready);
    }
    return unused;
}

int queue_start(void)
{
    sigset_t all, before;
    pthread_t thread;
    int error = 0;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int i = 0; i < WORKERS && !error; i++)
        error = pthread_create(&thread, NULL, serve, NULL) || pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? OPERATING_SYSTEM : OK;
}

struct work *work_new(int (*run)(struct work *), size_t payload)
{
    struct work *work = allocate(sizeof *work + payload);
    work->run = run;
    work->payload_size = payload;
    return work;
}

static void append(struct stream *stream, struct work *work)
{
    if (stream->head) {
        stream->tail->next = work;
    } else {
        stream->head = work;
        stream->next_busy = busy;
        busy = stream;
    }
    stream->tail = work;
    stream->queued++;
    work->context = stream->context;
    if (work->after.shared)
        work->after.shared->references++;
    if (!work->by_caller)
        pthread_cond_signal(&runnable);
}

static struct point last_of(const struct stream *stream)
{
    return (struct point){&stream->completed, stream->queued, NULL};
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static void order_implicitly(struct stream *stream)
{
    struct stream *legacy = stream->context->legacy;
    for (struct stream *other = busy; other; other = other->next_busy) {
        if (other == stream || other->context != stream->context ||
            (other->flags | stream->flags) & STREAM_NON_BLOCKING ||
            (stream != legacy && other != legacy))
            continue;
        struct work *wait = work_new(NULL, 0);
        wait->after = last_of(other);
        append(stream, wait);
    }
}

struct point stream_tail(struct stream *stream)
{
    if (stream == stream->context->legacy)
        order_implicitly(stream);
    return last_of(stream);
}

int submit(struct stream *stream, struct work *work)
{
    bool captured;
    int error = capture_work(stream, work, &captured);
    if (error)
        free(work);
    if (error || captured)
        return error;
    order_implicitly(stream);
    struct point turn = last_of(stream);
    append(stream, work);
    if (!work->by_caller)
        return OK;
    await(turn);
    run_head(stream);
    return stream->context->sticky;
}

void drain(const struct context *context)
{
    size_t count = 0;
    for (struct stream *stream = busy; stream; stream = stream->next_busy)
        count++;
    /* Wait only for the work that is queued now, because other threads may keep adding more. */
    struct point points[count + 1];
    count = 0;
    for (struct stream *stream = busy; stream; stream = stream->next_busy)
        if (!context || stream->context == context)
            points[count++] = last_of(stream);
    while (count)
        await(points[--count]);
}
