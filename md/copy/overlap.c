/* Whether a copy writes a byte twice, or reads one that it writes.
 *
 * Sorting the sides by address sets most of them apart. Sides whose ranges meet are usually
 * interleaved, as the layers of one pool are, and sorting them by their place within a common
 * stride sets those apart. Only what is left is compared row by row. */
#include "pair.h"

#include <stdlib.h>

typedef struct {
    uintptr_t start, end; /* the side's range, or its place within a stride */
    md_pair *pair;
    bool written;
} extent;

/* A side as nested levels, innermost first. `reach` is the span of a level and all below it. */
typedef struct {
    uintptr_t start;
    uint64_t length;
    unsigned depth;
    struct level {
        uint64_t size, stride, reach;
        const uint64_t *offsets; /* sorted, for indexed blocks; otherwise NULL */
    } levels[MD_MAX_AXES + 1];
} shape;

typedef struct {
    int worst;
    uint32_t *leaves;
} verdict;

static int compare(uint64_t left, uint64_t right) { return (left > right) - (left < right); }

static int by_value(const void *a, const void *b)
{
    return compare(*(const uint64_t *)a, *(const uint64_t *)b);
}

static int by_start(const void *a, const void *b)
{
    const extent *left = a, *right = b;
    return left->start != right->start ? compare(left->start, right->start)
                                       : compare(left->pair->src.base, right->pair->src.base);
}

/* Whether both sides have the same layout, so that equal addresses mean the same bytes. */
static bool has_equal_sides(const md_pair *pair)
{
    for (unsigned i = 0; i < pair->axis_count; i++)
        if (pair->axes[i].dst != pair->axes[i].src)
            return false;
    return true;
}

static void add_level(shape *side, struct level level)
{
    unsigned place = side->depth++;
    for (; place && side->levels[place - 1].stride > level.stride; place--)
        side->levels[place] = side->levels[place - 1];
    side->levels[place] = level;
}

static uint64_t offset_of(const struct level *level, uint64_t i)
{
    return level->offsets ? level->offsets[i] : i * level->stride;
}

static uint64_t reach_of(const shape *side, unsigned depth)
{
    return depth ? side->levels[depth - 1].reach : side->length;
}

/* A block that is copied onto itself changes nothing, so it does not count as read. */
static bool may_stay(const extent *part) { return !part->written && has_equal_sides(part->pair); }

/* Returns how many of a side's blocks must be listed: none if they are evenly spaced. */
static uint64_t listed_blocks(const extent *part)
{
    const md_pair *pair = part->pair;
    bool none_stays = !may_stay(part) || (!pair->dst.blocks && pair->dst.step == pair->src.step &&
                                          pair->dst.base != pair->src.base);
    return none_stays && !md_side_of(pair, part->written)->blocks ? 0 : pair->count;
}

/* Describes a side, with any listed blocks in `offsets`. Returns false if it has no block left. */
static bool describe(const extent *part, uint64_t *offsets, shape *side)
{
    const md_pair *pair = part->pair;
    const md_side *own = md_side_of(pair, part->written);
    struct level blocks = {own->step ? pair->count : 1, md_magnitude(own->step), 0, NULL};
    side->start = md_min(md_block_address(own, 0), md_block_address(own, pair->count - 1));
    if (listed_blocks(part)) {
        bool skips = may_stay(part);
        blocks = (struct level){0, blocks.stride, 0, offsets};
        for (uint64_t i = 0; i < pair->count; i++)
            if (!skips || md_block_address(own, i) != md_block_address(&pair->dst, i))
                offsets[blocks.size++] = md_block_address(own, i);
        if (!blocks.size)
            return false;
        qsort(offsets, blocks.size, sizeof *offsets, by_value);
        side->start = offsets[0];
        for (uint64_t i = 0; i < blocks.size; i++)
            offsets[i] -= side->start;
    }
    side->length = pair->length;
    side->depth = 0;
    add_level(side, blocks);
    for (unsigned i = 0; i < pair->axis_count; i++) {
        int64_t stride = md_stride(&pair->axes[i], part->written);
        side->start += stride < 0 ? (pair->axes[i].size - 1) * (uint64_t)stride : 0;
        if (stride)
            add_level(side, (struct level){pair->axes[i].size, md_magnitude(stride), 0, NULL});
    }
    for (unsigned i = 0; i < side->depth; i++)
        side->levels[i].reach =
            reach_of(side, i) + offset_of(&side->levels[i], side->levels[i].size - 1);
    return true;
}

