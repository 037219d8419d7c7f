/* Virtual memory management: reservations, allocations, mappings, and shareable handles. */
#include "sim.h"

struct properties {
    int type, handle_types;
    struct location location;
    void *windows;
    unsigned char compression, rdma, reserved[6];
};
struct fabric_handle { struct origin origin; char unused[64 - sizeof(struct origin)]; };

enum { PINNED = 1 };

static struct table reservations, allocations;

int handle_types_check(uint64_t types)
{
    REQUIRE(!(types & ~(uint64_t)(HANDLE_FD | HANDLE_FABRIC)), INVALID_VALUE);
    return types & HANDLE_FABRIC && !fabric_enabled ? NOT_PERMITTED : OK;
}

uint64_t allocation_new(struct backing *backing)
{
    struct allocation *allocation = handle_new(&allocations, sizeof *allocation);
    allocation->backing = backing;
    allocation->handles = 1;
    return allocation->key.start;
}

/* A `use` of 0 accepts memory and multicast objects alike. */
struct allocation *allocation_find(uint64_t handle, enum use use)
{
    struct allocation *found = table_find(&allocations, handle);
    REQUIRE(found && found->handles, NULL);
    return !use || found->backing->header->use == (int)use ? found : NULL;
}

static void collect(struct allocation *allocation)
{
    if (allocation->handles || allocation->mappings)
        return;
    backing_release(allocation->backing);
    table_remove(&allocations, &allocation->key);
    free(allocation);
}

void allocation_unmapped(struct allocation *allocation)
{
    allocation->mappings--;
    collect(allocation);
}

static int check_properties(const struct properties *properties)
{
    REQUIRE(properties && properties->type == PINNED, INVALID_VALUE);
    REQUIRE(properties->location.type == LOCATION_DEVICE, NOT_SUPPORTED);
    return device_check(properties->location.id);
}

EXPORT cuMemGetAllocationGranularity(size_t *size, const struct properties *properties, int option)
{
    ENTER(NEED_INIT);
    REQUIRE(option == 0 || option == 1, INVALID_VALUE);
    TRY(check_properties(properties));
    *size = GRANULARITY;
    return OK;
}

EXPORT cuMemCreate(uint64_t *handle, size_t size, const struct properties *properties,
                   uint64_t flags)
{
    ENTER(NEED_INIT);
    struct backing *backing;
    TRY(check_properties(properties));
    REQUIRE(size && size % GRANULARITY == 0 && !flags, INVALID_VALUE);
    TRY(handle_types_check(properties->handle_types));
    TRY(backing_create(&backing, USE_VMM, properties->location.id, size));
    backing->header->handle_types = properties->handle_types;
    backing->header->rdma = properties->rdma;
    *handle = allocation_new(backing);
    return OK;
}

EXPORT cuMemRelease(uint64_t handle)
{
    ENTER(NEED_INIT);
    struct allocation *allocation = allocation_find(handle, 0);
    REQUIRE(allocation, INVALID_VALUE);
    allocation->handles--;
    collect(allocation);
    return OK;
}

EXPORT cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                           uint64_t flags)
{
    ENTER(NEED_INIT);
    REQUIRE(size && size % GRANULARITY == 0 && !(alignment & (alignment - 1)) && !flags,
            INVALID_VALUE);
    struct range *range = allocate(sizeof *range);
    if (space_reserve(range, size, alignment, hint)) {
        free(range);
        return OUT_OF_MEMORY;
    }
    table_add(&reservations, range);
    *address = range->start;
    return OK;
}

EXPORT cuMemAddressFree(uint64_t address, size_t size)
{
    ENTER(NEED_INIT);
    struct range *range = table_find(&reservations, address);
    REQUIRE(range && range->start == address && range->size == size &&
            !table_overlaps(&memories, address, size), INVALID_VALUE);
    table_remove(&reservations, range);
    space_free(range);
    free(range);
    return OK;
}

EXPORT cuMemMap(uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    ENTER(NEED_INIT);
    struct allocation *allocation = allocation_find(handle, USE_MULTICAST);
    if (allocation)
        TRY(multicast_await_team(allocation->backing));
    allocation = allocation_find(handle, 0);
    struct range *range = table_find(&reservations, address);
    REQUIRE(allocation && range && size && !flags && (address | size) % GRANULARITY == 0 &&
            size <= end_of(range) - address && !table_overlaps(&memories, address, size),
            INVALID_VALUE);
    REQUIRE(!offset && size == allocation->backing->size, NOT_SUPPORTED);
    struct memory *memory = memory_add(MAPPED, address, size, NULL);
    memory->reservation = range;
    memory->allocation = allocation;
    memory->backing = allocation->backing;
    memory->device = device_ordinal(memory->backing->header->physical);
    if (memory->device < 0) /* on a GPU that only its exporter sees */
        memory->device = 0;
    allocation->mappings++;
    return OK;
}

