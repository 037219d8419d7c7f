/* What the driver says about an address. */
#include "sim.h"

#include <fcntl.h>
#include <stdio.h>

enum {
    CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER, SYNC_MEMOPS = 6, BUFFER_ID,
    IS_MANAGED, DEVICE_ORDINAL, IS_LEGACY_IPC_CAPABLE, RANGE_START, RANGE_SIZE, IS_MAPPED,
    ALLOWED_HANDLE_TYPES, IS_RDMA_CAPABLE, ACCESS_FLAGS, MEMPOOL_HANDLE, MAPPING_SIZE,
    MAPPING_BASE, MEMORY_BLOCK_ID,
};
enum { TYPE_HOST = 1, TYPE_DEVICE = 2, NO_ORDINAL = -2 };

static size_t width_of(int attribute)
{
    switch (attribute) {
    case MEMORY_TYPE: case SYNC_MEMOPS: case IS_MANAGED: case DEVICE_ORDINAL:
    case IS_LEGACY_IPC_CAPABLE: case IS_MAPPED: case IS_RDMA_CAPABLE: case ACCESS_FLAGS:
        return 4;
    case CONTEXT: case DEVICE_POINTER: case HOST_POINTER: case BUFFER_ID: case RANGE_START:
    case RANGE_SIZE: case ALLOWED_HANDLE_TYPES: case MEMPOOL_HANDLE: case MAPPING_SIZE:
    case MAPPING_BASE: case MEMORY_BLOCK_ID:
        return 8;
    }
    return 0;
}

static uint64_t value_of(const struct memory *m, int attribute, uint64_t address)
{
    const struct range *range = m->kind == MAPPED ? m->reservation : &m->range;
    switch (attribute) {
    case CONTEXT: return (uintptr_t)m->context;
    case MEMORY_TYPE: return m->kind >= HOST_ALLOCATED ? TYPE_HOST : TYPE_DEVICE;
    case DEVICE_POINTER: return address;
    case HOST_POINTER: return on_device(m) ? 0 : address;
    case SYNC_MEMOPS: return m->sync_memops;
    case BUFFER_ID: return m->id;
    case IS_MANAGED: return m->kind == MANAGED;
    case DEVICE_ORDINAL: return m->device;
    case IS_LEGACY_IPC_CAPABLE: return m->kind == DEVICE && !m->pool;
    case RANGE_START: return range->start;
    case RANGE_SIZE: return range->size;
    case IS_MAPPED: return 1;
    case MEMPOOL_HANDLE: return (uintptr_t)m->pool;
    case MAPPING_SIZE: return m->mapping.size;
    case MAPPING_BASE: return m->mapping.start;
    case MEMORY_BLOCK_ID: return m->backing ? m->backing->header->origin.offset + 1 : m->id;
    case ALLOWED_HANDLE_TYPES:
        return m->backing && !m->pool ? m->backing->header->handle_types : 0;
    case IS_RDMA_CAPABLE:
        return m->kind == MAPPED ? m->backing->header->rdma : m->kind == DEVICE && !m->pool;
    default:
        return m->kind == MAPPED ? m->access[current() ? current()->device : m->device]
               : m->read_only    ? ACCESS_READ
                                 : ACCESS_READ_WRITE;
    }
}

static int store(void *data, int attribute, uint64_t value)
{
    uint32_t narrow = (uint32_t)value;
    size_t width = width_of(attribute);
    REQUIRE(data && width, INVALID_VALUE);
    memcpy(data, width == 4 ? (void *)&narrow : (void *)&value, width);
    return OK;
}

EXPORT cuPointerGetAttribute(void *data, int attribute, uint64_t address)
{
    ENTER(NEED_INIT);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory && !(attribute == HOST_POINTER && on_device(memory)), INVALID_VALUE);
    return store(data, attribute, value_of(memory, attribute, address));
}

EXPORT cuPointerGetAttributes(unsigned count, const int *attributes, void **data, uint64_t address)
{
    ENTER(NEED_INIT);
    REQUIRE(count && attributes && data, INVALID_VALUE);
    struct memory *memory = table_find(&memories, address);
    for (unsigned i = 0; i < count; i++) {
        uint64_t unknown = attributes[i] == DEVICE_ORDINAL ? NO_ORDINAL : 0;
        uint64_t value = memory ? value_of(memory, attributes[i], address) : unknown;
        TRY(store(data[i], attributes[i], value));
    }
    return OK;
}

EXPORT cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address)
{
    ENTER(NEED_INIT);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory && value && attribute == SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(memory->kind != MAPPED, NOT_SUPPORTED);
    memory->sync_memops = *value;
    return OK;
}

EXPORT cuMemGetAddressRange_v2(uint64_t *base, size_t *size, uint64_t address)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory, NOT_FOUND);
    if (base)
        *base = memory->range.start;
    if (size)
        *size = memory->range.size;
    return OK;
}

/* Like a dma-buf of this driver, the descriptor has the range's size and cannot be mapped. */
EXPORT cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, int type,
                                     uint64_t flags)
{
    ENTER(NEED_CONTEXT);
    enum { DMA_BUF = 1 };
    REQUIRE(fd && type == DMA_BUF && flags <= 1 && address + size > address &&
            !((address | size) % HOST_PAGE), INVALID_VALUE);
    for (uint64_t next = address; next < address + size;) {
        REQUIRE(table_overlaps(&memories, next, HOST_PAGE), INVALID_VALUE);
        struct memory *memory = (struct memory *)memories.items[table_index(&memories, next)];
        REQUIRE(on_device(memory) && (next == address || memory->kind == MAPPED), INVALID_VALUE);
        next = ROUND_UP(end_of(&memory->range), HOST_PAGE);
    }
    char path[64];
    int file = memfd_create("sim-dmabuf", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    *fd = ftruncate(file, size) ? -1 : open(path, O_WRONLY | O_CLOEXEC);
    close(file);
    return *fd >= 0 ? OK : OPERATING_SYSTEM;
}