/* Whether the lowest `a_depth` levels of one side, placed at `a_start`, meet those of another. */
static bool meet(const shape *a, uintptr_t a_start, unsigned a_depth, const shape *b,
                 uintptr_t b_start, unsigned b_depth)
{
    uintptr_t b_end = b_start + reach_of(b, b_depth);
    if (a_start >= b_end || b_start >= a_start + reach_of(a, a_depth))
        return false;
    if (!a_depth && !b_depth)
        return true;
    if (!a_depth || (b_depth && reach_of(a, a_depth) < reach_of(b, b_depth)))
        return meet(b, b_start, b_depth, a, a_start, a_depth);
    const struct level *level = &a->levels[--a_depth];
    uint64_t first = 0;
    for (uint64_t last = level->size; first < last;) {
        uint64_t middle = first + (last - first) / 2;
        if (a_start + offset_of(level, middle) + reach_of(a, a_depth) > b_start)
            last = middle;
        else
            first = middle + 1;
    }
    for (uint64_t i = first; i < level->size && a_start + offset_of(level, i) < b_end; i++)
        if (meet(a, a_start + offset_of(level, i), a_depth, b, b_start, b_depth))
            return true;
    return false;
}

static void compare_rows(const extent *a, const extent *b, verdict *found)
{
    int harm = a->written + b->written;
    if (harm <= found->worst)
        return;
    uint64_t *offsets = malloc((listed_blocks(a) + listed_blocks(b) + 1) * sizeof *offsets);
    shape first, second;
    if (!offsets) {
        found->worst = MD_CANNOT_TELL;
    } else if (describe(a, offsets, &first) && describe(b, offsets + listed_blocks(a), &second) &&
               meet(&first, first.start, first.depth, &second, second.start, second.depth)) {
        found->worst = harm;
        found->leaves[0] = (a->written ? a : b)->pair->leaf;
        found->leaves[1] = (a->written ? b : a)->pair->leaf;
    }
    free(offsets);
}

/* Returns a side's largest stride under `limit`, or 0. */
static uint64_t stride_below(const extent *part, uint64_t limit)
{
    const md_pair *pair = part->pair;
    uint64_t step = md_magnitude(md_side_of(pair, part->written)->step);
    uint64_t largest = step < limit ? step : 0;
    for (unsigned i = 0; i < pair->axis_count; i++) {
        uint64_t stride = md_magnitude(md_stride(&pair->axes[i], part->written));
        largest = stride < limit ? md_max(largest, stride) : largest;
    }
    return largest;
}

/* Returns a side's range without the axes and blocks that move it by multiples of `period`. */
static extent folded(extent part, uint64_t period)
{
    md_box box;
    md_pair *pair = md_box_of(part.pair, &box);
    if (!(md_magnitude(md_side_of(pair, part.written)->step) % period))
        pair->count = 1;
    for (unsigned i = 0; i < pair->axis_count; i++)
        if (!(md_magnitude(md_stride(&pair->axes[i], part.written)) % period))
            pair->axes[i].size = 1;
    md_side_range(pair, part.written, &part.start, &part.end);
    return part;
}

/* Replaces each range by its place within `period`. Returns false, and changes nothing, if one of
 * them would wrap around. */
static bool fold_all(extent *parts, size_t count, uint64_t period)
{
    uintptr_t origin = folded(parts[0], period).start % period;
    for (int pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < count; i++) {
            extent part = folded(parts[i], period);
            uint64_t phase = (part.start % period + period - origin) % period;
            if (part.end - part.start > period - phase)
                return false;
            if (pass)
                parts[i] = (extent){phase, phase + part.end - part.start, part.pair, part.written};
        }
    return true;
}

/* Returns the greatest common divisor of the sides' largest strides under `limit`, or 0. */
static uint64_t common_stride(const extent *parts, size_t count, uint64_t limit)
{
    uint64_t common = 0;
    for (size_t i = 0; i < count; i++)
        for (uint64_t stride = stride_below(&parts[i], limit), rest; stride; stride = rest) {
            rest = common % stride;
            common = stride;
        }
    return common;
}

static void search(extent *parts, size_t count, uint64_t period, verdict *found);

