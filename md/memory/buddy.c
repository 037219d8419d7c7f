/* A buddy allocator that serves requests of any size.
 *
 * The blocks form a binary tree: a block splits into two buddies when part of it is taken, and
 * they merge when both are free again. A request is served by a row of neighbouring blocks, so
 * it is not rounded to a power of two, and equal requests of any size fill the whole range.
 * Each node knows its longest free row, for each alignment in use, so one walk from the root
 * finds room. */
#include "buddy.h"

#include <stdbool.h>
#include <stdlib.h>

typedef struct {
    uint64_t head, tail, longest; /* free units in a row: at the start, at the end, anywhere */
    uint64_t measured;            /* the alignments whose `aligned_rows` entry is up to date */
    uint32_t halves;              /* where its two buddies are; 0 if it is not split */
} node;

/* For one alignment: each node's longest free row that starts at a multiple of it. */
typedef struct {
    uint64_t *longest;
    uint32_t capacity;
} aligned_rows;

struct md_buddy {
    node *nodes; /* the root is first; a spare pair links to the next through `halves` */
    uint32_t count, capacity, spare;
    uint64_t start, size;     /* the root's block */
    aligned_rows aligned[64]; /* by the alignment's logarithm; each is allocated at first use */
};

#define NOWHERE UINT64_MAX
/* The most that one request can add: two splits on each level. */
enum { WALK_NODES = 4 * 64 };

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static node free_block(uint64_t size) { return (node){size, size, size, 0, 0}; }

static bool reserve(md_buddy *buddy)
{
    if (buddy->capacity - buddy->count >= WALK_NODES)
        return true;
    if (buddy->capacity > UINT32_MAX / 2)
        return false;
    node *nodes = realloc(buddy->nodes, sizeof(node) * buddy->capacity * 2);
    if (!nodes)
        return false;
    buddy->nodes = nodes;
    buddy->capacity *= 2;
    return true;
}

static bool reserve_aligned(md_buddy *buddy, uint64_t alignment)
{
    aligned_rows *rows = &buddy->aligned[__builtin_ctzll(alignment)];
    if (alignment == 1 || rows->capacity == buddy->capacity)
        return true;
    uint64_t *longest = realloc(rows->longest, sizeof *longest * buddy->capacity);
    if (longest)
        *rows = (aligned_rows){longest, buddy->capacity};
    return longest;
}

static void split(md_buddy *buddy, node *block, uint64_t half)
{
    if (buddy->spare) {
        block->halves = buddy->spare;
        buddy->spare = buddy->nodes[buddy->spare].halves;
    } else {
        block->halves = buddy->count;
        buddy->count += 2;
    }
    buddy->nodes[block->halves] = buddy->nodes[block->halves + 1] = free_block(half);
}

/* Marks the part of a block that lies between `from` and `to`. Taken blocks never merge, so
 * freeing finds the very blocks that were taken, and splits none. */
static void mark(md_buddy *buddy, node *block, uint64_t start, uint64_t size, uint64_t from,
                 uint64_t to, bool taken)
{
    if (from <= start && start + size <= to) {
        *block = taken ? (node){0} : free_block(size);
        return;
    }
    uint64_t half = size / 2, middle = start + half;
    if (!block->halves)
        split(buddy, block, half);
    node *low = &buddy->nodes[block->halves], *high = low + 1;
    if (from < middle)
        mark(buddy, low, start, half, from, to, taken);
    if (to > middle)
        mark(buddy, high, middle, half, from, to, taken);
    block->head = low->head == half ? half + high->head : low->head;
    block->tail = high->tail == half ? half + low->tail : high->tail;
    block->longest = larger(larger(low->longest, high->longest), low->tail + high->head);
    block->measured = 0;
    if (block->longest == size) {
        low->halves = buddy->spare;
        buddy->spare = block->halves;
        block->halves = 0;
    }
}

/* Returns the length of the free row that starts at an aligned unit of the low buddy and crosses
 * into the high one, or 0 if there is none. `*start` is where it begins. */
