/* The shim over libgdrapi: its contexts, pins and copies, made safe for threads and forks.
 *
 * No Python runs under either of its locks, so a finalizer cannot find one held by its
 * own thread.
 *
 * `control` is held around every call that changes libgdrapi's lists and counters, which have
 * no lock of their own. A pin's `lock` is read-held by copies, and write-held (after `control`)
 * to change the pin: an unmap cannot pull pages from under a copy, and a copy never waits for
 * another pin's slow system call. */
#include "api.h"
#include "library.h"

#include "../base/descriptors.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

struct shim_context {
    unsigned generation;
    struct library library;
    gdr_context gdr; /* null once closed */
    bool persistent, dmabuf;
    uint64_t next_handle; /* the number that gdrdrv will give to the next pin */
    LIST_HEAD(, shim_pin) pins;
};

struct shim_pin {
    unsigned generation;
    pthread_rwlock_t lock;
    shim_context *context; /* null once closed */
    LIST_ENTRY(shim_pin) link, dmabuf_link;
    gdr_handle handle;
    size_t length;
    char *mapping;
};

static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER;
static unsigned generation;
static LIST_HEAD(, shim_pin) dmabuf_pins; /* of every context */

/* The parent's objects are refused by their generation, before any of their locks is touched. */
static void after_fork(void)
{
    generation++;
    pthread_mutex_init(&control, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork);
}

/* Orders write-combined and device accesses too, which the C11 fences need not. */
static inline void fence(void)
{
#if defined(__x86_64__)
    __asm__ volatile("mfence" ::: "memory");
#elif defined(__aarch64__)
    __asm__ volatile("dsb sy" ::: "memory");
#else
    __sync_synchronize();
#endif
}

shim_context *shim_context_new(void)
{
    shim_context *context = calloc(1, sizeof *context);
    if (context)
        context->generation = generation;
    return context;
}

void shim_context_free(shim_context *context)
{
    if (context)
        shim_close(context);
    free(context);
}

static int unmap_locked(shim_pin *pin)
{
    shim_context *context = pin->context;
    char *mapping = pin->mapping;
    pin->mapping = NULL;
    return mapping ? context->library.unmap(context->gdr, pin->handle, mapping, pin->length) : 0;
}

static int unpin_locked(shim_pin *pin)
{
    shim_context *context = pin->context;
    int unmapped = unmap_locked(pin);
    int unpinned = context->library.unpin_buffer(context->gdr, pin->handle);
    LIST_REMOVE(pin, link);
    if (context->dmabuf)
        LIST_REMOVE(pin, dmabuf_link);
    pin->context = NULL;
    return unmapped ? unmapped : unpinned;
}

static void lock_control(void)
{
    pthread_mutex_lock(&control);
}

static void unlock_control(void)
{
    pthread_mutex_unlock(&control);
}

/* A child inherits each dma-buf pin's mapping and descriptor, which would keep the GPU's memory and
 * BAR1 space for as long as it lives. Unpinning there only unmaps and closes the child's copies. */
static void drop_inherited_dmabufs(void)
{
    while (!LIST_EMPTY(&dmabuf_pins))
        unpin_locked(LIST_FIRST(&dmabuf_pins));
}

/* A fork waits for `control`, so that the child finds the library's lists whole. This is set up
 * after the CUDA driver has started: a fork then takes `control` before any lock of the driver's,
 * as a pin does. */
static void watch_forks_for_dmabufs(void)
{
    pthread_atfork(lock_control, unlock_control, drop_inherited_dmabufs);
}

/* The library aborts later if its descriptor is 0. md_fill_standard_descriptors would leave its
 * placeholder there, so a closed standard input gets a filler that is closed again afterwards. */
static gdr_context open_above_standard_input(const struct library *library)
{
    int filler = open("/", O_PATH | O_CLOEXEC);
    if (filler > 0)
        close(filler);
    md_fill_standard_descriptors();
    gdr_context gdr = library->open();
    if (filler == 0)
        close(filler);
    return gdr;
}

/* Returns 1 or 0, or -1 if the library does not answer. */
static int attribute(const shim_context *context, int which)
{
    int value = 0;
    const struct library *library = &context->library;
    if (!library->get_attribute || library->get_attribute(context->gdr, which, &value))
        return -1;
    return value != 0;
}

