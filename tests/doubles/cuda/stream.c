/* Stream handles. */
#include "sim.h"

#define LEGACY 1
#define PER_THREAD 2

struct own_stream { struct own_stream *next; struct stream *stream; };

static struct table streams;
static __thread struct own_stream *own_streams;

struct stream *stream_new(struct context *context, unsigned flags)
{
    struct stream *stream = handle_new(&streams, sizeof *stream);
    stream->context = context;
    stream->flags = flags;
    return stream;
}

static struct stream *per_thread_stream(void)
{
    struct own_stream *own = own_streams;
    while (own && own->stream->context != current())
        own = own->next;
    if (!own) {
        own = allocate(sizeof *own);
        *own = (struct own_stream){own_streams, stream_new(current(), 0)};
        own_streams = own;
    }
    return own->stream;
}

int stream_find(struct stream **stream, void *handle)
{
    if ((uintptr_t)handle > PER_THREAD) {
        REQUIRE(*stream = handle_find(&streams, handle), INVALID_HANDLE);
        return context_check((*stream)->context);
    }
    TRY(context_check(current()));
    *stream = (uintptr_t)handle <= LEGACY ? current()->legacy : per_thread_stream();
    return OK;
}

static struct stream *newest;

/* Lets a test reach a stream that the code under test made for itself. */
EXPORT sim_newest_stream(struct stream **stream)
{
    *stream = newest;
    return OK;
}

EXPORT cuStreamCreate(struct stream **stream, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(stream && flags <= STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = newest = stream_new(current(), flags);
    return OK;
}

/* Returns at once; what is queued still runs. */
EXPORT cuStreamDestroy_v2(void *handle)
{
    ENTER_STREAM(handle);
    REQUIRE(stream == handle, INVALID_HANDLE);
    capture_abandon(stream);
    table_remove(&streams, &stream->key);
    return OK;
}

EXPORT cuStreamGetCtx_v2(void *handle, struct context **context, void **green)
{
    ENTER_STREAM(handle);
    *context = stream->context;
    if (green)
        *green = NULL;
    return OK;
}

EXPORT cuStreamGetCtx(void *handle, struct context **context)
{
    return cuStreamGetCtx_v2(handle, context, NULL);
}

EXPORT cuStreamQuery(void *handle)
{
    ENTER_STREAM(handle);
    TRY(capture_stream_wait(stream));
    return reached(stream_tail(stream)) ? OK : NOT_READY;
}

EXPORT cuStreamSynchronize(void *handle)
{
    ENTER_STREAM(handle);
    TRY(capture_stream_wait(stream));
    await(stream_tail(stream));
    return stream->context->sticky;
}

static int run_function(struct work *work)
{
    if (work->context->sticky)
        return OK;
    pthread_mutex_unlock(&lock);
    ((void (*)(void *))(uintptr_t)work->src)(work->data);
    pthread_mutex_lock(&lock);
    return OK;
}

EXPORT cuLaunchHostFunc(void *handle, void (*function)(void *), void *data)
{
    ENTER_STREAM(handle);
    REQUIRE(function, INVALID_VALUE);
    struct work *work = work_new(run_function, 0);
    work->src = (uintptr_t)function;
    work->data = data;
    return submit(stream, work);
}
