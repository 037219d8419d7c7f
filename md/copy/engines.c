/* Queueing a pair on the GPU's copy engines: as runs of bytes, or as planes of rows. */
#include "engine.h"

enum {
    SHORTEST_ROW = 256, /* an engine moves a plane of such rows at nearly the link's rate */
    LONGEST_PITCH = INT32_MAX,
    ALIGNING_FLOOR = 16 << 20, /* a download this long repays a call to reach a boundary */
    BOUNDARY = 4096,
};

typedef struct {
    const md_copier *copier;
    const md_pair *pair;
    uintptr_t dst, src; /* the run that is being collected */
    uint64_t length;
} runs;

/* Whether the innermost axis can go to an engine as one two-dimensional copy. */
static bool has_planes(const md_pair *pair)
{
    if (!pair->axis_count || pair->dst.host == pair->src.host ||
        !(pair->dst.undivided && pair->src.undivided))
        return false;
    int64_t least = (int64_t)pair->length;
    md_axis axis = pair->axes[0];
    return least <= axis.dst && axis.dst <= LONGEST_PITCH && least <= axis.src &&
           axis.src <= LONGEST_PITCH;
}

bool md_suits_engines(const md_pair *pair)
{
    uint64_t allowed = 1 + md_pair_bytes(pair) / MD_ENGINE_RUN;
    if (pair->axis_count) {
        bool planes = pair->length >= SHORTEST_ROW && has_planes(pair);
        return md_pair_bytes(pair) / pair->length / (planes ? pair->axes[0].size : 1) <= allowed;
    }
    for (uint64_t i = 1; i < pair->count; i++)
        if ((md_block_address(&pair->dst, i) !=
                 md_block_address(&pair->dst, i - 1) + pair->length ||
             md_block_address(&pair->src, i) !=
                 md_block_address(&pair->src, i - 1) + pair->length) &&
            !--allowed)
            return false;
    return true;
}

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
static int issue(const md_copier *self, uintptr_t dst, uintptr_t src, uint64_t length)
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

static int queue_run(runs *run)
{
    const md_pair *pair = run->pair;
    const md_side *host = pair->dst.host ? &pair->dst : &pair->src;
    int status = 0;
    while (run->length && !status) {
        uintptr_t address = pair->dst.host ? run->dst : run->src;
        uint64_t step = run->length;
        md_pointer pin;
        /* The driver refuses a copy that starts in a pin and runs past its end. */
        if (host->host && host->known && !host->undivided && !md_cuda_pointer(address, &pin) &&
            pin.known)
            step = md_min(pin.end - address, step);
        /* The link slows when its writes straddle cache lines, so the head goes apart. */
        if (pair->dst.host && step >= ALIGNING_FLOOR && address % BOUNDARY)
            step = -address % BOUNDARY;
        status = issue(run->copier, run->dst, run->src, step);
        run->dst += step;
        run->src += step;
        run->length -= step;
    }
    return status;
}

static int add_row(uintptr_t dst, uintptr_t src, void *argument)
{
    runs *run = argument;
    int status = 0;
    if (dst != run->dst + run->length || src != run->src + run->length) {
        status = queue_run(run);
        run->dst = dst;
        run->src = src;
    }
    run->length += run->pair->length;
    return status;
}

static int queue_plane(uintptr_t dst, uintptr_t src, void *argument)
{
    const runs *run = argument;
    md_axis axis = run->pair->axes[0];
    md_copy_2d plane = {
        .src = {.type = MD_CUDA_UNIFIED, .address = src, .pitch = (size_t)axis.src},
        .dst = {.type = MD_CUDA_UNIFIED, .address = dst, .pitch = (size_t)axis.dst},
        .width = run->pair->length,
        .height = axis.size,
    };
    return md_cuda.copy_2d(&plane, run->copier->stream);
}

int md_queue_on_engines(const md_copier *self, const md_pair *pair)
{
    runs run = {self, pair, 0, 0, 0};
    if (has_planes(pair))
        return md_walk_rows(pair, 1, queue_plane, &run);
    int status = md_walk_rows(pair, 0, add_row, &run);
    return status ? status : queue_run(&run);
}
