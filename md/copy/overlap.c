/* Finds out whether a copy writes a byte twice, or reads a byte that it writes. */
#include "copy.h"

#include <stdlib.h>

typedef struct {
    uintptr_t start, end;
    const md_pair *pair;
    const md_side *side;
} extent;

void md_side_range(const md_pair *pair, const md_side *side, uintptr_t *start, uintptr_t *end)
{
    int64_t low = side->blocks ? INT64_MAX : 0, high = side->blocks ? 0 : (int64_t)pair->count - 1;
    for (uint64_t i = 0; side->blocks && i < pair->count; i++) {
        low = side->blocks[i] < low ? side->blocks[i] : low;
        high = side->blocks[i] > high ? side->blocks[i] : high;
    }
    *start = side->base + (uint64_t)low * side->stride;
    *end = side->base + (uint64_t)high * side->stride + pair->length;
}

static bool is_written(const extent *part) { return part->side == &part->pair->dst; }

static int by_start(const void *a, const void *b)
{
    uintptr_t left = ((const extent *)a)->start, right = ((const extent *)b)->start;
    return (left > right) - (left < right);
}

/* Whether two sides have the same stride and each keeps to its own part of it, so that their blocks
 * cannot meet. This is the usual interleaved layout. */
static bool interleave(const extent *low, const extent *high)
{
    uint64_t stride = low->side->stride;
    if (!stride || stride != high->side->stride)
        return false;
    uint64_t phase = (high->start - low->start) % stride;
    return phase >= low->pair->length && phase + high->pair->length <= stride;
}

/* Returns 1 if a block of `first` overlaps a block of `second`, 0 if none does, or MD_NO_MEMORY. */
static int blocks_meet(const extent *first, const extent *second)
{
    const extent *both[] = {first, second};
    extent *blocks = malloc((first->pair->count + second->pair->count) * sizeof *blocks);
    size_t count = 0;
    if (!blocks)
        return MD_NO_MEMORY;
    for (int which = 0; which < 2; which++)
        for (uint64_t i = 0; i < both[which]->pair->count; i++) {
            const md_pair *pair = both[which]->pair;
            uintptr_t start = md_block_address(both[which]->side, i);
            /* A block that is copied onto itself changes nothing. */
            if (is_written(both[which]) || start != md_block_address(&pair->dst, i))
                blocks[count++] = (extent){start, start + pair->length, pair, both[which]->side};
        }
    qsort(blocks, count, sizeof *blocks, by_start);
    uintptr_t reach[2] = {0, 0};
    bool meet = false;
    for (size_t i = 0; i < count && !meet; i++) {
        int which = blocks[i].side == second->side;
        meet = blocks[i].start < reach[!which];
        reach[which] = blocks[i].end;
    }
    free(blocks);
    return meet;
}

int md_find_overlap(const md_pair *pairs, uint64_t count)
{
    extent *parts = malloc((2 * count + 1) * sizeof *parts);
    if (!parts)
        return MD_NO_MEMORY;
    for (uint64_t i = 0; i < 2 * count; i++) {
        parts[i].pair = &pairs[i / 2];
        parts[i].side = i % 2 ? &pairs[i / 2].src : &pairs[i / 2].dst;
        md_side_range(parts[i].pair, parts[i].side, &parts[i].start, &parts[i].end);
    }
    qsort(parts, 2 * count, sizeof *parts, by_start);
    int worst = MD_DISJOINT;
    for (uint64_t i = 0; i < 2 * count && worst >= 0 && worst < MD_WRITES_TWICE; i++)
        for (uint64_t j = i + 1; j < 2 * count && parts[j].start < parts[i].end && worst >= 0;
             j++) {
            int harm = is_written(&parts[i]) + is_written(&parts[j]);
            int meet = harm > worst && !interleave(&parts[i], &parts[j])
                           ? blocks_meet(&parts[i], &parts[j])
                           : 0;
            worst = meet < 0 ? meet : meet ? harm : worst;
        }
    free(parts);
    return worst;
}
