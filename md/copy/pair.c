/* The geometry of a pair: merging its axes, cutting it into boxes, and walking its rows. */
#include "pair.h"

#include <string.h>

enum { LINE = 64 };

/* A stride of 0, which repeats a source, sorts last. */
static uint64_t rank(const md_axis *axis, bool by_dst)
{
    return (uint64_t)md_stride(axis, by_dst) - 1;
}

void md_pair_simplify(md_pair *pair, bool by_dst)
{
    md_axis *axes = pair->axes;
    unsigned sorted = 0, kept = 0;
    for (unsigned i = 0; i < pair->axis_count; i++) {
        md_axis axis = axes[i];
        if (axis.size == 1)
            continue;
        if (md_stride(&axis, by_dst) < 0) {
            pair->dst.base += (axis.size - 1) * (uint64_t)axis.dst;
            pair->src.base += (axis.size - 1) * (uint64_t)axis.src;
            axis = (md_axis){axis.size, -axis.dst, -axis.src};
        }
        unsigned place = sorted++;
        for (; place && rank(&axes[place - 1], by_dst) > rank(&axis, by_dst); place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    for (unsigned i = 0; i < sorted; i++) {
        md_axis row = {pair->length, 1, 1}, *below = kept ? &axes[kept - 1] : &row;
        bool continues = (uint64_t)axes[i].dst == below->size * (uint64_t)below->dst &&
                         (uint64_t)axes[i].src == below->size * (uint64_t)below->src;
        if (continues)
            *(kept ? &below->size : &pair->length) *= axes[i].size;
        else
            axes[kept++] = axes[i];
    }
    pair->axis_count = kept;
}

bool md_overlaps_itself(const md_pair *pair)
{
    uint64_t reach = pair->length;
    for (unsigned i = 0; i < pair->axis_count; i++) {
        if ((uint64_t)pair->axes[i].dst < reach)
            return true;
        reach += (pair->axes[i].size - 1) * (uint64_t)pair->axes[i].dst;
    }
    return false;
}

void md_side_range(const md_pair *pair, bool dst, uintptr_t *start, uintptr_t *end)
{
    const md_side *side = md_side_of(pair, dst);
    uintptr_t first = md_block_address(side, 0), last = md_block_address(side, pair->count - 1);
    *start = md_min(first, last);
    *end = md_max(first, last);
    for (uint64_t i = 1; side->blocks && i + 1 < pair->count; i++) {
        *start = md_min(*start, md_block_address(side, i));
        *end = md_max(*end, md_block_address(side, i));
    }
    for (unsigned i = 0; i < pair->axis_count; i++) {
        int64_t stride = md_stride(&pair->axes[i], dst);
        *(stride < 0 ? start : end) += (pair->axes[i].size - 1) * (uint64_t)stride;
    }
    *end += pair->length;
}

md_pair *md_box_of(const md_pair *pair, md_box *box)
{
    box->pair = *pair;
    box->pair.axes = box->axes;
    for (unsigned i = 0; i < pair->axis_count; i++)
        box->axes[i] = pair->axes[i];
    return &box->pair;
}

void md_pack_side(md_pair *pair, bool dst, uintptr_t address)
{
    int64_t stride = (int64_t)pair->length;
    for (unsigned i = 0; i < pair->axis_count; i++) {
        *(dst ? &pair->axes[i].dst : &pair->axes[i].src) = stride;
        stride *= (int64_t)pair->axes[i].size;
    }
    *(dst ? &pair->dst : &pair->src) = (md_side){.base = address,
                                                 .step = stride,
                                                 .host = true,
                                                 .located = true,
                                                 .known = true,
                                                 .mapped = true,
                                                 .undivided = true,
                                                 .device = -1};
}

unsigned md_transposed_axis(const md_pair *pair)
{
    if (pair->axis_count < 2 || pair->length >= LINE)
        return 0;
    /* The side that jumps along the first axis is the one that would waste its cache lines. */
    bool dst = md_magnitude(pair->axes[0].dst) > md_magnitude(pair->axes[0].src);
    uint64_t smallest = md_min(md_magnitude(md_stride(&pair->axes[0], dst)), LINE);
    unsigned found = 0;
    for (unsigned i = 1; i < pair->axis_count; i++) {
        uint64_t stride = md_magnitude(md_stride(&pair->axes[i], dst));
        if (stride && stride < smallest) {
            smallest = stride;
            found = i;
        }
    }
    return found;
}

/* A pair's size along a row (dimension 0), along each axis, and in blocks. */
static uint64_t size_along(const md_pair *pair, unsigned dimension)
{
    return !dimension                     ? pair->length
           : dimension > pair->axis_count ? pair->count
                                          : pair->axes[dimension - 1].size;
}

static uint64_t parts_of(uint64_t size, uint64_t part)
{
    return size == part ? 1 : (size + part - 1) / part;
}

void md_grid_of(const md_pair *pair, uint64_t bytes, uint64_t run, md_grid *grid)
{
    unsigned transposed = md_transposed_axis(pair);
    uint64_t reserved = transposed ? md_min(pair->axes[transposed].size, run / pair->length) : 1;
    uint64_t room = bytes / reserved;
    grid->boxes = 1;
    for (unsigned i = 0; i < pair->axis_count + 2; i++) {
        room *= transposed && i == transposed + 1 ? reserved : 1;
        grid->sizes[i] = md_min(size_along(pair, i), room);
        room /= grid->sizes[i];
        grid->boxes *= parts_of(size_along(pair, i), grid->sizes[i]);
    }
}

static void skip_blocks(md_side *side, uint64_t count)
{
    if (side->blocks)
        side->blocks += count;
    else
        side->base += count * (uint64_t)side->step;
}

md_pair *md_cut_box(const md_pair *whole, const md_grid *grid, uint64_t number, md_box *box)
{
    md_pair *pair = md_box_of(whole, box);
    for (unsigned i = 0; grid->boxes > 1 && i < pair->axis_count + 2; i++) {
        uint64_t parts = parts_of(size_along(whole, i), grid->sizes[i]);
        uint64_t first = number % parts * grid->sizes[i];
        uint64_t size = md_min(grid->sizes[i], size_along(whole, i) - first);
        number /= parts;
        if (i > pair->axis_count) {
            skip_blocks(&pair->dst, first);
            skip_blocks(&pair->src, first);
            pair->count = size;
        } else {
            pair->dst.base += first * (i ? (uint64_t)pair->axes[i - 1].dst : 1);
            pair->src.base += first * (i ? (uint64_t)pair->axes[i - 1].src : 1);
            *(i ? &pair->axes[i - 1].size : &pair->length) = size;
        }
    }
    return pair;
}

static int walk(const md_axis *axes, unsigned count, uintptr_t dst, uintptr_t src,
                md_row_visitor *visit, void *argument)
{
    if (!count--)
        return visit(dst, src, argument);
    int status = 0;
    for (uint64_t i = 0; i < axes[count].size && !status; i++)
        status = walk(axes, count, dst + i * (uint64_t)axes[count].dst,
                      src + i * (uint64_t)axes[count].src, visit, argument);
    return status;
}

int md_walk_rows(const md_pair *pair, unsigned first_axis, md_row_visitor *visit, void *argument)
{
    int status = 0;
    for (uint64_t i = 0; i < pair->count && !status; i++)
        status =
            walk(first_axis ? pair->axes + first_axis : pair->axes, pair->axis_count - first_axis,
                 md_block_address(&pair->dst, i), md_block_address(&pair->src, i), visit, argument);
    return status;
}