static void read_features(shim_context *context, shim_features *features)
{
    features->persistent = attribute(context, ATTRIBUTE_PERSISTENT);
    features->force_pcie = attribute(context, ATTRIBUTE_FORCE_PCIE) == 1;
    features->dmabuf = context->dmabuf = attribute(context, ATTRIBUTE_DMABUF) == 1;
    /* On dma-buf this call aborts the process. */
    if (!context->dmabuf)
        context->library.driver_get_version(context->gdr, &features->driver_major,
                                            &features->driver_minor);
    /* gdrdrv 2.4 may be persistent but cannot be asked, and the library then answers "no". */
    if (features->driver_major == 2 && features->driver_minor == 4)
        features->persistent = -1;
    context->persistent = features->persistent == 1;
}

int shim_open(shim_context *context, const char *path, shim_features *features)
{
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    const char *problem = library_load(&context->library, path);
    if (problem) {
        snprintf(features->problem, sizeof features->problem, "%s", problem);
        return SHIM_NO_LIBRARY;
    }
    context->library.runtime_get_version(&features->major, &features->minor);
    pthread_mutex_lock(&control);
    context->gdr = open_above_standard_input(&context->library);
    if (context->gdr)
        read_features(context, features);
    pthread_mutex_unlock(&control);
    if (context->dmabuf)
        pthread_once(&watching, watch_forks_for_dmabufs);
    return context->gdr ? 0 : SHIM_NO_BACKEND;
}

int shim_close(shim_context *context)
{
    if (context->generation != generation)
        return SHIM_FORKED;
    int status = 0;
    pthread_mutex_lock(&control);
    for (shim_pin *pin; (pin = LIST_FIRST(&context->pins));) {
        pthread_rwlock_wrlock(&pin->lock);
        int unpinned = unpin_locked(pin);
        pthread_rwlock_unlock(&pin->lock);
        status = status ? status : unpinned;
    }
    int closed = context->gdr ? context->library.close(context->gdr) : 0;
    context->gdr = NULL;
    pthread_mutex_unlock(&control);
    return status ? status : closed;
}

