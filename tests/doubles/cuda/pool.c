/* Stream-ordered allocation. Such memory belongs to a pool, not to a context. */
#include "sim.h"

struct pool_properties { int type, handle_types; struct location location; };

static struct table pools;
static struct pool *defaults[MAX_DEVICES];

static struct pool *pool_new(int device, int handle_types)
{
    struct pool *pool = handle_new(&pools, sizeof *pool);
    pool->device = device;
    pool->handle_types = handle_types;
    return pool;
}

static struct pool *default_pool(int device)
{
    return defaults[device] ? defaults[device] : (defaults[device] = pool_new(device, 0));
}

EXPORT cuDeviceGetDefaultMemPool(struct pool **pool, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    *pool = default_pool(device);
    return OK;
}

EXPORT cuMemPoolCreate(struct pool **pool, const struct pool_properties *properties)
{
    ENTER(NEED_INIT);
    REQUIRE(properties->type == 1 && properties->location.type == LOCATION_DEVICE, INVALID_VALUE);
    TRY(device_check(properties->location.id));
    TRY(handle_types_check(properties->handle_types));
    *pool = pool_new(properties->location.id, properties->handle_types);
    return OK;
}

/* The struct stays, because allocations may outlive their pool. */
EXPORT cuMemPoolDestroy(struct pool *pool)
{
    ENTER(NEED_INIT);
    REQUIRE(handle_find(&pools, pool) && pool != defaults[pool->device], INVALID_VALUE);
    table_remove(&pools, &pool->key);
    return OK;
}

/* Empty blocks go back to the device at once, so a pool never has any to give up. */
EXPORT cuMemPoolTrimTo(struct pool *pool, size_t keep)
{
    ENTER(NEED_INIT);
    (void)keep;
    return handle_find(&pools, pool) ? OK : INVALID_VALUE;
}

static int allocate_on(uint64_t *address, size_t size, struct pool *pool, void *handle)
{
    struct stream *stream;
    struct memory *memory;
    TRY(stream_find(&stream, handle));
    REQUIRE(!stream->capture, NOT_SUPPORTED);
    *address = 0;
    if (!size)
        return OK;
    pool = pool ? pool : default_pool(stream->context->device);
    TRY(block_allocate(&memory, size, pool->device, NULL, pool));
    *address = memory->range.start;
    return OK;
}

EXPORT cuMemAllocAsync(uint64_t *address, size_t size, void *stream)
{
    ENTER(NEED_INIT);
    return allocate_on(address, size, NULL, stream);
}

EXPORT cuMemAllocFromPoolAsync(uint64_t *address, size_t size, struct pool *pool, void *stream)
{
    ENTER(NEED_INIT);
    REQUIRE(handle_find(&pools, pool), INVALID_VALUE);
    return allocate_on(address, size, pool, stream);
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
