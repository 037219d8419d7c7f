/* Contexts, and each thread's stack of them. */
#include "sim.h"

static struct table contexts;
static struct context *primaries[MAX_DEVICES];
static __thread struct context *stack[64];
static __thread size_t depth;

struct context *current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

int context_check(const struct context *context)
{
    REQUIRE(context, INVALID_CONTEXT);
    return context->alive ? context->sticky : CONTEXT_IS_DESTROYED;
}

static int named_or_current(struct context **context)
{
    *context = *context ? handle_find(&contexts, *context) : current();
    REQUIRE(*context, INVALID_CONTEXT);
    return (*context)->alive ? OK : CONTEXT_IS_DESTROYED;
}

static struct context *context_new(int device)
{
    struct context *context = handle_new(&contexts, sizeof *context);
    context->device = device;
    context->legacy = stream_new(context, 0);
    return context;
}

static void activate(struct context *context)
{
    context->alive = true;
    context->id = next_id();
}

/* A context takes its allocations and its host registrations with it. */
static void destroy(struct context *context)
{
    drain(context);
    for (size_t i = memories.count; i--;) {
        struct memory *memory = (struct memory *)memories.items[i];
        if (memory->context == context)
            memory_remove(memory);
    }
    context->alive = false;
    context->sticky = context->flags = context->peers = 0;
}

static int push(struct context *context)
{
    REQUIRE(handle_find(&contexts, context), INVALID_CONTEXT);
    REQUIRE(depth < LENGTH(stack), OUT_OF_MEMORY);
    stack[depth++] = context;
    return OK;
}

static int primary(struct context **context, int device)
{
    TRY(device_check(device));
    if (!primaries[device])
        primaries[device] = context_new(device);
    *context = primaries[device];
    return OK;
}

EXPORT cuDevicePrimaryCtxRetain(struct context **context, int device)
{
    ENTER(NEED_INIT);
    TRY(primary(context, device));
    if (!(*context)->alive)
        activate(*context);
    (*context)->retained++;
    return OK;
}

EXPORT cuDevicePrimaryCtxRelease_v2(int device)
{
    ENTER(NEED_INIT);
    struct context *context;
    TRY(primary(&context, device));
    REQUIRE(context->retained, INVALID_CONTEXT);
    if (!--context->retained)
        destroy(context);
    return OK;
}

EXPORT cuDevicePrimaryCtxReset_v2(int device)
{
    ENTER(NEED_INIT);
    struct context *context;
    TRY(primary(&context, device));
    destroy(context);
    return OK;
}

EXPORT cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    ENTER(NEED_INIT);
    struct context *context;
    TRY(primary(&context, device));
    *flags = context->flags;
    *active = context->alive;
    return OK;
}

EXPORT cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags)
{
    ENTER(NEED_INIT);
    struct context *context;
    TRY(primary(&context, device));
    REQUIRE(flags <= 0xff, INVALID_VALUE);
    context->flags = flags;
    return OK;
}

static int create(struct context **context, unsigned flags, int device)
{
    TRY(device_check(device));
    REQUIRE(flags <= 0xff, INVALID_VALUE);
    *context = context_new(device);
    (*context)->flags = flags;
    activate(*context);
    return push(*context);
}

EXPORT cuCtxCreate_v2(struct context **context, unsigned flags, int device)
{
    ENTER(NEED_INIT);
    return create(context, flags, device);
}

EXPORT cuCtxCreate_v4(struct context **context, void *parameters, unsigned flags, int device)
{
    ENTER(NEED_INIT);
    (void)parameters;
    return create(context, flags, device);
}

EXPORT cuCtxDestroy_v2(struct context *context)
{
    ENTER(NEED_INIT);
    REQUIRE(context, INVALID_VALUE);
    TRY(named_or_current(&context));
    REQUIRE(context != primaries[context->device], INVALID_CONTEXT);
    destroy(context);
    depth -= current() == context;
    return OK;
}

EXPORT cuCtxPushCurrent_v2(struct context *context)
{
    ENTER(NEED_INIT);
    REQUIRE(context, INVALID_VALUE);
    return push(context);
}

EXPORT cuCtxPopCurrent_v2(struct context **context)
{
    ENTER(NEED_INIT);
    REQUIRE(depth, INVALID_CONTEXT);
    if (context)
        *context = current();
    depth--;
    return OK;
}

EXPORT cuCtxSetCurrent(struct context *context)
{
    ENTER(NEED_INIT);
    REQUIRE(!context || handle_find(&contexts, context), INVALID_CONTEXT);
    depth -= depth > 0;
    return context ? push(context) : OK;
}

EXPORT cuCtxGetCurrent(struct context **context)
{
    ENTER(NEED_INIT);
    *context = current();
    return OK;
}

EXPORT cuCtxGetDevice_v2(int *device, struct context *context)
{
    ENTER(NEED_INIT);
    TRY(named_or_current(&context));
    *device = context->device;
    return OK;
}

EXPORT cuCtxGetDevice(int *device)
{
    return cuCtxGetDevice_v2(device, NULL);
}

EXPORT cuCtxGetId(struct context *context, uint64_t *id)
{
    ENTER(NEED_INIT);
    TRY(named_or_current(&context));
    *id = context->id;
    return OK;
}

EXPORT cuCtxGetFlags(unsigned *flags)
{
    ENTER(NEED_CONTEXT);
    *flags = current()->flags;
    return OK;
}

EXPORT cuCtxSetFlags(unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(flags <= 0xff, INVALID_VALUE);
    current()->flags = flags;
    return OK;
}

EXPORT cuCtxSynchronize_v2(struct context *context)
{
    ENTER(NEED_INIT);
    TRY(named_or_current(&context));
    TRY(capture_context_wait(context));
    drain(context);
    return context->sticky;
}

EXPORT cuCtxSynchronize(void)
{
    return cuCtxSynchronize_v2(NULL);
}

EXPORT cuCtxEnablePeerAccess(struct context *peer, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(!flags, INVALID_VALUE);
    REQUIRE(handle_find(&contexts, peer), INVALID_CONTEXT);
    REQUIRE(peer->device != current()->device, PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!(current()->peers >> peer->device & 1), PEER_ACCESS_ALREADY_ENABLED);
    current()->peers |= 1u << peer->device;
    return OK;
}
