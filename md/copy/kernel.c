/* Queueing pairs that the GPU can reach, with as many of them as fit in each launch of a kernel. */
#include "engine.h"

#include <string.h>

enum {
    SHORTEST_TILED_ROW = 256,
    /* Thread blocks of MD_MOST_THREADS threads. These few keep the link nearly full, and the other
     * multiprocessors stay with the program. */
    BLOCKS_OVER_LINK = 3,
    BLOCKS_SPARING = 8,
    MOST_BLOCKS_OVER_LINK = 32,
    /* Within the GPU a copy is over soonest on all of it. */
    THREADS_WITHIN_GPU = 256,
    BLOCKS_WITHIN_GPU = 2048,
    /* Shared memory for more warps than this would need the driver's permission. */
    THREADS_WITH_SCRATCH = 256,
};

/* A launch as it is put together. */
typedef struct {
    md_launch launch;
    uint64_t bytes;
    uint64_t skew; /* its low bits are set if any row's two sides differ in their alignment */
    int blocks;    /* the budget of thread blocks for full tiles, or 0 for no limit */
} draft;

static int budget_of(const md_pair *pair, bool sparing)
{
    return pair->src.host || pair->dst.host ? BLOCKS_OVER_LINK : sparing ? BLOCKS_SPARING : 0;
}

static int launch(const md_copier *self, draft *next)
{
    const md_context_state *state = self->request->state;
    uint64_t pieces = next->launch.pieces;
    bool tiled = next->launch.piece == MD_TILE, scratch = tiled && next->skew % MD_VECTOR;
    unsigned threads = scratch        ? THREADS_WITH_SCRATCH
                       : next->blocks ? MD_MOST_THREADS
                                      : THREADS_WITHIN_GPU;
    uint64_t at_once = tiled ? threads / MD_WARP : threads, limit = BLOCKS_WITHIN_GPU;
    if (next->blocks) {
        /* Shorter pieces need more threads to keep as many bytes in flight. */
        uint64_t in_flight = (uint64_t)next->blocks * MD_MOST_THREADS / MD_WARP * MD_TILE;
        uint64_t each = at_once * md_max(next->bytes / pieces, 1);
        limit = md_min((in_flight + each / 2) / each, MOST_BLOCKS_OVER_LINK);
    }
    void *arguments[] = {&next->launch};
    return md_cuda.launch(tiled ? state->tiles : state->units,
                          (unsigned)md_min((pieces + at_once - 1) / at_once, limit), 1, 1, threads,
                          1, 1, scratch ? threads / MD_WARP * MD_SCRATCH : 0, self->stream,
                          arguments, NULL);
}

static md_launch_side side_of(const md_side *side, const md_launch_side *on_gpu, uint64_t first)
{
    md_launch_side result = {
        .limit = UINT64_MAX, .indices = first, .kind = side->blocks ? MD_INLINE : MD_COUNTING};
    if (on_gpu->kind) {
        result = *on_gpu;
        result.indices += first * (uint64_t)on_gpu->stride;
    }
    result.step = side->step;
    return result;
}

/* An index that does not fit a launch's 32 bits can only be one of a buffer with very small blocks.
 */
static bool fits_inline(const md_side *side, uint64_t i)
{
    return !side->blocks || side->blocks[i] < MD_INLINE_PAD;
}

/* Launches on one block, whose indices on the host are folded into its addresses. */
static int launch_far_block(const md_copier *self, draft next, const md_pair *pair, uint64_t block)
{
    md_launch *one = &next.launch;
    for (int dst = 0; dst < 2; dst++) {
        const md_side *side = md_side_of(pair, dst);
        md_launch_side *own = dst ? &one->dst : &one->src;
        if (side->blocks && side->blocks[block] < 0)
            return 0;
        if (side->blocks)
            *own = (md_launch_side){side->step, UINT64_MAX,  (uint64_t)side->blocks[block],
                                    0,          MD_COUNTING, 0};
    }
    return launch(self, &next);
}

