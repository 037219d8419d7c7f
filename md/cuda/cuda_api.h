/* The part of driver.c that Python calls. Statuses are the CUDA driver's. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool known; /* device, managed or pinned host memory */
    bool on_device, managed;
    bool read_only; /* for the GPU */
    /* For device memory, a GPU whose kernels may use the address, if `mapped_at` is not 0. That is
     * the GPU that holds the memory, unless the mapping was made for another one. */
    int device;
    uintptr_t context;    /* 0 for VMM and pool memory */
    uintptr_t start, end; /* the allocation, registration or VMM chunk */
    uintptr_t mapped_at;  /* the same byte, as kernels address it; 0 if they cannot */
    uint64_t id;
} md_pointer;

/* Loads the driver without starting it. Returns NULL, or why it cannot. */
const char *md_cuda_load(void);
/* Starts the loaded driver, and counts its GPUs. */
int md_cuda_start(int *count);
/* Whether anyone has started the driver in this process. */
bool md_cuda_running(void);
/* Returns the driver's name for a status, or NULL. */
const char *md_cuda_status_name(int status);
/* Asks the driver about an address. `*found` is all zero if the driver does not know the
 * address. */
int md_cuda_pointer(uintptr_t address, md_pointer *found);
/* Returns the id of the allocation at an address, or 0 if the driver does not know the address. */
uint64_t md_cuda_buffer_id(uintptr_t address);
/* Returns a context's id, or 0 if it was destroyed. A primary context that is reset keeps its
 * handle but gets a new id. */
uint64_t md_cuda_context_id(uintptr_t context);
/* Pops this thread's current context and returns it, or returns 0 if there is none. */
uintptr_t md_cuda_pop(void);
/* Pushes the context that md_cuda_pop returned. It does nothing for 0. */
void md_cuda_push(uintptr_t context);
