/* Pinning GPU memory within the room in BAR1, and what the library tells of a pin. */
#include "gdr.h"

static struct pin pins[MAX_PINS];
static size_t pins_made;
uint64_t bar1_total = UINT64_C(256) << 20, bar1_used;

struct pin *find(const struct context *context, handle_t handle)
{
    size_t offset = handle.h - (uintptr_t)pins;
    DEMAND(offset < sizeof pins && offset % sizeof *pins == 0, "unknown handle");
    struct pin *pin = (struct pin *)handle.h;
    DEMAND(pin->context, "the handle was unpinned");
    check_context(pin->context);
    DEMAND(!context || context == pin->context, "the handle is another context's");
    return pin;
}

/* Return the pin that the module takes a handle for. The library keeps only 32 bits of the
 * module's number, and a search that finds nothing ends on the oldest pin. */
struct pin *seen_by_module(struct pin *pin)
{
    if (pin->context->dmabuf)
        return pin;
    struct pin *found = LIST_FIRST(&pin->context->live);
    while (found->number != (uint32_t)pin->number && LIST_NEXT(found, link))
        found = LIST_NEXT(found, link);
    return found;
}

static uint64_t page_of(const struct context *context)
{
    return context->dmabuf ? (uint64_t)getpagesize() : GPU_PAGE;
}

/* Return a descriptor for the pages, and their offset in it. Offsets are never reused, so an
 * offset identifies the pages. */
static int backing_of(uint64_t va, uint64_t size, uint64_t *offset)
{
    int fd;
    uint64_t id, lead = va % GPU_PAGE;
    if (CUDA(sim_device_backing, va - lead, lead + size, &fd, offset, &id))
        return -1;
    *offset += lead;
    return fd;
}

bool revoked(const struct pin *pin)
{
    if (pin->context->persistent)
        return false;
    uint64_t offset;
    int fd = backing_of(pin->va, 1, &offset);
    return fd < 0 || close(fd) || offset != pin->backing;
}

/* This follows the real dma-buf back end, which also returns raw CUresults as its errors. */
static int export_dmabuf(struct pin *pin)
{
    int status = CUDA(cuPointerGetAttribute, &pin->ordinal, POINTER_ORDINAL, pin->va);
    if (status)
        return status;
    void *current, *borrowed;
    CUDA(cuCtxGetCurrent, &current);
    if (!current) {
        CUDA(cuDevicePrimaryCtxRetain, &borrowed, pin->ordinal);
        CUDA(cuCtxSetCurrent, borrowed);
    }
    status = CUDA(cuMemGetHandleForAddressRange, &pin->fd, pin->va, pin->size, 1,
                  (uint64_t)pin->pcie);
    if (!current) {
        CUDA(cuCtxSetCurrent, NULL);
        CUDA(cuDevicePrimaryCtxRelease_v2, pin->ordinal);
    }
    return status;
}

/* Number a pin as the module does. Its 2.4 stands for 2.4.1, the last that does not round the
 * length. In 2.3, a pin shorter than a host page does not advance the counter. */
static void number_pin(struct pin *pin, uint64_t end)
{
    struct context *context = pin->context;
    bool rounds = context->dmabuf || context->module_minor >= 5;
    pin->reported_size = rounds ? pin->size : end - pin->va;
    uint64_t pages = pin->reported_size / getpagesize();
    pin->number = context->next_number;
    context->next_number += pages ? pages : context->module_minor >= 4;
}

