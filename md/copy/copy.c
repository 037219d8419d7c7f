/* One copy from start to end: its stream's context, the order of its paths, and its completion. */
#include "engine.h"

#include <stdlib.h>
#include <string.h>

bool md_copy_configure(const char *kernels, unsigned threads)
{
    const char *none = NULL;
    char *kept = strdup(kernels);
    if (!atomic_compare_exchange_strong(&md_kernel_text, &none, kept))
        free(kept);
    md_thread_limit = (unsigned)md_min(threads, MD_MAX_THREADS);
    return md_kernel_text;
}

/* Pairs between host buffers. */

/* Room for a source that is set aside: its axes, and then its bytes. */
static uint64_t room_for(const md_pair *pair)
{
    uint64_t bytes = md_pair_bytes(pair);
    return pair->axis_count * sizeof(md_axis) + bytes + -bytes % sizeof(uint64_t);
}

static bool is_read_early(const md_copy_request *request, const md_pair *pair)
{
    return request->reads_written || !pair->src.known;
}

/* One row needs no temporary, because memmove reads each byte before it overwrites it. */
static bool is_one_row(const md_copy_request *request)
{
    return request->host_count == 1 && md_is_flat(request->routed);
}

static int allocate_aside(md_copy_request *request)
{
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < request->host_count; i++)
        bytes += is_read_early(request, &request->routed[i]) ? room_for(&request->routed[i]) : 0;
    return (request->aside = malloc(bytes)) ? 0 : MD_NO_MEMORY;
}

static void read_early(md_copy_request *request, bool may_wait)
{
    char *room = request->aside;
    for (md_pair *pair = request->routed; pair < request->routed + request->host_count; pair++)
        if (is_read_early(request, pair)) {
            size_t axes = pair->axis_count * sizeof(md_axis);
            if (axes)
                pair->axes = memcpy(room, pair->axes, axes);
            md_set_source_aside(pair, (uintptr_t)room + axes, may_wait);
            room += room_for(pair);
        }
}

static void copy_on_host(md_copy_request *request, bool may_wait)
{
    md_pair *pairs = request->routed;
    if (request->reads_written && is_one_row(request)) {
        memmove((void *)md_block_address(&pairs->dst, 0), (void *)md_block_address(&pairs->src, 0),
                pairs->length);
        return;
    }
    if (request->reads_written)
        read_early(request, may_wait);
    md_copy_on_host(pairs, request->host_count, may_wait);
}

/* The job that has the workers may be queued behind this very call, so it must not wait for them.
 */
static void on_stream(void *request) { copy_on_host(request, false); }

static int without_cuda(const md_pair *pairs, uint64_t count, md_copy_request *request)
{
    if (!(request->routed = malloc(count * sizeof *pairs)))
        return MD_NO_MEMORY;
    for (uint64_t i = 0; i < count; i++)
        if (pairs[i].count)
            request->routed[request->routed_count++] = pairs[i];
    request->host_count = request->routed_count;
    request->paths = MD_MEMMOVE;
    if (request->reads_written && !is_one_row(request) && allocate_aside(request))
        return MD_NO_MEMORY;
    md_range_begin(request);
    copy_on_host(request, true);
    md_range_end();
    return 0;
}

/* Pairs that involve a stream. */

/* Reads the small pageable sources of a queued copy into a slot, and queues them from there. */
static int queue_from_slot(const md_copier *self, uintptr_t address)
{
    const md_copy_request *request = self->request;
    md_pair pairs[MD_MOST_IN_GROUP];
    md_box box;
    unsigned count = 0;
    int status = 0;
    for (uint64_t i = 0; i <= request->routed_count && !status; i++) {
        bool last = i == request->routed_count;
        if (!last && request->routed[i].path != MD_SET_ASIDE)
            continue;
        if (!last) {
            md_pair *pair = md_box_of(&request->routed[i], &box);
            md_set_source_aside(pair, address, false);
            md_pair_simplify(pair, true);
            address += md_pair_bytes(pair) + -md_pair_bytes(pair) % 64;
            pair->path = 0;
            pairs[count++] = *pair;
        }
        /* A pair's axes are in `box`, so one that has any is queued before the next is made. */
        if (last || box.pair.axis_count || count == MD_MOST_IN_GROUP) {
            md_route_on_gpu(self, pairs, count);
            status = md_queue(self, pairs, count, NULL);
            count = 0;
        }
    }
    return status;
}

