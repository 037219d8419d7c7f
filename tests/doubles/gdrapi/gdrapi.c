/* A strict libgdrapi 2.MINOR over the simulated CUDA driver.
 *
 * It gives the real library's codes, has the faults of the real library and module, and aborts on
 * misuse that the real library ignores or leaves undefined. The module has a version of its own.
 * sim_gdrapi.py lists the variables that gdr_open reads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define DEMAND(condition, complaint) ((condition) ? (void)0 : die(__func__, complaint))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define CUDA(name, ...) ((int (*)())driver_symbol(#name))(__VA_ARGS__)
#define GPU_PAGE UINT64_C(65536)
#define CONTEXT_MAGIC 0x67647263
#define MAX_PINS (1 << 20)

enum { NONE, WC, CACHING, DEVICE };
enum { POINTER_ORDINAL = 9, POINTER_RDMA_CAPABLE = 15, CUDA_OUT_OF_MEMORY = 2 };
enum { DEVICE_DMA_BUF_MMAP = 152 };

typedef struct { unsigned long h; } handle_t;

/* Contexts and pins are never reused, so that any use after a close or an unpin is caught. */
struct context {
    int magic;
    pid_t pid;
    bool dmabuf, persistent, coherent, force_pcie;
    int module_minor, fd; /* both are -1 on dma-buf */
    uint64_t next_number;
    size_t pins;
    LIST_HEAD(, pin) live; /* newest first */
};

struct pin {
    struct context *context; /* null once unpinned */
    LIST_ENTRY(pin) link;
    uint64_t number; /* the module's handle */
    uint64_t va, size, reported_size, backing;
    bool unaligned, pcie;
    int fd, ordinal;
    char *pages, *mapping;
    size_t mapped_length;
    int type;
    atomic_int copies;
};

static struct pin pins[MAX_PINS];
static size_t pins_made;
static uint64_t bar1_total = UINT64_C(256) << 20, bar1_used;
static atomic_int in_control;
static struct { char name[32]; int code; } failure;
static pid_t owner;

static _Noreturn void die(const char *function, const char *complaint)
{
    fprintf(stderr, "libgdrapi double: %s: %s\n", function, complaint);
    abort();
}

static void *driver_symbol(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    DEMAND(driver && dlsym(driver, "sim_device_backing"), "needs the simulated CUDA driver");
    return dlsym(driver, name);
}

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 0) : otherwise;
}

static void leave_control(int *unused)
{
    (void)unused;
    in_control = 0;
}

/* Control calls must not overlap. The yield makes an overlap likely if the caller allows one. */
#define CONTROL                                                                  \
    __attribute__((cleanup(leave_control))) int control = 0;                     \
    DEMAND(!atomic_exchange(&in_control, 1), "overlaps another control call"); \
    sched_yield()

static void after_fork(void)
{
    in_control = 0;
    owner = getpid();
}

__attribute__((constructor)) static void start(void)
{
    after_fork();
    pthread_atfork(NULL, NULL, after_fork);
}

static int injected(const char *name)
{
    if (strcmp(failure.name, name))
        return 0;
    failure.name[0] = 0;
    return failure.code;
}

static void check_context(const struct context *context)
{
    DEMAND(context && context->magic == CONTEXT_MAGIC, "unknown or closed context");
    DEMAND(context->pid == owner || context->dmabuf, "use after fork");
}

/* A child may unmap and unpin on dma-buf, as that only drops its own mapping and descriptor. */
static void check_not_forked(const struct context *context)
{
    check_context(context);
    DEMAND(context->pid == owner, "use after fork");
}

static struct pin *find(const struct context *context, handle_t handle)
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
static struct pin *seen_by_module(struct pin *pin)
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

static bool revoked(const struct pin *pin)
{
    if (pin->context->persistent)
        return false;
    uint64_t offset;
    int fd = backing_of(pin->va, 1, &offset);
    return fd < 0 || close(fd) || offset != pin->backing;
}

