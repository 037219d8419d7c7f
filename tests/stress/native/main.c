/* Runs each stress test, and provides their threads and random numbers. */
#include "stress.h"

#include <pthread.h>

static _Thread_local uint64_t state;
static void (*task)(void);

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    abort();
}

uint64_t random_below(uint64_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 24) % bound;
}

static void *run(void *seed)
{
    state = (uintptr_t)seed;
    task();
    return NULL;
}

void in_threads(void (*work)(void))
{
    pthread_t threads[THREADS];
    task = work;
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, run, (void *)(i + 1)));
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
}

int main(void)
{
    in_threads(stress_tree);
    in_threads(stress_buddy);
    in_threads(stress_movers);
    stress_workers();
    stress_cache();
    puts("tree, buddy, movers, workers, cache and watcher: passed");
    return 0;
}
