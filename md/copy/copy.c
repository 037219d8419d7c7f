/* Chooses the path of each pair of buffers (kernel, CPU or copy engine), and keeps the stream's
 * order on every path. */
#include "copy.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIPELINE_FLOOR = 1 << 20,  /* below this the driver's own staging is as quick */
    ENGINE_RUN = 2 << 20,      /* from this length on, a call for each run costs next to nothing */
    ALIGNING_FLOOR = 16 << 20, /* a download this long repays a call to reach a boundary */
    BOUNDARY = 4096,
};

typedef struct {
    md_copy_request *request;
    md_handle stream;
    md_scope scope;
    md_context_state *state;
    md_descriptors *batch; /* the descriptor buffer that is being filled */
    uint64_t batched, length;
    bool over_link;
} copier;

void md_copy_configure(const char *kernel, unsigned threads)
{
    const char *none = NULL;
    char *kept = strdup(kernel);
    if (!atomic_compare_exchange_strong(&md_kernel_text, &none, kept))
        free(kept);
    md_thread_limit = (unsigned)md_min(threads, MD_MAX_THREADS);
}

static int need_state(copier *self)
{
    return self->state ? 0 : md_context_state_find(self->scope.context, &self->state);
}

/* The kernel. */

static int launch_batch(copier *self, int status)
{
    md_descriptors *batch = self->batch;
    if (!batch)
        return status;
    self->batch = NULL;
    if (!status)
        status = md_kernel_launch(self->state, batch->items, self->batched, self->length,
                                  self->over_link, self->stream);
    int returned = md_descriptors_return(self->state, batch, self->stream);
    return status ? status : returned;
}

static int by_kernel(copier *self, const md_pair *pair)
{
    bool over_link = pair->dst.host || pair->src.host;
    self->request->paths |= MD_KERNEL;
    for (uint64_t i = 0; i < pair->count;) {
        int status = 0;
        if (self->batched == MD_MAX_DESCRIPTORS || self->length != pair->length ||
            self->over_link != over_link)
            status = launch_batch(self, 0);
        if (!status && !self->batch) {
            status = md_descriptors_take(self->state, &self->batch);
            self->request->staging = 1 << 20;
            self->batched = 0;
        }
        if (status)
            return status;
        self->length = pair->length;
        self->over_link = over_link;
        for (; i < pair->count && self->batched < MD_MAX_DESCRIPTORS; i++)
            self->batch->items[self->batched++] =
                (md_item){md_block_address(&pair->dst, i), md_block_address(&pair->src, i)};
    }
    return 0;
}

/* Whether all of a side is pinned host memory or on a GPU, and whether our kernel reaches it. */
typedef struct {
    bool pinned, reachable;
} placement;

static placement locate(const copier *self, const md_pair *pair, const md_side *side)
{
    uintptr_t start, end;
    md_pointer found;
    bool reachable = true;
    md_side_range(pair, side, &start, &end);
    for (; start < end; start = found.end) {
        if (md_cuda_pointer(start, &found) || !found.known ||
            (found.read_only && side == &pair->dst))
            return (placement){!side->host, false};
        reachable &= found.mapped_at == start;
        if (found.on_device && !found.managed)
            reachable &= found.device == self->scope.device &&
                         (!found.context || found.context == (uintptr_t)self->scope.context);
    }
    return (placement){true, reachable};
}

/* The CPU. */

static int by_pipeline(copier *self, const md_pair *pair, bool kernel)
{
    int status = need_state(self);
    if (!status)
        status = md_cuda.stream_finish(self->stream);
    self->request->paths |= MD_STAGED;
    return status ? status
                  : md_stage(pair, self->state, self->scope.context, kernel, self->request);
}

static void run_on_host(void *pair)
{
    /* Do not wait for the workers: the job that has them may be waiting for this very callback. */
    md_copy_on_host(pair, false);
    free(pair);
}

static int by_cpu(copier *self, const md_pair *pair)
{
    self->request->paths |= MD_MEMMOVE;
    if (!self->request->queued || !locate(self, pair, &pair->dst).pinned ||
        !locate(self, pair, &pair->src).pinned) {
        int status = md_cuda.stream_finish(self->stream);
        if (!status)
            md_copy_on_host(pair, true);
        return status;
    }
    /* Queue the copy as a host function, because the driver's own copy between two pinned ranges
     * would block the caller. */
    size_t index_bytes = pair->dst.blocks || pair->src.blocks ? pair->count * sizeof(int64_t) : 0;
    md_pair *kept = malloc(sizeof *kept + 2 * index_bytes);
    if (!kept)
        return MD_NO_MEMORY;
    *kept = *pair;
    if (pair->dst.blocks)
        kept->dst.blocks = memcpy(kept + 1, pair->dst.blocks, index_bytes);
    if (pair->src.blocks)
        kept->src.blocks = memcpy((char *)(kept + 1) + index_bytes, pair->src.blocks, index_bytes);
    int status = md_cuda.host_function(self->stream, run_on_host, kept);
    if (status)
        free(kept);
    return status;
}

