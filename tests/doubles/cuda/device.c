/* The devices: H100s with less memory. */
#include "sim.h"

#include <stdio.h>

int device_count, physical[MAX_DEVICES];
bool fabric_enabled, multicast_enabled;
uint64_t device_used[MAX_DEVICES];

enum { PCI_BUS = 33, MULTICAST_SUPPORTED = 132, ATTRIBUTE_COUNT = 148, FIRST_BUS = 0xe0 };
enum { DMA_BUF_MMAP_SUPPORTED = 152 };

/* By CUdevice_attribute; the rest are 0. */
static const int attributes[ATTRIBUTE_COUNT] = {
    [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64,    /* block limits */
    [5] = INT32_MAX, [6] = 65535, [7] = 65535,       /* grid limits */
    [8] = 49152, [10] = 32, [16] = 132, [39] = 2048, /* shared memory, warp, multiprocessors */
    [15] = 1, [31] = 1, [40] = 3, [78] = 1,          /* overlap, copy engines, priorities */
    [19] = 1, [41] = 1, [91] = 1,                    /* mapped host memory, one address space */
    [75] = 9, [76] = 0,                              /* compute capability */
    [83] = 1, [89] = 1,                              /* managed memory */
    [99] = 1, [113] = 1,                             /* host registration, also read-only */
    [102] = 1, [103] = 1, [128] = 1,                 /* VMM, with descriptors and fabric */
    [110] = 1, [116] = 1, [124] = 1,                 /* GPUDirect RDMA, dma-buf */
    [115] = 1, [119] = HANDLE_FD,                    /* pools */
    [125] = 1, [131] = -1,                           /* IPC events, no NUMA node of its own */
};

static int setting(const char *name, int otherwise)
{
    const char *text = getenv(name);
    return text && *text ? atoi(text) : otherwise;
}

int devices_start(void)
{
    int present = MIN(setting("SIM_CUDA_DEVICES", 2), MAX_DEVICES);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    fabric_enabled = setting("SIM_CUDA_FABRIC", 0);
    multicast_enabled = setting("SIM_CUDA_MULTICAST", 0);
    for (device_count = 0; device_count < present; device_count++) {
        long number = device_count;
        if (visible) {
            char *rest;
            number = strtol(visible, &rest, 10);
            if (rest == visible || number < 0 || number >= present)
                break;
            visible = rest + (*rest == ',');
        }
        physical[device_count] = (int)number;
    }
    return device_count ? OK : NO_DEVICE;
}

int device_check(int device)
{
    return device >= 0 && device < device_count ? OK : INVALID_DEVICE;
}

int device_ordinal(int physical_number)
{
    for (int device = 0; device < device_count; device++)
        if (physical[device] == physical_number)
            return device;
    return -1;
}

EXPORT cuDeviceGetCount(int *count)
{
    ENTER(NEED_INIT);
    *count = device_count;
    return OK;
}

EXPORT cuDeviceGet(int *device, int ordinal)
{
    ENTER(NEED_INIT);
    TRY(device_check(ordinal));
    *device = ordinal;
    return OK;
}

EXPORT cuDeviceGetName(char *name, int length, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    snprintf(name, length, "Simulated GPU");
    return OK;
}

EXPORT cuDeviceGetUuid_v2(char *uuid, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    /* The zero byte catches code that takes a UUID for a string. */
    memcpy(uuid, "sim\0\xff-cuda-gpu-", 15);
    uuid[15] = (char)physical[device];
    return OK;
}

EXPORT cuDeviceGetPCIBusId(char *text, int length, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    snprintf(text, length, "0000:%02X:00.0", FIRST_BUS + physical[device]);
    return OK;
}

EXPORT cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    *bytes = DEVICE_BYTES;
    return OK;
}

EXPORT cuDeviceGetAttribute(int *value, int attribute, int device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    if (attribute == DMA_BUF_MMAP_SUPPORTED) { /* from CUDA 13.3, for the libgdrapi double */
        *value = setting("SIM_CUDA_DMABUF_MMAP", 1);
        return OK;
    }
    REQUIRE(attribute > 0 && attribute < ATTRIBUTE_COUNT, INVALID_VALUE);
    *value = attribute == PCI_BUS               ? FIRST_BUS + physical[device]
             : attribute == MULTICAST_SUPPORTED ? multicast_enabled
                                                : attributes[attribute];
    return OK;
}

EXPORT cuDeviceCanAccessPeer(int *can, int device, int peer)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    TRY(device_check(peer));
    *can = device != peer;
    return OK;
}

EXPORT cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(NEED_CONTEXT);
    if (available)
        *available = DEVICE_BYTES - device_used[current()->device];
    if (total)
        *total = DEVICE_BYTES;
    return OK;
}

EXPORT sim_device_bytes_used(int device, uint64_t *bytes)
{
    LOCK();
    REQUIRE(device >= 0 && device < MAX_DEVICES, INVALID_DEVICE);
    *bytes = device_used[device];
    return OK;
}