/* Runs the pairs that need this thread, once the stream's earlier work is done. */
static int copy_pageable(const md_copier *self)
{
    md_copy_request *request = self->request;
    bool on_host = request->host_count && !self->pinned_on_host, staged = false;
    int status = 0;
    /* The driver may read pageable memory at once, whatever is queued before it. */
    if (request->queued && request->paths & MD_DRIVER_STAGED)
        status = md_cuda.stream_finish(self->stream);
    for (md_pair *pair = request->routed; pair < request->routed + request->routed_count && !status;
         pair++) {
        if (pair->path == MD_DRIVER_STAGED)
            status = md_queue_on_engines(self, pair);
        /* Another thread has pinned the start of this memory since it was located. */
        if (status == MD_CUDA_INVALID_VALUE) {
            request->paths |= pair->path = MD_STAGED;
            status = 0;
        }
        staged |= pair->path == MD_STAGED;
    }
    if (status || !(staged || on_host) || (status = md_cuda.stream_finish(self->stream)))
        return status;
    if (on_host)
        copy_on_host(request, true);
    return (status = md_stage(self, true)) ? status : md_stage(self, false);
}

static void mark_gone(void *request) { ((md_copy_request *)request)->graph_gone = true; }

/* Has the graph that is being captured tell the request when it, and all made from it, are gone. */
static int tie_to_graph(const md_copier *self)
{
    md_handle graph, object;
    int capturing;
    int status = md_cuda.capture_info(self->stream, &capturing, NULL, &graph, NULL, NULL);
    if (status || (status = md_cuda.object_create(&object, self->request, mark_gone, 1,
                                                  MD_CUDA_NO_DESTRUCTOR_SYNC)))
        return status;
    if (!(status = md_cuda.graph_retain(graph, object, 1, MD_CUDA_OBJECT_MOVE)))
        self->request->graph_gone = false;
    return status;
}

/* Takes what the routed pairs need before any of them is queued, so that a refusal waits for
 * nothing. `slot` gets the address for the sources that are read into a slot. */
static int get_ready(md_copier *self, uintptr_t *slot)
{
    md_copy_request *request = self->request;
    bool waits = request->paths & (MD_STAGED | MD_DRIVER_STAGED) ||
                 (request->host_count && !self->pinned_on_host);
    int status = 0;
    if (request->gpu_dst.kind || request->gpu_src.kind)
        status = request->paths != MD_KERNEL ? MD_NEEDS_KERNEL
                                             : md_fault_take(request->state, &request->fault);
    if (!status && request->captured)
        status = waits || request->reads_written ? MD_NEEDS_PINNED : tie_to_graph(self);
    if (!status && (self->aside_bytes || (request->reads_written && !is_one_row(request))))
        status = allocate_aside(request);
    if (!status && request->queued && !request->captured)
        status = md_event_take(request->state, &request->event);
    if (!status && self->slot_bytes)
        status = md_slot_share(request, self->slot_bytes, slot);
    /* With no room in the pool, those sources wait for the stream as large ones do. */
    for (uint64_t i = 0; self->slot_bytes && !*slot && i < request->routed_count; i++)
        if (request->routed[i].path == MD_SET_ASIDE)
            request->routed[i].path = MD_STAGED;
    return status;
}

static int run(md_copier *self, uintptr_t slot)
{
    md_copy_request *request = self->request;
    if (self->aside_bytes)
        read_early(request, false);
    int status = md_queue(self, request->routed, request->routed_count, md_relay);
    if (!status && slot)
        status = queue_from_slot(self, slot);
    /* The driver's own copy between two pinned ranges would block the caller. */
    if (!status && request->host_count && self->pinned_on_host)
        status = md_cuda.host_function(self->stream, on_stream, request);
    if (!status && request->paths & (MD_MEMMOVE | MD_STAGED | MD_DRIVER_STAGED))
        status = copy_pageable(self);
    if (!status && request->event)
        status = md_cuda.event_record(request->event, self->stream);
    if (!request->captured && (status || !request->queued)) {
        int finished = md_cuda.stream_finish(self->stream);
        status = status ? status : finished;
    }
    return status;
}

/* Enters a stream's context. A default stream belongs to `device`, or to the GPU at an address. */
static int enter(md_handle stream, uintptr_t device_address, int device, md_scope *scope,
                 bool *capturing)
{
    md_pointer found = {0};
    md_handle context = NULL;
    int status = (uintptr_t)stream > MD_CUDA_PER_THREAD_STREAM
                     ? md_cuda.stream_context(stream, &context)
                 : device_address ? md_cuda_pointer(device_address, &found)
                                  : 0;
    if (status || (status = md_cuda_enter(found.on_device ? found.device : device,
                                          context ? context : (md_handle)found.context, scope)))
        return status;
    int state = 0;
    status = md_cuda.stream_capturing(stream, &state);
    if (status || (state && !capturing))
        md_cuda_leave(scope);
    if (capturing)
        *capturing = state;
    return (state && !capturing) || status == MD_CUDA_CAPTURE_IMPLICIT ? MD_CAPTURING : status;
}