shim_pin *shim_pin_new(void)
{
    shim_pin *pin = malloc(sizeof *pin);
    /* Threads that poll a flag must not keep an unmap waiting for ever. */
    if (pin)
        *pin = (shim_pin){.generation = generation,
                          .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    return pin;
}

void shim_pin_free(shim_pin *pin)
{
    if (pin)
        shim_unpin(pin);
    free(pin);
}

/* gdrdrv numbers a context's pins with a counter that grows by each pin's host pages. It takes one
 * pin for another in two cases, and both are ruled out here. Before 2.4.2 it does not round the
 * length, so a short pin may not advance the counter. And the library keeps only 32 bits of a
 * number. */
static int pin_locked(shim_pin *pin, shim_context *context, uint64_t address, size_t length,
                      bool force_pcie)
{
    const struct library *library = &context->library;
    if (!context->gdr)
        return SHIM_CLOSED;
    if (context->next_handle > UINT32_MAX)
        return SHIM_NO_HANDLES;
    size_t padded = length + (context->dmabuf ? 0 : -(address + length) % GPU_PAGE_SIZE);
    int status;
    if (force_pcie)
        status =
            library->pin_buffer_v2(context->gdr, address, padded, PIN_FORCE_PCIE, &pin->handle);
    else
        status = library->pin_buffer(context->gdr, address, padded, 0, 0, &pin->handle);
    if (status)
        return status;
    pin->context = context;
    pin->length = length;
    LIST_INSERT_HEAD(&context->pins, pin, link);
    if (context->dmabuf)
        LIST_INSERT_HEAD(&dmabuf_pins, pin, dmabuf_link);
    else
        context->next_handle += (address % GPU_PAGE_SIZE + padded) / (size_t)getpagesize();
    return 0;
}

int shim_pin_buffer(shim_pin *pin, shim_context *context, uint64_t address, size_t length,
                    int force_pcie)
{
    if (context->generation != generation)
        return SHIM_FORKED;
    if (force_pcie && !context->library.pin_buffer_v2)
        return SHIM_TOO_OLD;
    pthread_mutex_lock(&control);
    int status = pin_locked(pin, context, address, length, force_pcie);
    pthread_mutex_unlock(&control);
    return status;
}

/* Takes both locks and returns 0 if the pin is open. Otherwise it returns an error with neither
 * held. */
static int begin_change(shim_pin *pin)
{
    if (pin->generation != generation)
        return SHIM_FORKED;
    pthread_mutex_lock(&control);
    if (!pin->context) {
        pthread_mutex_unlock(&control);
        return SHIM_CLOSED;
    }
    pthread_rwlock_wrlock(&pin->lock);
    return 0;
}

static int end_change(shim_pin *pin, int status)
{
    pthread_rwlock_unlock(&pin->lock);
    pthread_mutex_unlock(&control);
    return status;
}

int shim_unpin(shim_pin *pin)
{
    int status = begin_change(pin);
    return status ? status : end_change(pin, unpin_locked(pin));
}

int shim_unmap(shim_pin *pin)
{
    int status = begin_change(pin);
    return status ? status : end_change(pin, unmap_locked(pin));
}

static bool revoked(const shim_pin *pin)
{
    const shim_context *context = pin->context;
    int flag = 0;
    return !context->persistent &&
           (context->library.get_callback_flag(context->gdr, pin->handle, &flag) || flag);
}

int shim_get_info(shim_pin *pin, shim_info *info)
{
    int status = begin_change(pin);
    if (status)
        return status;
    const struct library *library = &pin->context->library;
    struct gdr_pin_info raw = {0};
    if (library->get_info_v2) {
        status = library->get_info_v2(pin->context->gdr, pin->handle, &raw);
    } else {
        status = library->get_info(pin->context->gdr, pin->handle, &raw);
        raw.mapping_type = !raw.mapped      ? MAPPING_NONE
                           : raw.wc_mapping ? MAPPING_WRITE_COMBINING
                                            : MAPPING_CACHING;
    }
    *info = (shim_info){raw.va, raw.mapped_size, raw.page_size, raw.mapping_type, revoked(pin)};
    return end_change(pin, status);
}

int shim_map(shim_pin *pin, int mapping_type, uintptr_t *mapping)
{
    int status = begin_change(pin);
    if (status)
        return status;
    const struct library *library = &pin->context->library;
    void *start = NULL;
    /* The library's code for a second mapping is also its code for a failure in the kernel. */
    if (pin->mapping)
        status = SHIM_MAPPED;
    else if (revoked(pin))
        status = SHIM_REVOKED;
    else if (!mapping_type)
        status = library->map(pin->context->gdr, pin->handle, &start, pin->length);
    else if (library->map_v2)
        status = library->map_v2(pin->context->gdr, pin->handle, &start, pin->length, mapping_type);
    else
        status = SHIM_TOO_OLD;
    if (!status) {
        pin->mapping = start;
        *mapping = (uintptr_t)start;
    }
    return end_change(pin, status);
}

/* Takes the pin's read lock and returns 0 if the range can be accessed. Otherwise it returns an
 * error with the lock free. */
static int begin_copy(shim_pin *pin, size_t offset, size_t length)
{
    if (pin->generation != generation)
        return SHIM_FORKED;
    pthread_rwlock_rdlock(&pin->lock);
    int status = !pin->context                                           ? SHIM_CLOSED
                 : offset > pin->length || length > pin->length - offset ? SHIM_OUT_OF_BOUNDS
                 : !pin->mapping                                         ? SHIM_NOT_MAPPED
                 : revoked(pin)                                          ? SHIM_REVOKED
                                                                         : 0;
    if (status)
        pthread_rwlock_unlock(&pin->lock);
    return status;
}

static int end_copy(shim_pin *pin, int status)
{
    fence();
    pthread_rwlock_unlock(&pin->lock);
    return status;
}

/* shim_read and shim_write move an aligned word in one access themselves, because the library does
 * not promise to. */
int shim_read(shim_pin *pin, size_t offset, void *into, size_t length)
{
    int status = begin_copy(pin, offset, length);
    if (status)
        return status;
    const void *source = pin->mapping + offset;
    if (length == 8 && offset % 8 == 0)
        memcpy(into, &(uint64_t){*(const volatile uint64_t *)source}, 8);
    else if (length == 4 && offset % 4 == 0)
        memcpy(into, &(uint32_t){*(const volatile uint32_t *)source}, 4);
    else if (length)
        status = pin->context->library.copy_from_mapping(pin->handle, into, source, length);
    return end_copy(pin, status);
}

int shim_write(shim_pin *pin, size_t offset, const void *data, size_t length)
{
    int status = begin_copy(pin, offset, length);
    if (status)
        return status;
    void *target = pin->mapping + offset;
    union { uint32_t narrow; uint64_t wide; } word;
    /* This write may set a flag, and whoever sees the flag must also see this thread's earlier
     * writes, to any memory. */
    fence();
    if (length == 8 && offset % 8 == 0) {
        memcpy(&word, data, 8);
        *(volatile uint64_t *)target = word.wide;
    } else if (length == 4 && offset % 4 == 0) {
        memcpy(&word, data, 4);
        *(volatile uint32_t *)target = word.narrow;
    } else if (length) {
        status = pin->context->library.copy_to_mapping(pin->handle, target, data, length);
    }
    return end_copy(pin, status);
}
