/* Initialisation, and what every call passes through: counting and injected failures. */
#include "sim.h"

#include <limits.h>

struct call {
    char name[64];
    uint64_t count;
    int64_t after, times;
    int error;
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct call calls[256];
static size_t call_count;
static bool initialised, forked;

void *allocate(size_t size)
{
    void *bytes = calloc(1, size);
    if (!bytes)
        abort();
    return bytes;
}

uint64_t next_id(void)
{
    static uint64_t id;
    return ++id;
}

static struct call *call_named(const char *symbol)
{
    size_t length = MIN(strcspn(symbol, "_"), sizeof calls->name - 1);
    for (size_t i = 0; i < call_count; i++)
        if (!strncmp(calls[i].name, symbol, length) && !calls[i].name[length])
            return &calls[i];
    memcpy(calls[call_count].name, symbol, length);
    return &calls[call_count++];
}

int enter(struct call **cached, const char *symbol, enum need need)
{
    pthread_mutex_lock(&lock);
    struct call *call = *cached ? *cached : (*cached = call_named(symbol));
    call->count++;
    REQUIRE(!forked && (initialised || need == NEED_NOTHING), NOT_INITIALIZED);
    if (call->times && call->after-- <= 0) {
        call->times -= call->times > 0;
        return call->error;
    }
    return need == NEED_CONTEXT ? context_check(current()) : OK;
}

void leave(int *status)
{
    (void)status;
    pthread_mutex_unlock(&lock);
}

/* The child gets a new lock. Taking the lock before the fork instead could deadlock with the fork
 * handlers of the code under test. */
static void after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    forked = initialised;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork);
}

EXPORT cuInit(unsigned flags)
{
    ENTER(NEED_NOTHING);
    REQUIRE(!flags, INVALID_VALUE);
    if (initialised)
        return OK;
    TRY(devices_start());
    TRY(space_start());
    TRY(backing_start());
    TRY(queue_start());
    pages_start();
    initialised = true;
    return OK;
}

EXPORT cuDriverGetVersion(int *version)
{
    ENTER(NEED_NOTHING);
    REQUIRE(version, INVALID_VALUE);
    *version = DRIVER_VERSION;
    return OK;
}

static bool is_function(const char *name)
{
    return !strchr(name, '_') && symbol_find(name, INT_MAX);
}

EXPORT sim_fail(const char *name, int error, int64_t after, int64_t times)
{
    REQUIRE(is_function(name), NOT_FOUND);
    LOCK();
    struct call *call = call_named(name);
    call->error = error;
    call->after = after;
    call->times = times;
    return OK;
}

EXPORT sim_clear_failures(void)
{
    LOCK();
    for (size_t i = 0; i < call_count; i++)
        calls[i].times = 0;
    return OK;
}

EXPORT sim_calls(const char *name, uint64_t *count)
{
    REQUIRE(!name || is_function(name), NOT_FOUND);
    LOCK();
    *count = name ? call_named(name)->count : 0;
    for (size_t i = 0; !name && i < call_count; i++)
        *count += calls[i].count;
    return OK;
}