/* The copy engines. */

static int context_of(const md_pointer *memory, md_handle *context)
{
    md_scope scope;
    int status = md_cuda_enter(memory->device, (md_handle)memory->context, &scope);
    if (!status)
        md_cuda_leave(&scope);
    *context = scope.context;
    return status;
}

/* Without peer access, only the peer call reaches another GPU's VMM or pool memory. */
static int issue(const copier *self, uintptr_t dst, uintptr_t src, uint64_t length)
{
    md_pointer dst_memory, src_memory;
    if (!self->request->several_gpus || md_cuda_pointer(dst, &dst_memory) ||
        md_cuda_pointer(src, &src_memory) || !dst_memory.on_device || !src_memory.on_device ||
        dst_memory.managed || src_memory.managed || dst_memory.device == src_memory.device)
        return md_cuda.copy(dst, src, length, self->stream);
    md_handle dst_context, src_context;
    int status = context_of(&dst_memory, &dst_context);
    if (status || (status = context_of(&src_memory, &src_context)))
        return status;
    return md_cuda.copy_peer(dst, dst_context, src, src_context, length, self->stream);
}

/* Copies one run, in steps that end where a host pin ends. The driver refuses a copy that starts in
 * a pin and runs past its end. */
static int by_engine(copier *self, const md_pair *pair, uintptr_t dst, uintptr_t src,
                     uint64_t length)
{
    for (bool retried = false; length;) {
        uintptr_t host = pair->dst.host ? dst : pair->src.host ? src : 0;
        md_pointer found = {0};
        int status = host ? md_cuda_pointer(host, &found) : 0;
        bool pageable = host && !found.known, forbidden = found.read_only && pair->dst.host;
        uint64_t step = found.known ? md_min(found.end - host, length) : length;
        if (!status && (forbidden || retried || (pageable && step >= PIPELINE_FLOOR))) {
            md_pair rest = {
                {dst, 0, NULL, pair->dst.host}, {src, 0, NULL, pair->src.host}, step, 1};
            status = by_pipeline(self, &rest, false);
        } else if (!status) {
            /* The driver may read pageable memory at once, whatever is queued before it. */
            if (pageable && self->request->queued)
                status = md_cuda.stream_finish(self->stream);
            /* Copy the bytes up to the next boundary separately, because the link slows down when
             * its writes straddle cache lines. */
            if (pair->dst.host && step >= ALIGNING_FLOOR && host % BOUNDARY)
                step = -host % BOUNDARY;
            if (!status)
                status = issue(self, dst, src, step);
            /* Another thread has pinned or unpinned part of the range since we asked, so retry
             * through staging. */
            if (status == MD_CUDA_INVALID_VALUE && host) {
                retried = true;
                continue;
            }
            self->request->paths |= pageable ? MD_DRIVER_STAGED : MD_DIRECT;
        }
        if (status)
            return status;
        dst += step;
        src += step;
        length -= step;
    }
    return 0;
}

/* How many blocks from `first` on follow one another on both sides. */
static uint64_t run_from(const md_pair *pair, uint64_t first)
{
    uint64_t i = first + 1;
    while (i < pair->count &&
           md_block_address(&pair->dst, i) == md_block_address(&pair->dst, i - 1) + pair->length &&
           md_block_address(&pair->src, i) == md_block_address(&pair->src, i - 1) + pair->length)
        i++;
    return i - first;
}

static bool has_long_runs(const md_pair *pair)
{
    uint64_t allowed = 1 + pair->length * pair->count / ENGINE_RUN;
    for (uint64_t i = 0; i < pair->count; i += run_from(pair, i))
        if (!allowed--)
            return false;
    return true;
}

