/* The driver's functions that are called too often, or from too many threads, for Python. */
#pragma once

#include "cuda_api.h"

#include <stddef.h>

enum {
    MD_CUDA_INVALID_VALUE = 1,
    MD_CUDA_OUT_OF_MEMORY = 2,
    MD_CUDA_INVALID_DEVICE = 101,
    MD_CUDA_NOT_READY = 600,
    MD_CUDA_CONTEXT_IS_DESTROYED = 709,
    MD_CUDA_CAPTURE_IMPLICIT = 906,
};
/* Flags for events, streams and host allocations. */
enum { MD_CUDA_NO_TIMING = 2, MD_CUDA_NON_BLOCKING = 1, MD_CUDA_PORTABLE_AND_MAPPED = 1 | 2 };
/* Handles up to this one name a default stream. */
enum { MD_CUDA_PER_THREAD_STREAM = 2 };
/* Flags for a graph's user object: its destructor need not wait, and the graph takes it over. */
enum { MD_CUDA_NO_DESTRUCTOR_SYNC = 1, MD_CUDA_OBJECT_MOVE = 1 };
enum { MD_MAX_DEVICES = 64 };

typedef void *md_handle; /* a context, stream, event, module or function */

/* CUDA_MEMCPY2D. With the type MD_CUDA_UNIFIED, `address` may be host or GPU memory. */
enum { MD_CUDA_UNIFIED = 4 };
typedef struct {
    struct {
        size_t x, y;
        int type;
        void *host;
        uintptr_t address;
        md_handle array;
        size_t pitch;
    } src, dst;
    size_t width, height;
} md_copy_2d;

/* CUmemcpyAttributes. */
typedef struct {
    int order, hints[4];
    unsigned flags;
} md_batch_options;
enum { MD_CUDA_IN_STREAM_ORDER = 1, MD_CUDA_SPARE_COMPUTE = 1 };

/* Each row has the member of `md_cuda`, the driver's symbol, and the parameters. */
#define MD_CUDA_FUNCTIONS(F)                                                                   \
    F(error_name, "cuGetErrorName", int, const char **)                                        \
    F(start, "cuInit", unsigned)                                                               \
    F(device_count, "cuDeviceGetCount", int *)                                                 \
    F(primary_state, "cuDevicePrimaryCtxGetState", int, unsigned *, int *)                     \
    F(primary_retain, "cuDevicePrimaryCtxRetain", md_handle *, int)                            \
    F(context_current, "cuCtxGetCurrent", md_handle *)                                         \
    F(context_device, "cuCtxGetDevice", int *)                                                 \
    F(context_id, "cuCtxGetId", md_handle, unsigned long long *)                               \
    F(context_push, "cuCtxPushCurrent_v2", md_handle)                                          \
    F(context_pop, "cuCtxPopCurrent_v2", md_handle *)                                          \
    F(capture_mode, "cuThreadExchangeStreamCaptureMode", int *)                                \
    F(pointer_attribute, "cuPointerGetAttribute", void *, int, uintptr_t)                      \
    F(pointer_attributes, "cuPointerGetAttributes", unsigned, int *, void **, uintptr_t)       \
    F(mapping_access, "cuMemGetAccess", unsigned long long *, const void *, uintptr_t)         \
    F(host_alloc, "cuMemHostAlloc", void **, size_t, unsigned)                                 \
    F(copy, "cuMemcpyAsync", uintptr_t, uintptr_t, size_t, md_handle)                          \
    F(copy_peer, "cuMemcpyPeerAsync", uintptr_t, md_handle, uintptr_t, md_handle, size_t,      \
      md_handle)                                                                               \
    F(copy_2d, "cuMemcpy2DAsync_v2", const md_copy_2d *, md_handle)                            \
    F(device_alloc, "cuMemAlloc_v2", uintptr_t *, size_t)                                      \
    F(stream_wait, "cuStreamWaitEvent", md_handle, md_handle, unsigned)                        \
    F(capture_info, "cuStreamGetCaptureInfo_v2", md_handle, int *, void *, md_handle *,        \
      void *, void *)                                                                          \
    F(object_create, "cuUserObjectCreate", md_handle *, void *, void (*)(void *), unsigned,    \
      unsigned)                                                                                \
    F(graph_retain, "cuGraphRetainUserObject", md_handle, md_handle, unsigned, unsigned)       \
    F(stream_create, "cuStreamCreate", md_handle *, unsigned)                                  \
    F(stream_context, "cuStreamGetCtx", md_handle, md_handle *)                                \
    F(stream_capturing, "cuStreamIsCapturing", md_handle, int *)                               \
    F(stream_finish, "cuStreamSynchronize", md_handle)                                         \
    F(host_function, "cuLaunchHostFunc", md_handle, void (*)(void *), void *)                  \
    F(event_create, "cuEventCreate", md_handle *, unsigned)                                    \
    F(event_destroy, "cuEventDestroy_v2", md_handle)                                           \
    F(event_record, "cuEventRecord", md_handle, md_handle)                                     \
    F(event_query, "cuEventQuery", md_handle)                                                  \
    F(module_load, "cuModuleLoadData", md_handle *, const void *)                              \
    F(module_function, "cuModuleGetFunction", md_handle *, md_handle, const char *)            \
    F(launch, "cuLaunchKernel", md_handle, unsigned, unsigned, unsigned, unsigned, unsigned,   \
      unsigned, unsigned, md_handle, void **, void **)

typedef struct {
#define MD_MEMBER(member, symbol, ...) int (*member)(__VA_ARGS__);
    MD_CUDA_FUNCTIONS(MD_MEMBER)
#undef MD_MEMBER
    /* cuMemcpyBatchAsync, or NULL before CUDA 13. */
    int (*copy_batch)(const uintptr_t *, const uintptr_t *, const size_t *, size_t,
                      const md_batch_options *, const size_t *, size_t, md_handle);
} md_driver;

extern md_driver md_cuda;

typedef struct {
    md_handle context;
    int device, mode;
    bool pushed;
} md_scope;

/* Makes `context` current. If that is NULL, it uses the thread's current context if that is on
 * `device`, and otherwise the device's primary context; device -1 means any GPU in use. Until
 * `md_cuda_leave`, this thread's calls break no graph capture. */
int md_cuda_enter(int device, md_handle context, md_scope *scope);
void md_cuda_leave(md_scope *scope);

/* Marks CUDA as unusable in a forked child whose parent had started it. */
void md_cuda_after_fork(void);

/* The buffer id that an address had when its memory was made. Zeros stand for other memory. */
typedef struct {
    uintptr_t address;
    uint64_t id;
} md_cuda_stamp;

static inline bool md_cuda_stamp_holds(md_cuda_stamp stamp)
{
    return !stamp.id || md_cuda_buffer_id(stamp.address) == stamp.id;
}
