/* What the cuda_ipc domain calls through cffi, as `ucx_md_cuda_ipc._shim`: all that sharing
 * cudaMalloc memory needs. The CUDA driver must have been started. Statuses are the driver's, and
 * the other fields of a result count only if its status is 0. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int status;
    char uuid[16];
    size_t memory;
    bool shares_by_descriptor; /* it can export VMM memory as a POSIX descriptor */
} md_ipc_gpu;

md_ipc_gpu md_ipc_describe_gpu(int device);

/* Returns the id of the allocation at an address, or 0 if there is none. */
uint64_t md_ipc_buffer_id(uintptr_t address);

/* The calls from here to `md_ipc_open` need a current context. */

typedef struct {
    int status;
    uintptr_t address;
    size_t size;
    uint64_t id;
    bool legacy; /* it can have a legacy IPC handle */
} md_ipc_chunk;

/* Finds the allocation, or the VMM chunk, around an address. */
md_ipc_chunk md_ipc_find(uintptr_t address);

/* Writes the 64 bytes of an allocation's legacy handle. */
int md_ipc_get_handle(uintptr_t address, char *handle);

/* Waits for all work in the context. */
int md_ipc_synchronize(void);

/* The same, but breaks no graph capture unless the GPU is full. */
int md_ipc_drain(void);

typedef struct {
    int status;
    uintptr_t address;
    size_t size;       /* 0 if the driver did not tell */
    uint64_t id;       /* likewise */
    uintptr_t context; /* the context that it ends with */
} md_ipc_mapping;

/* Maps another process's allocation, given the 64 bytes of its legacy handle. */
md_ipc_mapping md_ipc_open(const char *handle);

/* Tells whether a mapping went with its context. Its address may be another's by now. */
bool md_ipc_has_ended(md_ipc_mapping mapping);

/* Unmaps on any thread, breaks no graph capture, and leaves the thread as it was. It does nothing
 * for a mapping that failed or has ended. */
void md_ipc_close(md_ipc_mapping mapping);