int md_stream_finish(uintptr_t stream, uintptr_t device_address)
{
    md_scope scope;
    int status = enter((md_handle)stream, device_address, -1, &scope, NULL);
    if (status)
        return status;
    status = md_cuda.stream_finish((md_handle)stream);
    md_cuda_leave(&scope);
    return status;
}

void md_copy_prepare(uintptr_t device_address)
{
    md_pointer found;
    md_scope scope;
    md_context_state *state;
    if (md_cuda_pointer(device_address, &found) || !found.on_device ||
        md_cuda_enter(found.device, (md_handle)found.context, &scope))
        return;
    if (!md_context_state_find(scope.context, &state))
        md_kernels_available(state);
    md_cuda_leave(&scope);
}

/* Between host buffers CUDA matters only if one is pinned, so that a stream may be using it. */
static bool involves_cuda(const md_pair *pairs, uint64_t count, const md_copy_request *request)
{
    md_pointer dst, src;
    if (request->queued || request->device_address || request->stream)
        return true;
    for (uint64_t i = 0; i < count && md_cuda_running(); i++)
        if (!md_cuda_pointer(pairs[i].dst.base, &dst) &&
            !md_cuda_pointer(pairs[i].src.base, &src) && (dst.known || src.known))
            return true;
    return false;
}

/* Each pair goes on its own GPU, whose memory another's engines and kernel may not reach. */
static int copy_apart(const md_pair *pairs, uint64_t count, md_copy_request *request)
{
    int status = md_stream_finish(request->stream, request->device_address);
    md_copy_request own = *request;
    own.stream = 0;
    for (const md_pair *pair = pairs; pair < pairs + count && !status; pair++) {
        own.device_address = !pair->src.host   ? pair->src.base
                             : !pair->dst.host ? pair->dst.base
                                               : 0;
        status = md_copy(pair, 1, &own);
        request->paths |= own.paths;
    }
    request->staging = own.staging;
    md_copy_request_free(&own);
    return status;
}

int md_copy(const md_pair *pairs, uint64_t count, md_copy_request *request)
{
    md_copy_request_free(request);
    request->paths = 0;
    request->graph_gone = true;
    if (request->several_gpus && !request->queued && count > 1)
        return copy_apart(pairs, count, request);
    if (!involves_cuda(pairs, count, request))
        return without_cuda(pairs, count, request);
    md_copier self = {.request = request, .stream = (md_handle)request->stream};
    uintptr_t slot = 0;
    int status = enter(self.stream, request->device_address, request->device, &self.scope,
                       request->may_capture && request->queued ? &request->captured : NULL);
    if (status)
        return status;
    if (!(status = md_context_state_find(self.scope.context, &request->state)) &&
        !(status = md_route(&self, pairs, count)) && !(status = get_ready(&self, &slot))) {
        md_range_begin(request);
        status = run(&self, slot);
        md_range_end();
    }
    md_cuda_leave(&self.scope);
    /* Only the host's pairs are read again. The next copy gets this memory while it is cached. */
    if (!request->host_count) {
        free(request->routed);
        request->routed = NULL;
    }
    return status;
}

int md_copy_request_poll(const md_copy_request *request)
{
    md_scope scope;
    int status = request->event ? md_cuda_enter(-1, request->state->context, &scope) : 0;
    if (request->event && !status) {
        /* The events of a context that was reset are gone, though its handle may be in use again.
         */
        unsigned long long id;
        if (!(status = md_cuda.context_id(scope.context, &id)))
            status = id == request->state->id ? md_cuda.event_query(request->event)
                                              : MD_CUDA_CONTEXT_IS_DESTROYED;
        md_cuda_leave(&scope);
    }
    /* A captured copy has no event to show that its word has not gone with the context. */
    return !status && request->fault && !request->captured && *request->fault ? MD_BAD_INDEX
                                                                              : status;
}

void md_copy_request_free(md_copy_request *request)
{
    if (request->event)
        md_spare_return(&request->state->events, (uintptr_t)request->event);
    if (request->fault)
        md_spare_return(&request->state->faults, (uintptr_t)request->fault);
    if (request->slot)
        md_slot_return(request->slot);
    free(request->routed);
    free(request->aside);
    memset(&request->state, 0, sizeof *request - offsetof(md_copy_request, state));
}
