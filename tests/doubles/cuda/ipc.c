/* Legacy IPC: another process maps a cuMemAlloc allocation. */
#include "sim.h"

struct ipc_handle { struct origin origin; uint64_t id, offset, size, unused[2]; };
_Static_assert(sizeof(struct ipc_handle) == 64, "CUipcMemHandle has 64 bytes");

enum { LAZY_PEER_ACCESS = 1 };

EXPORT cuIpcGetMemHandle(struct ipc_handle *handle, uint64_t address)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory && memory->kind == DEVICE && !memory->pool, INVALID_VALUE);
    struct header *header = memory->backing->header;
    uint64_t offset = memory->range.start - memory->mapping.start;
    header->exported[offset / UNIT] = memory->id;
    *handle = (struct ipc_handle){header->origin, memory->id, offset, memory->range.size, {0}};
    return OK;
}

static struct memory *already_open(const struct ipc_handle *handle)
{
    for (size_t i = 0; i < memories.count; i++) {
        struct memory *memory = (struct memory *)memories.items[i];
        if (memory->kind == IMPORTED && memory->exporter_id == handle->id && !memory->freeing &&
            memory->context == current() &&
            !memcmp(&memory->backing->header->origin, &handle->origin, sizeof handle->origin))
            return memory;
    }
    return NULL;
}

static int import(struct memory **result, struct backing *backing, const struct ipc_handle *handle,
                  unsigned flags)
{
    struct header *header = backing->header;
    int device = device_ordinal(header->physical);
    REQUIRE(header->use == USE_BLOCK && handle->offset < GRANULARITY && handle->id &&
            header->exported[handle->offset / UNIT] == handle->id && handle->size &&
            handle->size <= backing->size - handle->offset, INVALID_VALUE);
    REQUIRE(device >= 0, INVALID_DEVICE);
    if (device != current()->device && flags & LAZY_PEER_ACCESS)
        current()->peers |= 1u << device;
    REQUIRE(device == current()->device || current()->peers >> device & 1, PEER_ACCESS_NOT_ENABLED);
    struct range *range = allocate(sizeof *range);
    if (space_reserve(range, backing->size, 0, 0)) {
        free(range);
        return OUT_OF_MEMORY;
    }
    struct memory *memory = *result =
        memory_add(IMPORTED, range->start + handle->offset, handle->size, current());
    memory->mapping = *range;
    memory->reservation = range;
    memory->device = device;
    memory->exporter_id = handle->id;
    memory->backing = backing;
    backing->references++;
    return OK;
}

EXPORT cuIpcOpenMemHandle_v2(uint64_t *address, struct ipc_handle handle, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(flags <= LAZY_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(handle.origin.pid != getpid(), INVALID_CONTEXT);
    struct memory *memory = already_open(&handle);
    if (!memory) {
        struct backing *backing;
        TRY(backing_open(&backing, &handle.origin));
        int error = import(&memory, backing, &handle, flags);
        backing_release(backing);
        TRY(error);
    }
    memory->opened++;
    *address = memory->range.start;
    return OK;
}

EXPORT cuIpcCloseMemHandle(uint64_t address)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory = table_find(&memories, address);
    if (!memory || memory->range.start != address || memory->opened <= 1)
        return memory_free(address, 1 << IMPORTED, INVALID_VALUE);
    memory->opened--;
    return OK;
}
