/* A strict libgdrapi 2.MINOR over the simulated CUDA driver.
 *
 * It gives the real library's codes, has the faults of the real library and module, and aborts on
 * misuse that the real library ignores or leaves undefined. The module has a version of its own.
 * sim_gdrapi.py lists the variables that gdr_open reads. */
#pragma once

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

/* checks.c */
extern atomic_int in_control;
extern pid_t owner; /* this process */
_Noreturn void die(const char *function, const char *complaint);
void *driver_symbol(const char *name);
void leave_control(int *unused);
int injected(const char *name);
void check_context(const struct context *context);
void check_not_forked(const struct context *context);

/* Control calls must not overlap. The yield makes an overlap likely if the caller allows one. */
#define CONTROL                                                                  \
    __attribute__((cleanup(leave_control))) int control = 0;                     \
    DEMAND(!atomic_exchange(&in_control, 1), "overlaps another control call"); \
    sched_yield()

/* pin.c */
extern uint64_t bar1_total, bar1_used;
struct pin *find(const struct context *context, handle_t handle);
struct pin *seen_by_module(struct pin *pin);
bool revoked(const struct pin *pin);
