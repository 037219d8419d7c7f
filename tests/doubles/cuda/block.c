/* cuMemAlloc: small allocations are packed into 2 MiB blocks, larger ones get their own. */
#include "sim.h"

#define UNITS (GRANULARITY / UNIT)
#define SMALL MIB

struct block {
    struct range range;
    struct backing *backing;
    struct context *context;
    struct pool *pool;
    uint64_t free_units;
    char used[]; /* Shared blocks have one byte here for each unit. */
};

static struct table shared_blocks;

static int block_new(struct block **result, uint64_t size, int device)
{
    struct block *block = allocate(sizeof *block + (size <= SMALL ? UNITS : 0));
    int error = space_reserve(&block->range, size, 0, 0);
    if (!error && (error = backing_create(&block->backing, USE_BLOCK, device, block->range.size)))
        space_free(&block->range);
    if (error) {
        free(block);
        return error;
    }
    if (size <= SMALL) {
        block->free_units = UNITS;
        table_add(&shared_blocks, &block->range);
    }
    *result = block;
    return OK;
}

static bool find_room(const struct block *block, uint64_t units, uint64_t *first)
{
    if (block->free_units < units)
        return false;
    for (uint64_t i = 0, run = 0; i < UNITS; i++) {
        run = block->used[i] ? 0 : run + 1;
        if (run == units) {
            *first = i + 1 - units;
            return true;
        }
    }
    return false;
}

int block_allocate(struct memory **memory, uint64_t size, int device, struct context *context,
                   struct pool *pool)
{
    struct block *block = NULL;
    uint64_t units = ROUND_UP(size, UNIT) / UNIT, first = 0;
    for (size_t i = 0; size <= SMALL && !block && i < shared_blocks.count; i++) {
        struct block *candidate = (struct block *)shared_blocks.items[i];
        if (candidate->context == context && candidate->pool == pool &&
            find_room(candidate, units, &first))
            block = candidate;
    }
    if (!block)
        TRY(block_new(&block, size, device));
    block->context = context;
    block->pool = pool;
    if (size <= SMALL) {
        memset(block->used + first, 1, units);
        block->free_units -= units;
    }
    *memory = memory_add(DEVICE, block->range.start + first * UNIT, size, context);
    (*memory)->mapping = block->range;
    (*memory)->device = device;
    (*memory)->pool = pool;
    (*memory)->block = block;
    (*memory)->backing = block->backing;
    return OK;
}

void block_release(struct memory *memory)
{
    struct block *block = memory->block;
    uint64_t first = (memory->range.start - block->range.start) / UNIT;
    if (block->backing->header->exported[first])
        block->backing->header->exported[first] = 0;
    if (memory->range.size <= SMALL) {
        uint64_t units = ROUND_UP(memory->range.size, UNIT) / UNIT;
        memset(block->used + first, 0, units);
        if ((block->free_units += units) < UNITS)
            return;
        table_remove(&shared_blocks, &block->range);
    }
    backing_release(block->backing);
    space_free(&block->range);
    free(block);
}

EXPORT cuMemAlloc_v2(uint64_t *address, size_t size)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory;
    TRY(capture_unsafe_call());
    REQUIRE(address && size, INVALID_VALUE);
    TRY(block_allocate(&memory, size, current()->device, current(), NULL));
    *address = memory->range.start;
    return OK;
}