static int copy_pair(copier *self, const md_pair *pair)
{
    if (pair->dst.host && pair->src.host)
        return by_cpu(self, pair);
    bool scattered = !has_long_runs(pair);
    int status = scattered ? need_state(self) : 0;
    if (scattered && !status) {
        placement dst = locate(self, pair, &pair->dst), src = locate(self, pair, &pair->src);
        if (!dst.pinned || !src.pinned)
            return by_pipeline(
                self, pair, (dst.reachable || src.reachable) && md_kernel_available(self->state));
        if (dst.reachable && src.reachable && md_kernel_available(self->state))
            return by_kernel(self, pair);
    }
    for (uint64_t i = 0, run; i < pair->count && !status; i += run) {
        run = run_from(pair, i);
        status = by_engine(self, pair, md_block_address(&pair->dst, i),
                           md_block_address(&pair->src, i), run * pair->length);
    }
    return status;
}

/* Streams. */

/* Enters a stream's context. The default streams, 0 to 2, are taken to be those of the context that
 * owns `device_address`. */
static int enter(md_handle stream, uintptr_t device_address, md_scope *scope)
{
    md_pointer found = {0};
    md_handle context = NULL;
    int status = (uintptr_t)stream > MD_CUDA_PER_THREAD_STREAM
                     ? md_cuda.stream_context(stream, &context)
                 : device_address ? md_cuda_pointer(device_address, &found)
                                  : 0;
    if (status || (status = md_cuda_enter(found.on_device ? found.device : -1,
                                          context ? context : (md_handle)found.context, scope)))
        return status;
    int capturing = 0;
    status = md_cuda.stream_capturing(stream, &capturing);
    if (status || capturing)
        md_cuda_leave(scope);
    return capturing || status == MD_CUDA_CAPTURE_IMPLICIT ? MD_CAPTURING : status;
}

int md_stream_finish(uintptr_t stream, uintptr_t device_address)
{
    md_scope scope;
    int status = enter((md_handle)stream, device_address, &scope);
    if (status)
        return status;
    status = md_cuda.stream_finish((md_handle)stream);
    md_cuda_leave(&scope);
    return status;
}

static int mark_end(copier *self)
{
    md_handle event;
    int status = md_cuda.event_create(&event, MD_CUDA_NO_TIMING);
    if (status)
        return status;
    self->request->context = (uintptr_t)self->scope.context;
    self->request->event = (uintptr_t)event;
    return md_cuda.event_record(event, self->stream);
}

/* Whether a copy must be ordered with a stream. Between host buffers that is so only if one of them
 * is pinned, because a stream may then be using it. */
static bool involves_cuda(const md_pair *pairs, uint64_t count, const md_copy_request *request)
{
    md_pointer dst, src;
    if (request->queued || request->device_address)
        return true;
    for (uint64_t i = 0; i < count && md_cuda_running(); i++)
        if (!md_cuda_pointer(pairs[i].dst.base, &dst) &&
            !md_cuda_pointer(pairs[i].src.base, &src) && (dst.known || src.known))
            return true;
    return false;
}

/* Copies each pair on its own GPU, because one GPU's engines and kernel may not reach the memory of
 * another. */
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
    }
    request->paths = own.paths;
    request->staging = own.staging;
    return status;
}

int md_copy(const md_pair *pairs, uint64_t count, md_copy_request *request)
{
    if (request->several_gpus && !request->queued && count > 1)
        return copy_apart(pairs, count, request);
    if (!involves_cuda(pairs, count, request)) {
        for (uint64_t i = 0; i < count; i++)
            md_copy_on_host(&pairs[i], true);
        request->paths |= MD_MEMMOVE;
        return 0;
    }
    copier self = {.request = request, .stream = (md_handle)request->stream};
    int status = enter(self.stream, request->device_address, &self.scope);
    if (status)
        return status;
    for (uint64_t i = 0; i < count && !status; i++)
        status = copy_pair(&self, &pairs[i]);
    status = launch_batch(&self, status);
    if (!status && request->queued)
        status = mark_end(&self);
    if (status || !request->queued) {
        int finished = md_cuda.stream_finish(self.stream);
        status = status ? status : finished;
    }
    md_cuda_leave(&self.scope);
    return status;
}

int md_copy_request_poll(const md_copy_request *request, bool wait)
{
    md_scope scope;
    int status = md_cuda_enter(-1, (md_handle)request->context, &scope);
    if (status)
        return status;
    status = (wait ? md_cuda.event_finish : md_cuda.event_query)((md_handle)request->event);
    md_cuda_leave(&scope);
    return status;
}

void md_copy_request_free(md_copy_request *request)
{
    md_scope scope;
    if (request->event && md_cuda_running() &&
        !md_cuda_enter(-1, (md_handle)request->context, &scope)) {
        md_cuda.event_destroy((md_handle)request->event);
        md_cuda_leave(&scope);
    }
    request->event = 0;
}
