/* Stream capture, far enough to tell when a call breaks one. graph.c keeps the captured work. */
#include "sim.h"

enum { NONE, ACTIVE, INVALIDATED };
enum { GLOBAL, THREAD_LOCAL, RELAXED };

static struct stream *capturing;
static __thread int thread_mode = GLOBAL;

static int invalidate(struct stream *stream, int error)
{
    stream->capture = INVALIDATED;
    return error;
}

int capture_unsafe_call(void)
{
    int error = OK;
    for (struct stream *s = capturing; s && thread_mode != RELAXED; s = s->next_capturing)
        if (pthread_equal(s->capture_thread, pthread_self())
                ? s->capture_mode != RELAXED
                : s->capture_mode == GLOBAL && thread_mode == GLOBAL)
            error = invalidate(s, STREAM_CAPTURE_UNSUPPORTED);
    return error;
}

/* Waiting for a whole context breaks its captures in every capture mode, because the wait would
 * include the capturing stream itself. */
int capture_context_wait(const struct context *context)
{
    int error = OK;
    for (struct stream *s = capturing; s; s = s->next_capturing)
        if (s->context == context)
            error = invalidate(s, STREAM_CAPTURE_UNSUPPORTED);
    return error;
}

static struct stream *implicit_partner(const struct stream *stream)
{
    for (struct stream *s = capturing; s; s = s->next_capturing)
        if (s->context->legacy == stream && !(s->flags & STREAM_NON_BLOCKING))
            return s;
    return NULL;
}

int capture_stream_wait(struct stream *stream)
{
    struct stream *partner = implicit_partner(stream);
    REQUIRE(!partner, invalidate(partner, STREAM_CAPTURE_IMPLICIT));
    REQUIRE(!stream->capture, invalidate(stream, STREAM_CAPTURE_UNSUPPORTED));
    return capture_unsafe_call();
}

int capture_work(struct stream *stream, struct work *work, bool *captured)
{
    struct stream *partner = implicit_partner(stream);
    *captured = stream->capture;
    REQUIRE(!partner, invalidate(partner, STREAM_CAPTURE_IMPLICIT));
    REQUIRE(stream->capture != INVALIDATED, STREAM_CAPTURE_INVALIDATED);
    if (*captured)
        graph_add(stream->graph, work);
    return OK;
}

void capture_abandon(struct stream *stream)
{
    if (!stream->capture)
        return;
    struct stream **link = &capturing;
    while (*link != stream)
        link = &(*link)->next_capturing;
    *link = stream->next_capturing;
    stream->capture = NONE;
    if (stream->graph)
        graph_release(stream->graph);
    stream->graph = NULL;
}

EXPORT cuStreamBeginCapture_v2(void *handle, unsigned mode)
{
    ENTER_STREAM(handle);
    REQUIRE(mode <= RELAXED, INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = ACTIVE;
    stream->capture_mode = mode;
    stream->capture_thread = pthread_self();
    stream->graph = graph_new();
    stream->next_capturing = capturing;
    capturing = stream;
    return OK;
}

EXPORT cuStreamEndCapture(void *handle, struct graph **graph)
{
    ENTER_STREAM(handle);
    REQUIRE(stream->capture, ILLEGAL_STATE);
    REQUIRE(stream->capture_mode == RELAXED ||
            pthread_equal(stream->capture_thread, pthread_self()), STREAM_CAPTURE_WRONG_THREAD);
    *graph = stream->capture == ACTIVE ? stream->graph : NULL;
    if (*graph)
        stream->graph = NULL;
    capture_abandon(stream);
    REQUIRE(*graph, STREAM_CAPTURE_INVALIDATED);
    return OK;
}

EXPORT cuStreamIsCapturing(void *handle, int *status)
{
    ENTER_STREAM(handle);
    REQUIRE(!implicit_partner(stream), STREAM_CAPTURE_IMPLICIT);
    *status = stream->capture;
    return OK;
}

EXPORT cuThreadExchangeStreamCaptureMode(unsigned *mode)
{
    ENTER(NEED_INIT);
    REQUIRE(mode && *mode <= RELAXED, INVALID_VALUE);
    int before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return OK;
}

EXPORT cuStreamGetCaptureInfo_v2(void *handle, int *status, uint64_t *id, struct graph **graph,
                                 void *dependencies, size_t *dependency_count)
{
    ENTER_STREAM(handle);
    REQUIRE(!id && !dependencies && !dependency_count, NOT_SUPPORTED);
    *status = stream->capture;
    *graph = stream->graph;
    return OK;
}
