/* Starts the library's own threads, and reads the clock. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

/* Starts a named thread that takes no signal, and detaches it if `thread` is NULL. Returns 0 or an
 * errno. */
static inline int md_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                  void *argument)
{
    sigset_t all, before;
    pthread_t started;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&started, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return error;
    pthread_setname_np(started, name);
    if (thread)
        *thread = started;
    else
        pthread_detach(started);
    return 0;
}

static inline uint64_t md_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
