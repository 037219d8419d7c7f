/* A shim over libgdrapi 2.x that adds what the library lacks: locks, bounds, fork checks and
 * handles that are never confused.
 *
 * Functions return 0, a positive code of the library's, or one of the negative codes below.
 * Any thread may call any of them, except that nothing may race with an object's `_free`. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    SHIM_CLOSED = -1,
    SHIM_FORKED = -2,
    SHIM_OUT_OF_BOUNDS = -3,
    SHIM_NOT_MAPPED = -4,
    SHIM_REVOKED = -5,    /* the GPU driver took the pages back */
    SHIM_TOO_OLD = -6,    /* the library lacks the symbol that this takes */
    SHIM_NO_LIBRARY = -7, /* see the context's `problem` */
    SHIM_NO_BACKEND = -8, /* gdr_open failed, and it gives no reason */
    SHIM_MAPPED = -9,
    SHIM_NO_HANDLES = -10 /* the context can make no more pins */
};

typedef struct shim_context shim_context;
typedef struct shim_pin shim_pin;

typedef struct {
    char problem[512];
    int major, minor;
    int driver_major, driver_minor; /* 0 on dma-buf */
    int dmabuf, force_pcie;
    int persistent; /* -1 if it cannot be known */
} shim_features;

typedef struct {
    uint64_t address, length;
    uint32_t page_size;
    int mapping_type; /* 0 while unmapped */
    int revoked;
} shim_info;

shim_context *shim_context_new(void);
void shim_context_free(shim_context *context);
int shim_open(shim_context *context, const char *library, shim_features *features);
/* Unmaps and unpins the context's remaining pins, and then closes it. */
int shim_close(shim_context *context);

shim_pin *shim_pin_new(void);
void shim_pin_free(shim_pin *pin);
int shim_pin_buffer(shim_pin *pin, shim_context *context, uint64_t address, size_t length,
                    int force_pcie);
/* Unmaps and unpins. The pin is closed even if this fails. */
int shim_unpin(shim_pin *pin);
int shim_get_info(shim_pin *pin, shim_info *info);
/* `mapping_type` is 0 for the platform's default. */
int shim_map(shim_pin *pin, int mapping_type, uintptr_t *mapping);
int shim_unmap(shim_pin *pin);
int shim_read(shim_pin *pin, size_t offset, void *into, size_t length);
int shim_write(shim_pin *pin, size_t offset, const void *data, size_t length);
