/* Stream-ordered allocation. Such memory belongs to a pool, not to a context. */
#include "sim.h"

static struct pool pools[MAX_DEVICES]; /* Each device has only its default pool. */

EXPORT cuMemAllocAsync(uint64_t *address, size_t size, void *handle)
{
    ENTER_STREAM(handle);
    struct memory *memory;
    REQUIRE(!stream->capture, NOT_SUPPORTED);
    *address = 0;
    if (!size)
        return OK;
    struct pool *pool = &pools[stream->context->device];
    pool->device = stream->context->device;
    TRY(block_allocate(&memory, size, pool->device, NULL, pool));
    *address = memory->range.start;
    return OK;
}

static int run_free(struct work *work)
{
    struct memory *memory = table_find(&memories, work->dst);
    if (memory && memory->id == work->count)
        memory_remove(memory);
    return OK;
}

EXPORT cuMemFreeAsync(uint64_t address, void *handle)
{
    ENTER_STREAM(handle);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory && memory->kind == DEVICE && memory->range.start == address &&
            !memory->freeing && !stream->capture, INVALID_VALUE);
    struct work *work = work_new(run_free, 0);
    work->dst = address;
    work->count = memory->id;
    TRY(submit(stream, work));
    memory->freeing = true;
    return OK;
}
