/* Legacy CUDA IPC. A model has hundreds of allocations, each of which takes several driver calls on
 * either side, and loading cuda-python takes longer than all of those calls together. */
#include "api.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

enum { BUFFER_ID = 7, IS_LEGACY_CAPABLE = 10 }; /* of a pointer */
enum { POSIX_DESCRIPTOR_SUPPORTED = 103 };      /* of a device */
enum { CAPTURE_RELAXED = 2, LAZY_PEER_ACCESS = 1 };
enum { OUT_OF_MEMORY = 2, NOT_FOUND = 500 };

typedef struct {
    char bytes[64];
} ipc_handle;

/* Each row has the member of `driver`, the driver's symbol, and the parameters. */
#define FUNCTIONS(F)                                                                               \
    F(uuid, "cuDeviceGetUuid_v2", char *, int)                                                     \
    F(total_memory, "cuDeviceTotalMem_v2", size_t *, int)                                          \
    F(device_attribute, "cuDeviceGetAttribute", int *, int, int)                                   \
    F(attribute, "cuPointerGetAttribute", void *, int, uintptr_t)                                  \
    F(range, "cuMemGetAddressRange_v2", uintptr_t *, size_t *, uintptr_t)                          \
    F(get_handle, "cuIpcGetMemHandle", char *, uintptr_t)                                          \
    F(open, "cuIpcOpenMemHandle_v2", uintptr_t *, ipc_handle, unsigned)                            \
    F(close, "cuIpcCloseMemHandle", uintptr_t)                                                     \
    F(alloc, "cuMemAlloc_v2", uintptr_t *, size_t)                                                 \
    F(free, "cuMemFree_v2", uintptr_t)                                                             \
    F(synchronize, "cuCtxSynchronize", void)                                                       \
    F(current, "cuCtxGetCurrent", uintptr_t *)                                                     \
    F(push, "cuCtxPushCurrent_v2", uintptr_t)                                                      \
    F(pop, "cuCtxPopCurrent_v2", uintptr_t *)                                                      \
    F(capture_mode, "cuThreadExchangeStreamCaptureMode", int *)

#define MEMBER(member, symbol, ...) int (*member)(__VA_ARGS__);
static struct { FUNCTIONS(MEMBER) } driver;
static bool loaded;

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    loaded = library;
#define RESOLVE(member, symbol, ...)                                                               \
    loaded = loaded && (*(void **)&driver.member = dlsym(library, symbol));
    FUNCTIONS(RESOLVE)
}

static int find_driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return loaded ? 0 : NOT_FOUND;
}

#define CALL(member, ...) (find_driver() ?: driver.member(__VA_ARGS__))

/* Returns 0 for an address that is not mapped. */
static uint64_t attribute(uintptr_t address, int key)
{
    uint64_t value = 0;
    return CALL(attribute, &value, key, address) ? 0 : value;
}

md_ipc_gpu md_ipc_describe_gpu(int device)
{
    md_ipc_gpu gpu = {0};
    int supported = 0;
    gpu.status = CALL(uuid, gpu.uuid, device) ?: CALL(total_memory, &gpu.memory, device);
    gpu.shares_by_descriptor =
        !CALL(device_attribute, &supported, POSIX_DESCRIPTOR_SUPPORTED, device) && supported;
    return gpu;
}

uint64_t md_ipc_buffer_id(uintptr_t address) { return attribute(address, BUFFER_ID); }

md_ipc_chunk md_ipc_find(uintptr_t address)
{
    md_ipc_chunk chunk = {0};
    chunk.status = CALL(range, &chunk.address, &chunk.size, address);
    chunk.id = attribute(address, BUFFER_ID);
    chunk.legacy = attribute(address, IS_LEGACY_CAPABLE);
    return chunk;
}

int md_ipc_get_handle(uintptr_t address, char *handle) { return CALL(get_handle, handle, address); }

int md_ipc_synchronize(void) { return CALL(synchronize); }

/* cuMemFree waits for the whole context, and is the only such wait that a capture allows. */
int md_ipc_drain(void)
{
    uintptr_t scratch;
    int status = CALL(alloc, &scratch, 1);
    return status == OUT_OF_MEMORY ? CALL(synchronize) : status ?: CALL(free, scratch);
}

md_ipc_mapping md_ipc_open(const char *handle)
{
    md_ipc_mapping mapping = {0};
    ipc_handle copy;
    memcpy(&copy, handle, sizeof copy);
    mapping.status =
        CALL(current, &mapping.context) ?: CALL(open, &mapping.address, copy, LAZY_PEER_ACCESS);
    if (mapping.status)
        return mapping;
    uintptr_t base;
    size_t size;
    if (!driver.range(&base, &size, mapping.address))
        mapping.size = base + size - mapping.address;
    mapping.id = attribute(mapping.address, BUFFER_ID);
    return mapping;
}

bool md_ipc_has_ended(md_ipc_mapping mapping)
{
    return mapping.id && attribute(mapping.address, BUFFER_ID) != mapping.id;
}

/* Failures are ignored: after a fault every call fails, and there is nothing left to undo. */
void md_ipc_close(md_ipc_mapping mapping)
{
    int mode = CAPTURE_RELAXED;
    if (mapping.status || md_ipc_has_ended(mapping) || driver.capture_mode(&mode))
        return;
    if (!driver.push(mapping.context)) {
        driver.close(mapping.address);
        driver.pop(&mapping.context);
    }
    driver.capture_mode(&mode);
}