int md_launch_group(const md_copier *self, const md_pair *group, unsigned count, bool sparing)
{
    const md_copy_request *request = self->request;
    draft next;
    md_launch *made = &next.launch;
    memset(made, 0, offsetof(md_launch, words));
    uint64_t *word = made->words, rows = count, alignment = group->length | MD_VECTOR;
    /* The threads' order follows the host's side, so that they cross the link in whole lines. */
    md_box box;
    const md_pair *ordered = md_box_of(group, &box);
    md_pair_simplify(&box.pair, !group->src.host);
    alignment |= (uint64_t)(group->dst.step | group->src.step);
    next.skew = (uint64_t)(group->dst.step | group->src.step);
    for (unsigned i = 0; i < ordered->axis_count; i++) {
        md_axis axis = ordered->axes[i];
        *word++ = axis.size;
        *word++ = (uint64_t)axis.dst;
        *word++ = (uint64_t)axis.src;
        rows *= axis.size;
        alignment |= (uint64_t)(axis.dst | axis.src);
        next.skew |= (uint64_t)(axis.dst ^ axis.src);
    }
    for (unsigned i = 0; i < count; i++) {
        uint64_t dst = *word++ = group[i].dst.base + ordered->dst.base - group->dst.base;
        uint64_t src = *word++ = group[i].src.base + ordered->src.base - group->src.base;
        alignment |= dst | src;
        next.skew |= dst ^ src;
    }
    made->length = ordered->length;
    made->piece = made->length >= SHORTEST_TILED_ROW ? MD_TILE : alignment & -alignment;
    made->row_pieces = (made->length + made->piece - 1) / made->piece;
    made->buffers = count;
    made->axis_count = ordered->axis_count;
    made->paced = group->dst.host;
    made->pad = request->pad;
    made->has_pad = request->has_pad;
    made->fault = (uintptr_t)request->fault;
    next.blocks = budget_of(group, sparing);

    const md_side *dst = &group->dst, *src = &group->src;
    uint64_t room =
        dst->blocks || src->blocks ? (uint64_t)(made->words + MD_LAUNCH_WORDS - word) : UINT64_MAX;
    int status = 0;
    for (uint64_t first = 0, blocks; first < group->count && !status; first += md_max(blocks, 1)) {
        blocks = md_min(group->count - first, room);
        for (uint64_t i = 0; room != UINT64_MAX && i < blocks; i++) {
            if (!fits_inline(dst, first + i) || !fits_inline(src, first + i))
                blocks = i;
            else
                word[i] = (dst->blocks ? (uint32_t)dst->blocks[first + i] : 0) |
                          (src->blocks ? (uint64_t)src->blocks[first + i] << 32 : 0);
        }
        made->dst = side_of(dst, &request->gpu_dst, first);
        made->src = side_of(src, &request->gpu_src, first);
        made->pieces = md_max(blocks, 1) * rows * made->row_pieces;
        next.bytes = md_max(blocks, 1) * rows * made->length;
        status = blocks ? launch(self, &next) : launch_far_block(self, next, group, first);
    }
    return status;
}

static int flush_list(const md_copier *self, draft *list)
{
    int status = list->launch.buffers ? launch(self, list) : 0;
    list->launch.buffers = 0;
    return status;
}

static int add_to_list(const md_copier *self, draft *list, const md_pair *pair)
{
    md_launch *made = &list->launch;
    bool full = 3 * made->buffers + 3 > MD_LAUNCH_WORDS;
    bool alike = list->blocks == budget_of(pair, false) && made->paced == pair->dst.host;
    int status = full || !alike ? flush_list(self, list) : 0;
    if (!made->buffers) {
        memset(made, 0, offsetof(md_launch, words));
        made->piece = MD_TILE;
        made->paced = pair->dst.host;
        list->bytes = list->skew = 0;
        list->blocks = budget_of(pair, false);
    }
    uint64_t *words = made->words + 3 * made->buffers++;
    words[0] = md_block_address(&pair->dst, 0);
    words[1] = md_block_address(&pair->src, 0);
    words[2] = pair->length;
    made->pieces += (pair->length + MD_TILE - 1) / MD_TILE;
    list->bytes += pair->length;
    list->skew |= words[0] ^ words[1];
    return status;
}

static bool joins_group(const md_pair *first, const md_pair *pair)
{
    return pair->path == MD_KERNEL && pair->dst.host == first->dst.host &&
           pair->src.host == first->src.host && md_same_grid(first, pair);
}

int md_queue(const md_copier *self, const md_pair *pairs, uint64_t count, md_relay_function *relay)
{
    bool indexed_on_gpu = self->request->gpu_dst.kind || self->request->gpu_src.kind;
    draft list;
    list.launch.buffers = list.launch.paced = 0;
    list.blocks = 0;
    int status = 0;
    for (const md_pair *pair = pairs, *end = pairs + count; pair < end && !status; pair++) {
        if (pair->path == MD_DIRECT) {
            status = md_queue_on_engines(self, pair);
        } else if (pair->path == MD_KERNEL && md_is_flat(pair) && !indexed_on_gpu) {
            status = add_to_list(self, &list, pair);
        } else if (pair->path == MD_KERNEL) {
            unsigned size = 1;
            bool done = false;
            while (pair + size < end && size < MD_MOST_IN_GROUP && joins_group(pair, pair + size))
                size++;
            if (relay && !indexed_on_gpu)
                status = relay(self, pair, size, &done);
            if (!status && !done)
                status = md_launch_group(self, pair, size, false);
            pair += size - 1;
        }
    }
    return status ? status : flush_list(self, &list);
}
