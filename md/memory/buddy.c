/* A buddy allocator that serves requests of any size.
 *
 * The blocks form a binary tree: a block splits into two buddies when part of it is taken, and
 * they merge when both are free again. A request is served by a row of neighbouring blocks, so
 * it is not rounded to a power of two, and equal requests of any size fill the whole range.
 * Each node knows its longest free row, so one walk from the root finds room. */
#include "buddy.h"

#include <stdbool.h>
#include <stdlib.h>

typedef struct {
    uint64_t head, tail, longest; /* free units in a row: at the start, at the end, anywhere */
    uint32_t halves;              /* where its two buddies are; 0 if it is not split */
    uint32_t grain;               /* the best alignment of any free unit, as a bit count */
} node;

struct md_buddy {
    node *nodes; /* the root is first; a spare pair links to the next through `halves` */
    uint32_t count, capacity, spare;
    uint64_t start, size; /* the root's block */
};

#define NOWHERE UINT64_MAX
/* The most that one request can add: two splits on each level. */
enum { WALK_NODES = 4 * 64 };

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static node free_block(uint64_t start, uint64_t size)
{
    return (node){size, size, size, 0, start ? __builtin_ctzll(start) : 63};
}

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

static void split(md_buddy *buddy, node *block, uint64_t start, uint64_t half)
{
    if (buddy->spare) {
        block->halves = buddy->spare;
        buddy->spare = buddy->nodes[buddy->spare].halves;
    } else {
        block->halves = buddy->count;
        buddy->count += 2;
    }
    buddy->nodes[block->halves] = free_block(start, half);
    buddy->nodes[block->halves + 1] = free_block(start + half, half);
}

/* Marks the part of a block that lies between `from` and `to`. Taken blocks never merge, so
 * freeing finds the very blocks that were taken, and splits none. */
static void mark(md_buddy *buddy, node *block, uint64_t start, uint64_t size, uint64_t from,
                 uint64_t to, bool taken)
{
    if (from <= start && start + size <= to) {
        *block = taken ? (node){0} : free_block(start, size);
        return;
    }
    uint64_t half = size / 2, middle = start + half;
    if (!block->halves)
        split(buddy, block, start, half);
    node *low = &buddy->nodes[block->halves], *high = low + 1;
    if (from < middle)
        mark(buddy, low, start, half, from, to, taken);
    if (to > middle)
        mark(buddy, high, middle, half, from, to, taken);
    block->head = low->head == half ? half + high->head : low->head;
    block->tail = high->tail == half ? half + low->tail : high->tail;
    block->longest = larger(larger(low->longest, high->longest), low->tail + high->head);
    block->grain = larger(low->grain, high->grain);
    if (block->longest == size) {
        low->halves = buddy->spare;
        buddy->spare = block->halves;
        block->halves = 0;
    }
}

/* Returns the lowest start inside a block at which the request fits, or NOWHERE. The search
 * backtracks only when alignment makes a free row too short. */
static uint64_t find(const node *nodes, const node *block, uint64_t start, uint64_t size,
                     uint64_t count, uint64_t alignment)
{
    while (block->longest >= count && (uint64_t)1 << block->grain >= alignment) {
        if (block->head >= count && !(start & (alignment - 1)))
            return start;
        if (!block->halves)
            break;
        const node *low = &nodes[block->halves], *high = low + 1;
        size /= 2;
        uint64_t middle = start + size;
        if (low->longest >= count) {
            uint64_t found = find(nodes, low, start, size, count, alignment);
            if (found != NOWHERE)
                return found;
        }
        uint64_t across = (middle - low->tail + alignment - 1) & -alignment;
        if (across < middle && count <= middle - across + high->head)
            return across;
        block = high;
        start = middle;
    }
    return NOWHERE;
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
    *buddy = (md_buddy){nodes, 1, 2 * WALK_NODES, 0, start & -size, size};
    nodes[0] = free_block(buddy->start, size);
    if (buddy->start < start)
        mark(buddy, nodes, buddy->start, size, buddy->start, start, true);
    if (end < buddy->start + size)
        mark(buddy, nodes, buddy->start, size, end, buddy->start + size, true);
    return buddy;
}

void md_buddy_destroy(md_buddy *buddy)
{
    if (buddy)
        free(buddy->nodes);
    free(buddy);
}

int md_buddy_take(md_buddy *buddy, uint64_t count, uint64_t alignment, uint64_t *start)
{
    *start = find(buddy->nodes, buddy->nodes, buddy->start, buddy->size, count, alignment);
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
