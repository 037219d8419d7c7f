/* What the cuda_copy domain calls through cffi, as `ucx_md_cuda_copy._shim`. The CUDA driver must
 * have been started. Statuses are the driver's. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    int status;        /* of cuMemHostRegister; the other fields count only if this is 0 */
    uintptr_t address;
    uint64_t id;       /* the pin's buffer id, or 0 if the driver did not tell */
    uintptr_t context; /* the context that it ends with */
} md_host_pin;

/* Calls cuMemHostRegister in the current context, and breaks no graph capture. */
md_host_pin md_host_pin_make(uintptr_t address, size_t length, unsigned flags);

/* Unpins on any thread, breaks no graph capture, and leaves the thread as it was. It does nothing
 * for a pin that failed, or that has ended with its context: the address may be someone else's. */
int md_host_pin_release(md_host_pin pin);