static int check_whole_mappings(uint64_t address, uint64_t size)
{
    uint64_t next = address;
    while (next < address + size) {
        struct memory *memory = table_find(&memories, next);
        REQUIRE(memory && memory->kind == MAPPED && memory->range.start == next, INVALID_VALUE);
        next = end_of(&memory->range);
    }
    return size && next == address + size ? OK : INVALID_VALUE;
}

/* Does not wait for queued work, which the real driver does not promise either. */
EXPORT cuMemUnmap(uint64_t address, size_t size)
{
    ENTER(NEED_INIT);
    TRY(check_whole_mappings(address, size));
    for (uint64_t next = address; next < address + size;) {
        struct memory *memory = table_find(&memories, next);
        next = end_of(&memory->range);
        memory_remove(memory);
    }
    return OK;
}

EXPORT cuMemSetAccess(uint64_t address, size_t size, const struct access_request *requests,
                      size_t count)
{
    ENTER(NEED_INIT);
    REQUIRE(requests && count, INVALID_VALUE);
    TRY(check_whole_mappings(address, size));
    for (size_t i = 0; i < count; i++) {
        REQUIRE(requests[i].location.type == LOCATION_DEVICE, INVALID_VALUE);
        TRY(device_check(requests[i].location.id));
    }
    for (uint64_t next = address; next < address + size;) {
        struct memory *memory = table_find(&memories, next);
        for (size_t i = 0; i < count; i++)
            memory->access[requests[i].location.id] = requests[i].flags;
        next = end_of(&memory->range);
    }
    return OK;
}

EXPORT cuMemGetAccess(uint64_t *flags, const struct location *location, uint64_t address)
{
    ENTER(NEED_INIT);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(flags && location && location->type == LOCATION_DEVICE && memory &&
            memory->kind == MAPPED, INVALID_VALUE);
    TRY(device_check(location->id));
    *flags = memory->access[location->id];
    return OK;
}

EXPORT cuMemRetainAllocationHandle(uint64_t *handle, void *address)
{
    ENTER(NEED_INIT);
    struct memory *memory = table_find(&memories, (uintptr_t)address);
    REQUIRE(memory && memory->kind == MAPPED, INVALID_VALUE);
    memory->allocation->handles++;
    *handle = memory->allocation->key.start;
    return OK;
}

EXPORT cuMemGetAllocationPropertiesFromHandle(struct properties *properties, uint64_t handle)
{
    ENTER(NEED_INIT);
    struct allocation *allocation = allocation_find(handle, USE_VMM);
    REQUIRE(allocation, INVALID_VALUE);
    struct header *header = allocation->backing->header;
    *properties = (struct properties){
        .type = PINNED, .handle_types = header->handle_types, .rdma = header->rdma,
        .location = {LOCATION_DEVICE, device_ordinal(header->physical)}};
    return OK;
}

EXPORT cuMemExportToShareableHandle(void *shareable, uint64_t handle, int type, uint64_t flags)
{
    ENTER(NEED_INIT);
    struct allocation *allocation = allocation_find(handle, 0);
    REQUIRE(allocation && allocation->backing->own && !flags &&
            (type == HANDLE_FD || type == HANDLE_FABRIC) &&
            allocation->backing->header->handle_types & type, INVALID_VALUE);
    if (type == HANDLE_FD)
        return (*(int *)shareable = backing_fd(allocation->backing)) >= 0 ? OK : OPERATING_SYSTEM;
    struct fabric_handle fabric = {.origin = allocation->backing->header->origin};
    memcpy(shareable, &fabric, sizeof fabric);
    return OK;
}

EXPORT cuMemImportFromShareableHandle(uint64_t *handle, void *shareable, int type)
{
    ENTER(NEED_INIT);
    struct backing *backing;
    struct origin origin;
    TRY(handle_types_check(type));
    if (type == HANDLE_FD) {
        TRY(backing_from_fd(&backing, (int)(intptr_t)shareable));
    } else {
        REQUIRE(type == HANDLE_FABRIC && shareable, INVALID_VALUE);
        TRY(backing_open(&backing, memcpy(&origin, shareable, sizeof origin)));
    }
    if (!(backing->header->handle_types & type)) {
        backing_release(backing);
        return INVALID_VALUE;
    }
    *handle = allocation_new(backing);
    return OK;
}
