/* libgdrapi's ABI from 2.0 to 2.6, so that building needs none of its headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct gdr *gdr_context;
typedef struct { unsigned long value; } gdr_handle;

/* gdr_get_info fills this up to `mapping_type`, and gdr_get_info_v2 all of it. */
struct gdr_pin_info {
    uint64_t va;
    uint64_t mapped_size;
    uint32_t page_size;
    uint64_t tm_cycles;
    uint32_t cycles_per_ms;
    unsigned mapped : 1;
    unsigned wc_mapping : 1;
    int mapping_type;
};
_Static_assert(offsetof(struct gdr_pin_info, mapping_type) == 40, "the size of version 1");
_Static_assert(sizeof(struct gdr_pin_info) == 48, "the size of version 2");

enum { GPU_PAGE_SIZE = 1 << 16 };
enum { MAPPING_NONE, MAPPING_WRITE_COMBINING, MAPPING_CACHING };
enum { PIN_FORCE_PCIE = 1 };
enum { ATTRIBUTE_PERSISTENT = 1, ATTRIBUTE_FORCE_PCIE, ATTRIBUTE_DMABUF };

struct library {
    gdr_context (*open)(void);
    int (*close)(gdr_context);
    int (*pin_buffer)(gdr_context, unsigned long, size_t, uint64_t, uint32_t, gdr_handle *);
    int (*unpin_buffer)(gdr_context, gdr_handle);
    int (*map)(gdr_context, gdr_handle, void **, size_t);
    int (*unmap)(gdr_context, gdr_handle, void *, size_t);
    int (*get_info)(gdr_context, gdr_handle, struct gdr_pin_info *);
    int (*get_callback_flag)(gdr_context, gdr_handle, int *);
    int (*copy_to_mapping)(gdr_handle, void *, const void *, size_t);
    int (*copy_from_mapping)(gdr_handle, void *, const void *, size_t);
    void (*runtime_get_version)(int *, int *);
    int (*driver_get_version)(gdr_context, int *, int *);
    /* These may be null: the first came with 2.4, the others with 2.5. */
    int (*get_info_v2)(gdr_context, gdr_handle, struct gdr_pin_info *);
    int (*pin_buffer_v2)(gdr_context, unsigned long, size_t, uint32_t, gdr_handle *);
    int (*map_v2)(gdr_context, gdr_handle, void **, size_t, int);
    int (*get_attribute)(gdr_context, int, int *);
};

/* Loads the library. Returns null, or the loader's error, which is valid until this thread's next
 * call. */
const char *library_load(struct library *library, const char *path);