static bool dmabuf_starts(void)
{
    return MINOR >= 6 && setting("SIM_GDRAPI_LIBCUDA_SO", 1) && !CUDA(cuInit, 0);
}

EXPORT struct context *gdr_open(void)
{
    CONTROL;
    bool forced = MINOR >= 6 && setting("GDRCOPY_USE_DMABUF_MMAP", 0) == 1;
    if (injected("open"))
        return NULL;
    bool module = !forced && setting("SIM_GDRAPI_MODULE", 1);
    int fd = module ? open("/dev/null", O_RDWR | O_CLOEXEC) : -1;
    bool dmabuf = fd < 0;
    if (dmabuf && !dmabuf_starts())
        return NULL;
    int minor = dmabuf ? -1 : (int)setting("SIM_GDRAPI_MODULE_MINOR", MINOR);
    bool persistent = dmabuf || (minor >= 4 && setting("SIM_GDRAPI_PERSISTENT", minor >= 5));
    struct context *context = malloc(sizeof *context);
    *context = (struct context){
        .magic = CONTEXT_MAGIC,
        .pid = owner,
        .dmabuf = dmabuf,
        .persistent = persistent,
        .coherent = setting("SIM_GDRAPI_COHERENT", 0),
        .force_pcie = dmabuf || (minor >= 5 && persistent && setting("SIM_GDRAPI_FORCE_PCIE", 1)),
        .module_minor = minor,
        .fd = fd,
    };
    return context;
}

EXPORT int gdr_close(struct context *context)
{
    CONTROL;
    check_not_forked(context);
    DEMAND(!context->pins, "pins are still live");
    if (context->fd >= 0)
        close(context->fd);
    context->magic = 0;
    return 0;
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

EXPORT void gdr_runtime_get_version(int *major, int *minor)
{
    *major = 2;
    *minor = MINOR;
}

EXPORT int gdr_driver_get_version(struct context *context, int *major, int *minor)
{
    check_context(context);
    DEMAND(!context->dmabuf, "there is no module on dma-buf");
    DEMAND(context->fd > 0, "the module's descriptor is 0");
    *major = 2;
    *minor = context->module_minor;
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

EXPORT int gdr_map_v2(struct context *context, handle_t handle, void **start, size_t size, int type)
{
    return map(context, handle, start, size, type);
}

EXPORT int gdr_get_attribute(struct context *context, int attribute, int *value)
{
    check_context(context);
    if (attribute < 1 || attribute > (MINOR >= 6 ? 3 : 2))
        return EINVAL;
    /* A module before 2.5 cannot be asked, and the library then answers 0. */
    bool answers = context->dmabuf || context->module_minor >= 5;
    *value = attribute == 3   ? context->dmabuf
             : attribute == 2 ? context->force_pcie
                              : answers && context->persistent;
    return 0;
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

EXPORT void sim_gdr_fail(const char *name, int code)
{
    snprintf(failure.name, sizeof failure.name, "%s", name);
    failure.code = code;
}

EXPORT uint64_t sim_gdr_bar1_used(void) { return bar1_used; }
EXPORT uint64_t sim_gdr_pins_made(void) { return pins_made; }

EXPORT uint64_t sim_gdr_resize_bar1(uint64_t total)
{
    uint64_t before = bar1_total;
    bar1_total = total;
    return before;
}

/* The part of NVML that reports on BAR1, for tests that name this library in its place. */
EXPORT int nvmlInit_v2(void) { return 0; }
EXPORT int nvmlShutdown(void) { return 0; }

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device)
{
    unsigned part;
    *device = &bar1_total;
    return sscanf(bus_id, "%*x:%*x:%*x.%x", &part) == 1 ? 0 : 2;
}

EXPORT int nvmlDeviceGetBAR1MemoryInfo(void *device, uint64_t figures[3])
{
    DEMAND(device == &bar1_total, "unknown device");
    memcpy(figures, (uint64_t[]){bar1_total, bar1_total - bar1_used, bar1_used}, 24);
    return 0;
}
