/* A pair: the one description of a copy between two buffers, from which every path works.
 *
 * A pair has `count` blocks. A block is a grid of rows, with one axis for each dimension that could
 * not be merged into another, and a row is `length` bytes that are adjacent on both sides. Nothing
 * is stored for a row. */
#pragma once

#include "launch.h"

#include "base/tree.h"

#include <stddef.h>
#include <string.h>

/* Every axis has at least two positions, and a destination has fewer than 2**64 bytes. */
enum { MD_MAX_AXES = 64 };

typedef struct {
    uintptr_t base;        /* the first row of block 0 */
    int64_t step;          /* bytes from one block to the next */
    const int64_t *blocks; /* the indices; NULL stands for 0, 1, 2 and so on */
    uint64_t limit;        /* how many blocks the buffer has */
    bool host;
    /* What the driver says of the memory, once `located` is set. */
    bool located;
    bool known;        /* all of it is pinned or on a GPU, and the GPU may use it as this side */
    bool mapped;       /* kernels see it at the same addresses */
    bool undivided;    /* it lies in one pin, allocation or VMM chunk */
    int device;        /* the only GPU whose kernels reach it, or -1 for all */
    uintptr_t context; /* the only context whose kernels reach it, or 0 */
    uint64_t id;       /* the buffer id of its lowest byte */
} md_side;

typedef struct {
    md_side dst, src;
    uint64_t length, count;
    md_axis *axes; /* innermost first */
    uint32_t axis_count;
    uint32_t leaf; /* the caller's number for the pair */
    unsigned path; /* one of the bits in copy.h, once it is chosen */
} md_pair;

/* A pair with room for axes of its own. */
typedef struct {
    md_pair pair;
    md_axis axes[MD_MAX_AXES];
} md_box;

/* How to cut a pair into boxes: a box's size along a row, along each axis, and in blocks. */
typedef struct {
    uint64_t sizes[MD_MAX_AXES + 2], boxes;
} md_grid;

static inline uint64_t md_magnitude(int64_t stride)
{
    return stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
}

static inline int64_t md_stride(const md_axis *axis, bool dst)
{
    return dst ? axis->dst : axis->src;
}

static inline const md_side *md_side_of(const md_pair *pair, bool dst)
{
    return dst ? &pair->dst : &pair->src;
}

static inline uintptr_t md_block_address(const md_side *side, uint64_t i)
{
    return side->base + (side->blocks ? (uint64_t)side->blocks[i] : i) * (uint64_t)side->step;
}

/* Whether a pair is one row. */
static inline bool md_is_flat(const md_pair *pair) { return pair->count == 1 && !pair->axis_count; }

static inline uint64_t md_block_bytes(const md_pair *pair)
{
    uint64_t bytes = pair->length;
    for (unsigned i = 0; i < pair->axis_count; i++)
        bytes *= pair->axes[i].size;
    return bytes;
}

static inline uint64_t md_pair_bytes(const md_pair *pair)
{
    return md_block_bytes(pair) * pair->count;
}

/* Orders the axes by the strides of the destination or of the source, makes those strides
 * positive, and merges every axis that continues the row or the axis below it on both sides. */
void md_pair_simplify(md_pair *pair, bool by_dst);
/* Whether two rows of a block's destination may share a byte. The axes must be in its order. */
bool md_overlaps_itself(const md_pair *pair);
/* Whether two pairs have the same rows and axes. Their addresses may differ. */
static inline bool md_same_grid(const md_pair *a, const md_pair *b)
{
    return a->length == b->length && a->count == b->count && a->axis_count == b->axis_count &&
           a->dst.step == b->dst.step && a->dst.blocks == b->dst.blocks &&
           a->src.step == b->src.step && a->src.blocks == b->src.blocks &&
           (!a->axis_count || !memcmp(a->axes, b->axes, a->axis_count * sizeof *a->axes));
}

/* Finds the lowest byte and the end of one side. */
void md_side_range(const md_pair *pair, bool dst, uintptr_t *start, uintptr_t *end);

/* Copies a pair into a box, and returns the copy. */
md_pair *md_box_of(const md_pair *pair, md_box *box);
/* Puts one side of a pair at `address`, in host memory with no gaps. */
void md_pack_side(md_pair *pair, bool dst, uintptr_t address);
/* Returns the axis above the first along which a side is nearly contiguous, if the pair is a
 * transposition; otherwise 0. */
unsigned md_transposed_axis(const md_pair *pair);
/* Plans boxes of at most `bytes`. In a transposition, a box is also about `run` bytes long in the
 * transposed direction, so that both sides touch whole cache lines. */
void md_grid_of(const md_pair *pair, uint64_t bytes, uint64_t run, md_grid *grid);
/* Makes `box` the box of that number, and returns its pair. */
md_pair *md_cut_box(const md_pair *pair, const md_grid *grid, uint64_t number, md_box *box);

/* Is called with the first row of a part of a pair. A result other than 0 ends the walk. */
typedef int md_row_visitor(uintptr_t dst, uintptr_t src, void *argument);
/* Visits every position of the blocks and of the axes from `first_axis` up. */
int md_walk_rows(const md_pair *pair, unsigned first_axis, md_row_visitor *visit, void *argument);

enum { MD_DISJOINT, MD_READS_WRITTEN, MD_WRITES_TWICE, MD_CANNOT_TELL };
/* overlap.c. Returns the worst way in which the pairs overlap, with the leaves of two that do; or
 * MD_CANNOT_TELL for lack of memory. A pair that repeats another is tied to it, and its `count`
 * becomes 0. A buffer that is copied onto itself does not count as read. */
int md_find_overlap(md_pair *pairs, uint64_t count, uint32_t leaves[2]);
/* Whether the pairs could overlap, were any blocks up to their limits chosen. */
bool md_may_overlap(const md_pair *pairs, uint64_t count);