static int pin_buffer(struct context *context, uint64_t address, size_t size, bool pcie,
                      handle_t *handle)
{
    CONTROL;
    check_not_forked(context);
    DEMAND(size, "size 0");
    DEMAND(pins_made < MAX_PINS, "too many pins for the double");
    int status = injected("pin"), capable = 1;
    if (status)
        return status;
    if (!handle || !address)
        return EINVAL;
    uint64_t page = page_of(context), va = address / page * page;
    struct pin pin = {.context = context, .va = va, .size = ROUND_UP(address + size, page) - va,
                      .unaligned = va != address, .pcie = pcie, .fd = -1};
    if (!context->dmabuf) {
        CUDA(cuPointerGetAttribute, &capable, POINTER_RDMA_CAPABLE, address);
        if (!capable || (pcie && !(context->coherent && context->force_pcie)))
            return EINVAL;
    }
    if (bar1_used + pin.size > bar1_total)
        return context->dmabuf ? CUDA_OUT_OF_MEMORY : ENOMEM;
    int fd = backing_of(va, pin.size, &pin.backing);
    if (fd < 0)
        return context->dmabuf ? 1 : EINVAL;
    pin.pages = mmap(NULL, pin.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, pin.backing);
    DEMAND(pin.pages != MAP_FAILED, "cannot map the simulated pages");
    madvise(pin.pages, pin.size, MADV_DONTFORK);
    close(fd);
    if (context->dmabuf && (status = export_dmabuf(&pin))) {
        munmap(pin.pages, pin.size);
        return status;
    }
    bar1_used += pin.size;
    context->pins++;
    number_pin(&pin, address + size);
    memcpy(&pins[pins_made], &pin, sizeof pin);
    LIST_INSERT_HEAD(&context->live, &pins[pins_made], link);
    handle->h = (uintptr_t)&pins[pins_made++];
    return 0;
}

EXPORT int gdr_pin_buffer(struct context *context, unsigned long address, size_t size,
                          uint64_t p2p_token, uint32_t va_space, handle_t *handle)
{
    DEMAND(!p2p_token && !va_space, "tokens are obsolete");
    return pin_buffer(context, address, size, false, handle);
}

EXPORT int gdr_unpin_buffer(struct context *context, handle_t handle)
{
    CONTROL;
    check_context(context);
    struct pin *pin = find(context, handle);
    DEMAND(!pin->mapping, "still mapped");
    DEMAND(seen_by_module(pin) == pin, "the module would unpin another pin");
    LIST_REMOVE(pin, link);
    munmap(pin->pages, pin->size);
    if (pin->fd >= 0)
        close(pin->fd);
    bar1_used -= pin->size;
    context->pins--;
    pin->context = NULL;
    return injected("unpin");
}

/* The fields are written by offset, so that the shim's struct is checked against the ABI and not
 * against a second copy of its declaration. */
static void fill_info(const struct pin *pin, char *info)
{
    memset(info, 0xff, 40);
    memcpy(info, &pin->va, 8);
    memcpy(info + 8, &pin->reported_size, 8);
    memcpy(info + 16, &(uint32_t){page_of(pin->context)}, 4);
    memcpy(info + 36, &(uint32_t){~3u | (pin->type != NONE) | (pin->type == WC) << 1}, 4);
}

EXPORT int gdr_get_info(struct context *context, handle_t handle, void *info)
{
    const struct pin *pin = seen_by_module(find(context, handle));
    if (context->dmabuf)
        return EBADF;
    fill_info(pin, info);
    return 0;
}

EXPORT int gdr_get_callback_flag(struct context *context, handle_t handle, int *flag)
{
    *flag = revoked(seen_by_module(find(context, handle)));
    return 0;
}

#if MINOR >= 4
EXPORT int gdr_get_info_v2(struct context *context, handle_t handle, char *info)
{
    const struct pin *pin = seen_by_module(find(context, handle));
    fill_info(pin, info);
    memcpy(info + 40, &pin->type, 4);
    return 0;
}
#endif

#if MINOR >= 5
EXPORT int gdr_pin_buffer_v2(struct context *context, unsigned long address, size_t size,
                             uint32_t flags, handle_t *handle)
{
    DEMAND(flags <= 1, "unknown flags");
    return pin_buffer(context, address, size, flags, handle);
}
#endif

EXPORT uint64_t sim_gdr_bar1_used(void) { return bar1_used; }
EXPORT uint64_t sim_gdr_pins_made(void) { return pins_made; }

EXPORT uint64_t sim_gdr_resize_bar1(uint64_t total)
{
    uint64_t before = bar1_total;
    bar1_total = total;
    return before;
}
