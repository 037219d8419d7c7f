/* Events. An interprocess one keeps its two counters in a backing's header. */
#include "sim.h"

enum { DISABLE_TIMING = 2, INTERPROCESS = 4 };

struct event {
    struct range key;
    struct context *context;
    unsigned flags;
    struct point point;
    struct backing *shared;
    struct stream *captured_on;
};
struct event_handle { struct origin origin; char unused[64 - sizeof(struct origin)]; };

static struct table events;

static struct event *event_new(unsigned flags, struct backing *shared)
{
    struct event *event = handle_new(&events, sizeof *event);
    event->context = current();
    event->flags = flags;
    event->shared = shared;
    return event;
}

static int event_check(struct event *event)
{
    REQUIRE(handle_find(&events, event), INVALID_HANDLE);
    return context_check(event->context);
}

static struct point point_of(const struct event *event)
{
    if (!event->shared)
        return event->point;
    struct header *header = event->shared->header;
    uint64_t recorded = __atomic_load_n(&header->recorded, __ATOMIC_ACQUIRE);
    return (struct point){&header->completed, recorded, event->shared};
}

EXPORT cuEventCreate(struct event **event, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    struct backing *shared = NULL;
    REQUIRE(flags <= 7 && (!(flags & INTERPROCESS) || flags & DISABLE_TIMING), INVALID_VALUE);
    if (flags & INTERPROCESS)
        TRY(backing_create(&shared, USE_EVENT, current()->device, 0));
    *event = event_new(flags, shared);
    return OK;
}

EXPORT cuEventDestroy_v2(struct event *event)
{
    ENTER(NEED_INIT);
    REQUIRE(handle_find(&events, event), INVALID_HANDLE);
    if (event->shared)
        backing_release(event->shared);
    table_remove(&events, &event->key);
    free(event);
    return OK;
}

static int run_record(struct work *work)
{
    if (work->after.shared) {
        uint64_t *completed = &work->after.shared->header->completed;
        uint64_t seen = __atomic_load_n(completed, __ATOMIC_ACQUIRE);
        while (seen < work->count && !__atomic_compare_exchange_n(
                   completed, &seen, work->count, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            continue;
    }
    return OK;
}

EXPORT cuEventRecord(struct event *event, void *handle)
{
    ENTER_STREAM(handle);
    TRY(event_check(event));
    REQUIRE(event->context == stream->context, INVALID_HANDLE);
    struct work *work = work_new(run_record, 0);
    work->after.shared = event->shared;
    TRY(submit(stream, work));
    event->captured_on = stream->capture ? stream : NULL;
    if (stream->capture)
        return OK;
    event->point = (struct point){&stream->completed, stream->queued, NULL};
    if (event->shared)
        work->count = __atomic_add_fetch(&event->shared->header->recorded, 1, __ATOMIC_ACQ_REL);
    return OK;
}

static int check_wait(struct event *event)
{
    TRY(event_check(event));
    if (event->captured_on && event->captured_on->capture) {
        capture_stream_wait(event->captured_on);
        return CAPTURED_EVENT;
    }
    return capture_unsafe_call();
}

EXPORT cuEventQuery(struct event *event)
{
    ENTER(NEED_INIT);
    TRY(check_wait(event));
    return reached(point_of(event)) ? OK : NOT_READY;
}

EXPORT cuEventSynchronize(struct event *event)
{
    ENTER(NEED_INIT);
    TRY(check_wait(event));
    struct context *context = event->context;
    await(point_of(event));
    return context->sticky;
}

EXPORT cuStreamWaitEvent(void *handle, struct event *event, unsigned flags)
{
    ENTER_STREAM(handle);
    TRY(event_check(event));
    REQUIRE(flags <= 1, INVALID_VALUE);
    /* The real driver would draw this stream into the capture. */
    REQUIRE(!event->captured_on || event->captured_on == stream, NOT_SUPPORTED);
    if (stream->capture && !event->captured_on && event->point.counter && !flags) {
        capture_stream_wait(stream);
        return STREAM_CAPTURE_ISOLATION;
    }
    struct work *work = work_new(NULL, 0);
    work->after = point_of(event);
    return submit(stream, work);
}

EXPORT cuIpcGetEventHandle(struct event_handle *handle, struct event *event)
{
    ENTER(NEED_INIT);
    TRY(event_check(event));
    REQUIRE(event->shared && event->shared->own, INVALID_HANDLE);
    *handle = (struct event_handle){.origin = event->shared->header->origin};
    return OK;
}

EXPORT cuIpcOpenEventHandle(struct event **event, struct event_handle handle)
{
    ENTER(NEED_CONTEXT);
    struct backing *shared;
    REQUIRE(handle.origin.pid != getpid(), INVALID_CONTEXT);
    TRY(backing_open(&shared, &handle.origin));
    *event = event_new(INTERPROCESS | DISABLE_TIMING, shared);
    return OK;
}
