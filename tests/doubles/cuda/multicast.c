/* Multicast objects. The team and the bindings are in the shared header, so that a write
 * from any process reaches the memory that every process has bound. */
#include "sim.h"

/* The real driver would wait for ever. This one gives up, so that a test fails instead. */
#define TEAM_TIMEOUT_MS 20000

struct properties { unsigned devices; size_t size; uint64_t handle_types, flags; };

enum { FREE, CLAIMED, BOUND };

#define ENTER_OBJECT(handle) \
    ENTER(NEED_INIT); \
    REQUIRE(multicast_enabled, NOT_SUPPORTED); \
    REQUIRE(allocation_find(handle, USE_MULTICAST), INVALID_VALUE); \
    struct backing *object = allocation_find(handle, USE_MULTICAST)->backing

EXPORT cuMulticastGetGranularity(size_t *size, const struct properties *properties, int option)
{
    ENTER(NEED_INIT);
    REQUIRE(multicast_enabled, NOT_SUPPORTED);
    REQUIRE(properties && (option == 0 || option == 1), INVALID_VALUE);
    *size = GRANULARITY;
    return OK;
}

EXPORT cuMulticastCreate(uint64_t *handle, const struct properties *properties)
{
    ENTER(NEED_INIT);
    struct backing *object;
    REQUIRE(multicast_enabled, NOT_SUPPORTED);
    REQUIRE(properties->devices && properties->devices <= MAX_DEVICES && properties->size &&
            properties->size % GRANULARITY == 0 && !properties->flags, INVALID_VALUE);
    TRY(handle_types_check(properties->handle_types));
    TRY(backing_create(&object, USE_MULTICAST, 0, properties->size));
    object->header->team_size = properties->devices;
    object->header->handle_types = (int)properties->handle_types;
    *handle = allocation_new(object);
    return OK;
}

static uint32_t team_of(const struct backing *object)
{
    return __atomic_load_n(&object->header->team, __ATOMIC_ACQUIRE);
}

static bool complete(const struct backing *object)
{
    return (uint32_t)__builtin_popcount(team_of(object)) >= object->header->team_size;
}

EXPORT cuMulticastAddDevice(uint64_t handle, int device)
{
    ENTER_OBJECT(handle);
    TRY(device_check(device));
    REQUIRE(!complete(object), INVALID_VALUE);
    uint32_t bit = 1u << physical[device];
    uint32_t before = __atomic_fetch_or(&object->header->team, bit, __ATOMIC_ACQ_REL);
    return before & bit ? INVALID_VALUE : OK;
}

int multicast_await_team(struct backing *object)
{
    object->references++;
    pthread_mutex_unlock(&lock);
    for (int waited = 0; waited < TEAM_TIMEOUT_MS && !complete(object); waited++)
        usleep(1000);
    pthread_mutex_lock(&lock);
    int error = object->references == 1 ? INVALID_VALUE : complete(object) ? OK : TIMEOUT;
    backing_release(object);
    return error;
}

static int bind(struct backing *object, uint64_t offset, struct backing *memory,
                uint64_t memory_offset, uint64_t size)
{
    REQUIRE(size && (offset | memory_offset | size) % GRANULARITY == 0 && size <= object->size &&
            offset <= object->size - size && size <= memory->size &&
            memory_offset <= memory->size - size &&
            team_of(object) >> memory->header->physical & 1, INVALID_VALUE);
    /* A shareable object needs shareable memory. */
    REQUIRE(!object->header->handle_types || memory->header->handle_types, INVALID_VALUE);
    for (int i = 0; i < MAX_BINDINGS; i++) {
        struct binding *b = &object->header->bindings[i];
        uint64_t expected = FREE;
        if (!__atomic_compare_exchange_n(&b->state, &expected, CLAIMED, false, __ATOMIC_ACQ_REL,
                                         __ATOMIC_ACQUIRE))
            continue;
        b->offset = offset;
        b->memory_offset = memory_offset;
        b->size = size;
        b->origin = memory->header->origin;
        b->device = memory->header->physical;
        b->pid = getpid();
        b->object = object;
        b->held = memory;
        memory->references++;
        __atomic_store_n(&b->state, BOUND, __ATOMIC_RELEASE);
        return OK;
    }
    return OUT_OF_MEMORY;
}

EXPORT cuMulticastBindAddr(uint64_t handle, size_t offset, uint64_t address, size_t size,
                           uint64_t flags)
{
    ENTER_OBJECT(handle);
    TRY(multicast_await_team(object));
    struct memory *memory = table_find(&memories, address);
    REQUIRE(on_device(memory) && memory->backing->header->use == USE_VMM && !flags, INVALID_VALUE);
    return bind(object, offset, memory->backing, address - memory->range.start, size);
}

static bool is_bound(const struct binding *binding)
{
    return __atomic_load_n(&binding->state, __ATOMIC_ACQUIRE) == BOUND;
}

static void unbind(struct binding *binding)
{
    struct backing *held = binding->held;
    __atomic_store_n(&binding->state, FREE, __ATOMIC_RELEASE);
    backing_release(held);
}

EXPORT cuMulticastUnbind(uint64_t handle, int device, size_t offset, size_t size)
{
    ENTER_OBJECT(handle);
    TRY(device_check(device));
    for (int i = 0; i < MAX_BINDINGS; i++) {
        struct binding *b = &object->header->bindings[i];
        if (is_bound(b) && b->pid == getpid() && b->device == physical[device] &&
            b->offset == offset && b->size == size) {
            unbind(b);
            return OK;
        }
    }
    return INVALID_VALUE;
}

void multicast_forget(struct backing *object)
{
    for (int i = 0; i < MAX_BINDINGS; i++) {
        struct binding *b = &object->header->bindings[i];
        if (is_bound(b) && b->pid == getpid() && b->object == object)
            unbind(b);
    }
}

/* Called without the lock. Memory whose process has died is passed over. */
void multicast_write(struct backing *object, uint64_t offset, const char *bytes, uint64_t size)
{
    LOCK();
    for (int i = 0; i < MAX_BINDINGS; i++) {
        struct binding *b = &object->header->bindings[i];
        struct backing *memory;
        if (!is_bound(b))
            continue;
        uint64_t start = offset > b->offset ? offset : b->offset;
        uint64_t end = MIN(offset + size, b->offset + b->size);
        if (start >= end || backing_open(&memory, &b->origin))
            continue;
        memcpy(memory->bytes + b->memory_offset + (start - b->offset), bytes + (start - offset),
               end - start);
        backing_release(memory);
    }
}
