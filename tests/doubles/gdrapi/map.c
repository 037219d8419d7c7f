/* Mapping a pin for the CPU, and copying through the mapping. */
#include "gdr.h"

static int map(struct context *context, handle_t handle, void **start, size_t size, int type)
{
    CONTROL;
    check_not_forked(context);
    struct pin *pin = find(context, handle), *seen = seen_by_module(pin);
    int usual = context->coherent && !pin->pcie ? CACHING : WC;
    if (pin->mapping)
        return EAGAIN;
    *start = (void *)GPU_PAGE; /* A failure leaves an invalid pointer here. */
    int status = injected("map");
    if (status)
        return status;
    if (type < NONE || type > DEVICE || seen->unaligned || seen->mapping || !size || revoked(seen))
        return EINVAL;
    int mappable = !context->dmabuf;
    if (context->dmabuf)
        CUDA(cuDeviceGetAttribute, &mappable, DEVICE_DMA_BUF_MMAP, pin->ordinal);
    if (!mappable)
        return EOPNOTSUPP;
    DEMAND(size <= pin->size || !context->dmabuf, "larger than the pin");
    /* Neither dma-buf nor a module before 2.5 offers a choice of type. */
    if (size > seen->size || (context->module_minor < 5 && type && type != usual))
        return EINVAL;
    if (type == DEVICE || (type == CACHING && usual != CACHING))
        return EOPNOTSUPP;
    pin->mapping = *start = mremap(seen->pages, 0, size, MREMAP_MAYMOVE);
    DEMAND(pin->mapping != MAP_FAILED, "cannot map the simulated pages");
    if (context->dmabuf)
        madvise(pin->mapping, size, MADV_DOFORK);
    pin->mapped_length = size;
    pin->type = type ? type : usual;
    return 0;
}

EXPORT int gdr_map(struct context *context, handle_t handle, void **start, size_t size)
{
    return map(context, handle, start, size, NONE);
}

EXPORT int gdr_unmap(struct context *context, handle_t handle, void *start, size_t size)
{
    CONTROL;
    check_context(context);
    struct pin *pin = find(context, handle);
    if (!pin->mapping)
        return EINVAL;
    DEMAND(start == pin->mapping && size == pin->mapped_length, "not what was mapped");
    DEMAND(!pin->copies || context->pid != owner, "a copy is in progress");
    munmap(start, size);
    pin->mapping = NULL;
    pin->type = NONE;
    return injected("unmap");
}

/* Short copies go slowly, byte by byte, because the real library does not promise atomic ones. */
static int copy(handle_t handle, volatile char *to, const volatile char *from, size_t size,
                const void *mapped)
{
    struct pin *pin = find(NULL, handle);
    check_not_forked(pin->context);
    if (!pin->mapping)
        return EINVAL;
    pin->copies++;
    size_t offset = (uintptr_t)mapped - (uintptr_t)pin->mapping;
    DEMAND(offset <= pin->mapped_length && size <= pin->mapped_length - offset,
           "outside the mapping");
    DEMAND(!revoked(pin), "the memory was freed: this is a SIGBUS");
    if (size > 8)
        memcpy((char *)to, (const char *)from, size);
    for (size_t i = 0; size <= 8 && i < size; i++) {
        to[i] = from[i];
        if (i == 1)
            sched_yield();
    }
    pin->copies--;
    return 0;
}

EXPORT int gdr_copy_to_mapping(handle_t handle, void *mapped, const void *host, size_t size)
{
    return copy(handle, mapped, host, size, mapped);
}

EXPORT int gdr_copy_from_mapping(handle_t handle, void *host, const void *mapped, size_t size)
{
    return copy(handle, host, mapped, size, mapped);
}

#if MINOR >= 5
EXPORT int gdr_map_v2(struct context *context, handle_t handle, void **start, size_t size, int type)
{
    return map(context, handle, start, size, type);
}

EXPORT int gdr_get_mapping_type_string(int type, const char **name)
{
    static const char *const names[] = {"None", "Write Combining", "Caching", "Device"};
    if (type < NONE || type > DEVICE)
        return EINVAL;
    *name = names[type];
    return 0;
}
#endif