static uint64_t row_across(const node *low, uint64_t middle, uint64_t alignment, uint64_t *start)
{
    *start = (middle - low->tail + alignment - 1) & -alignment;
    return *start < middle ? middle - *start + low[1].head : 0;
}

/* Returns a block's longest free row that starts at a multiple of `alignment`. The answer is kept
 * until the block changes, so each change costs one more walk for each alignment in use. */
static uint64_t longest_aligned(md_buddy *buddy, node *block, uint64_t start, uint64_t size,
                                uint64_t alignment)
{
    if (alignment == 1 || !block->longest)
        return block->longest;
    if (size <= alignment || !block->halves)
        return start & (alignment - 1) ? 0 : block->head;
    uint64_t *kept = &buddy->aligned[__builtin_ctzll(alignment)].longest[block - buddy->nodes];
    if (!(block->measured & alignment)) {
        node *low = &buddy->nodes[block->halves];
        uint64_t half = size / 2, across;
        *kept = larger(larger(longest_aligned(buddy, low, start, half, alignment),
                              longest_aligned(buddy, low + 1, start + half, half, alignment)),
                       row_across(low, start + half, alignment, &across));
        block->measured |= alignment;
    }
    return *kept;
}

/* Returns the lowest start at which a request fits, or NOWHERE. */
static uint64_t find(md_buddy *buddy, uint64_t count, uint64_t alignment)
{
    node *block = buddy->nodes;
    uint64_t start = buddy->start, size = buddy->size, across;
    if (longest_aligned(buddy, block, start, size, alignment) < count)
        return NOWHERE;
    while (block->head < count || start & (alignment - 1)) {
        block = &buddy->nodes[block->halves];
        size /= 2;
        if (longest_aligned(buddy, block, start, size, alignment) >= count)
            continue;
        if (row_across(block, start + size, alignment, &across) >= count)
            return across;
        block++;
        start += size;
    }
    return start;
}

md_buddy *md_buddy_create(uint64_t start, uint64_t end)
{
    md_buddy *buddy = malloc(sizeof *buddy);
    node *nodes = malloc(sizeof(node) * 2 * WALK_NODES);
    if (!buddy || !nodes) {
        free(buddy);
        free(nodes);
        return NULL;
    }
    /* The root is the aligned block around the range, so every block is aligned to its size. */
    uint64_t size = 1;
    while ((start & -size) + size < end)
        size *= 2;
    *buddy = (md_buddy){nodes, 1, 2 * WALK_NODES, 0, start & -size, size, {{0}}};
    nodes[0] = free_block(size);
    if (buddy->start < start)
        mark(buddy, nodes, buddy->start, size, buddy->start, start, true);
    if (end < buddy->start + size)
        mark(buddy, nodes, buddy->start, size, end, buddy->start + size, true);
    return buddy;
}

void md_buddy_destroy(md_buddy *buddy)
{
    if (!buddy)
        return;
    for (int i = 0; i < 64; i++)
        free(buddy->aligned[i].longest);
    free(buddy->nodes);
    free(buddy);
}

int md_buddy_take(md_buddy *buddy, uint64_t count, uint64_t alignment, uint64_t *start)
{
    if (!reserve_aligned(buddy, alignment))
        return MD_BUDDY_NO_MEMORY;
    *start = find(buddy, count, alignment);
    if (*start == NOWHERE)
        return MD_BUDDY_FULL;
    if (!reserve(buddy))
        return MD_BUDDY_NO_MEMORY;
    mark(buddy, buddy->nodes, buddy->start, buddy->size, *start, *start + count, true);
    return MD_BUDDY_OK;
}

void md_buddy_give(md_buddy *buddy, uint64_t start, uint64_t count)
{
    mark(buddy, buddy->nodes, buddy->start, buddy->size, start, start + count, false);
}

uint64_t md_buddy_largest(const md_buddy *buddy) { return buddy->nodes[0].longest; }