/* Searches sorted sides whose ranges form one chain. */
static void search_chain(extent *parts, size_t count, uint64_t period, verdict *found)
{
    uint64_t fold = stride_below(&parts[0], period);
    while (fold && !fold_all(parts, count, fold))
        fold = stride_below(&parts[0], fold);
    if (fold || ((fold = common_stride(parts, count, period)) && fold_all(parts, count, fold))) {
        qsort(parts, count, sizeof *parts, by_start);
        search(parts, count, fold, found);
        return;
    }
    /* Two sources may overlap, so each comparison starts from a destination. */
    for (size_t i = 0; i < count && found->worst < MD_WRITES_TWICE; i++) {
        for (size_t j = i + 1; parts[i].written && j < count && parts[j].start < parts[i].end; j++)
            compare_rows(&parts[i], &parts[j], found);
        for (size_t j = 0; parts[i].written && j < i && !found->worst; j++)
            if (!parts[j].written && parts[j].end > parts[i].start)
                compare_rows(&parts[i], &parts[j], found);
    }
}

static void search(extent *parts, size_t count, uint64_t period, verdict *found)
{
    for (size_t first = 0, last; first < count && found->worst < MD_WRITES_TWICE; first = last) {
        uintptr_t end = parts[first].end;
        bool written = parts[first].written;
        for (last = first + 1; last < count && parts[last].start < end; last++) {
            end = md_max(end, parts[last].end);
            written |= parts[last].written;
        }
        if (written && last - first > 1)
            search_chain(parts + first, last - first, period, found);
    }
}

static bool is_in_place(const md_pair *pair)
{
    return pair->dst.base == pair->src.base && !pair->dst.blocks && !pair->src.blocks &&
           pair->dst.step == pair->src.step && has_equal_sides(pair);
}

/* Takes the sides of tied pairs out of a sorted list, and returns how many are left. */
static size_t drop_tied(extent *parts, size_t count)
{
    size_t kept = 0;
    md_pair *last = NULL;
    for (size_t i = 0; i < count; i++) {
        md_pair *pair = parts[i].pair;
        if (parts[i].written && last && last->dst.base == pair->dst.base &&
            last->src.base == pair->src.base && md_same_grid(last, pair))
            pair->count = 0;
        else if (parts[i].written)
            last = pair;
    }
    for (size_t i = 0; i < count; i++)
        if (parts[i].pair->count)
            parts[kept++] = parts[i];
    return kept;
}

int md_find_overlap(md_pair *pairs, uint64_t count, uint32_t leaves[2])
{
    extent few[2], *parts = count > 1 ? malloc(2 * count * sizeof *parts) : few;
    size_t listed = 0;
    if (!parts)
        return MD_CANNOT_TELL;
    /* The destinations come first, so that sources beyond all of them need not be sorted. */
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    for (uint64_t i = 0; i < 2 * count; i++) {
        extent part = {.pair = &pairs[i < count ? i : i - count], .written = i < count};
        if (!part.pair->count || (!part.written && is_in_place(part.pair)))
            continue;
        md_side_range(part.pair, part.written, &part.start, &part.end);
        if (part.written) {
            lowest = md_min(lowest, part.start);
            highest = md_max(highest, part.end);
        }
        if (part.start < highest && lowest < part.end)
            parts[listed++] = part;
    }
    qsort(parts, listed, sizeof *parts, by_start);
    verdict found = {MD_DISJOINT, leaves};
    search(parts, drop_tied(parts, listed), UINT64_MAX, &found);
    if (parts != few)
        free(parts);
    return found.worst;
}

bool md_may_overlap(const md_pair *pairs, uint64_t count)
{
    md_pair *wholes = malloc(2 * count * sizeof *wholes);
    extent *parts = malloc(2 * count * sizeof *parts);
    uint32_t leaves[2];
    verdict found = {wholes && parts ? MD_DISJOINT : MD_CANNOT_TELL, leaves};
    size_t listed = 0;
    for (uint64_t i = 0; i < 2 * count && !found.worst; i++) {
        extent part = {.pair = &wholes[i], .written = i % 2};
        wholes[i] = pairs[i / 2];
        wholes[i].count = md_side_of(part.pair, part.written)->limit;
        /* Any block of a source may be read, so none counts as copied onto itself. */
        if (!part.written)
            wholes[i].dst = (md_side){.step = wholes[i].src.step};
        md_side_range(part.pair, part.written, &part.start, &part.end);
        if (wholes[i].count)
            parts[listed++] = part;
    }
    if (listed) {
        qsort(parts, listed, sizeof *parts, by_start);
        search(parts, listed, UINT64_MAX, &found);
    }
    free(wholes);
    free(parts);
    return found.worst;
}
