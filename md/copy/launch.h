/* One launch of a copy kernel: its arguments, and the arithmetic that finds each piece's addresses.
 *
 * The kernels, the code that launches them and the tests' simulated driver all compile this file.
 * Everything travels in the launch's parameters, so a launch needs no memory of its own and can
 * be captured in a graph. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MD_KERNEL_SIDE static __device__ __forceinline__
#else
#define MD_KERNEL_SIDE static inline
#endif

enum {
    MD_TILE = 4096, /* a warp moves this much of a row at a time */
    MD_WARP = 32,
    MD_VECTOR = 16,
    MD_SCRATCH = MD_TILE + 2 * MD_VECTOR, /* a warp's shared memory, if the alignments differ */
    MD_MOST_THREADS = 512,
    MD_LAUNCH_WORDS = 488, /* the parameters of a launch may take 4 KiB */
};

/* One dimension of a copy. The strides are in bytes, and may be negative or 0. */
typedef struct {
    uint64_t size;
    int64_t dst, src;
} md_axis;

/* Where the indices of one side's blocks are. */
enum { MD_COUNTING, MD_INLINE, MD_ON_GPU };
#define MD_INLINE_PAD UINT32_MAX

typedef struct {
    int64_t step;     /* bytes from one block to the next */
    uint64_t limit;   /* how many blocks the buffer has */
    uint64_t indices; /* MD_ON_GPU: their address. MD_COUNTING: the first index */
    int64_t stride;   /* MD_ON_GPU: bytes from one index to the next */
    int32_t kind;
    int32_t width; /* MD_ON_GPU: an index's bytes, negated if it is signed */
} md_launch_side;

/* A launch moves some blocks of each of `buffers` pairs of buffers that have the same axes. If
 * `length` is 0, it moves a list of `buffers` plain ranges instead. */
typedef struct {
    uint64_t length;             /* of a row */
    uint64_t piece;              /* bytes that a warp, or a thread, moves at a time */
    uint64_t row_pieces, pieces; /* in a row, and in all */
    uint32_t buffers, axis_count;
    int64_t pad; /* an index on the GPU that means "no block", if `has_pad` */
    uint32_t has_pad;
    /* Each thread lets its stores land before it goes on. Stores that queue up for the link hold up
     * every other kernel's accesses to memory, and this bounds them whatever the link's rate. */
    uint32_t paced;
    uint64_t fault; /* the address of a word that is set when an index is out of range */
    md_launch_side dst, src;
    /* First each axis as an md_axis, innermost first. Then each buffer's destination and source,
     * and in a list also its length. Then each block's inline indices, with the destination's in
     * the low half of a word. */
    uint64_t words[MD_LAUNCH_WORDS];
} md_launch;

typedef struct {
    uint64_t dst, src;
    uint32_t length; /* 0 if there is nothing to move */
} md_piece;

/* A walker's place in a list of ranges. It starts as zeros, and only moves forward. */
typedef struct {
    uint32_t buffer;
    uint64_t first_piece;
} md_list_cursor;

#ifdef MD_RUNS_KERNELS
/* Whoever runs the kernels supplies these two accesses to the GPU's memory. */
MD_KERNEL_SIDE uint64_t md_load_unsigned(uint64_t address, int width);
MD_KERNEL_SIDE void md_report_fault(uint64_t address);

/* Divides `*number`, and returns the remainder. */
MD_KERNEL_SIDE uint64_t md_divide(uint64_t *number, uint64_t by)
{
    uint64_t whole = *number;
    if (by == 1)
        return 0;
    *number = whole / by;
    return whole - *number * by;
}

enum { MD_INDEX_OK, MD_INDEX_PAD, MD_INDEX_OUT_OF_RANGE };

/* Adds one side's offset for a block to `*address`. */
MD_KERNEL_SIDE int md_add_block(const md_launch *launch, const md_launch_side *side, uint64_t block,
                                uint32_t listed, uint64_t *address)
{
    uint64_t index = side->kind == MD_INLINE ? listed : side->indices + block;
    if (side->kind == MD_INLINE && listed == MD_INLINE_PAD)
        return MD_INDEX_PAD;
    if (side->kind == MD_ON_GPU) {
        int width = side->width < 0 ? -side->width : side->width, spare = 64 - 8 * width;
        index = md_load_unsigned(side->indices + block * side->stride, width);
        if (side->width < 0)
            index = (uint64_t)((int64_t)(index << spare) >> spare);
        if (launch->has_pad && (int64_t)index == launch->pad)
            return MD_INDEX_PAD;
    }
    *address += index * side->step;
    return index < side->limit ? MD_INDEX_OK : MD_INDEX_OUT_OF_RANGE;
}

MD_KERNEL_SIDE md_piece md_cut(uint64_t dst, uint64_t src, uint64_t length, uint64_t offset,
                               uint64_t piece)
{
    md_piece part = {dst + offset, src + offset, 0};
    part.length = (uint32_t)(length - offset < piece ? length - offset : piece);
    return part;
}

/* Returns a piece of a launch of blocks. Pieces count along a row, then the axes, then the
 * buffers, and then the blocks. */
MD_KERNEL_SIDE md_piece md_piece_of_blocks(const md_launch *launch, uint64_t number)
{
    uint64_t offset = md_divide(&number, launch->row_pieces) * launch->piece;
    uint64_t dst = 0, src = 0;
    uint32_t word = 0;
    for (; word < 3 * launch->axis_count; word += 3) {
        uint64_t position = md_divide(&number, launch->words[word]);
        dst += position * launch->words[word + 1];
        src += position * launch->words[word + 2];
    }
    uint32_t buffer = (uint32_t)md_divide(&number, launch->buffers);
    dst += launch->words[word + 2 * buffer];
    src += launch->words[word + 2 * buffer + 1];
    bool listed = launch->dst.kind == MD_INLINE || launch->src.kind == MD_INLINE;
    uint64_t both = listed ? launch->words[word + 2 * launch->buffers + number] : 0;
    int to = md_add_block(launch, &launch->dst, number, (uint32_t)both, &dst);
    int from = md_add_block(launch, &launch->src, number, (uint32_t)(both >> 32), &src);
    md_piece part = md_cut(dst, src, launch->length, offset, launch->piece);
    if (to || from) {
        part.length = 0;
        if (to != MD_INDEX_PAD && from != MD_INDEX_PAD)
            md_report_fault(launch->fault);
    }
    return part;
}

/* Returns a piece of any launch. One cursor must be asked for rising numbers. */
MD_KERNEL_SIDE md_piece md_piece_of(const md_launch *launch, uint64_t number,
                                    md_list_cursor *cursor)
{
    if (launch->length)
        return md_piece_of_blocks(launch, number);
    for (;; cursor->buffer++) {
        uint32_t word = 3 * cursor->buffer;
        uint64_t length = launch->words[word + 2], pieces = (length + MD_TILE - 1) / MD_TILE;
        if (number < cursor->first_piece + pieces)
            return md_cut(launch->words[word], launch->words[word + 1], length,
                          (number - cursor->first_piece) * MD_TILE, MD_TILE);
        cursor->first_piece += pieces;
    }
}
#endif
