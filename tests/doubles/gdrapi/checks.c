/* What every call checks for misuse, and the failures that tests inject. */
#include "gdr.h"

atomic_int in_control;
pid_t owner;
static struct { char name[32]; int code; } failure;

_Noreturn void die(const char *function, const char *complaint)
{
    fprintf(stderr, "libgdrapi double: %s: %s\n", function, complaint);
    abort();
}

void *driver_symbol(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    DEMAND(driver && dlsym(driver, "sim_device_backing"), "needs the simulated CUDA driver");
    return dlsym(driver, name);
}

void leave_control(int *unused)
{
    (void)unused;
    in_control = 0;
}

static void after_fork(void)
{
    in_control = 0;
    owner = getpid();
}

__attribute__((constructor)) static void start(void)
{
    after_fork();
    pthread_atfork(NULL, NULL, after_fork);
}

int injected(const char *name)
{
    if (strcmp(failure.name, name))
        return 0;
    failure.name[0] = 0;
    return failure.code;
}

void check_context(const struct context *context)
{
    DEMAND(context && context->magic == CONTEXT_MAGIC, "unknown or closed context");
    DEMAND(context->pid == owner || context->dmabuf, "use after fork");
}

/* A child may unmap and unpin on dma-buf, as that only drops its own mapping and descriptor. */
void check_not_forked(const struct context *context)
{
    check_context(context);
    DEMAND(context->pid == owner, "use after fork");
}

EXPORT void sim_gdr_fail(const char *name, int code)
{
    snprintf(failure.name, sizeof failure.name, "%s", name);
    failure.code = code;
}
