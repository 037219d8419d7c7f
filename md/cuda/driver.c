/* Loads the CUDA driver at run time, asks it about addresses and enters its contexts. */
#include "driver.h"

#include "base/descriptors.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    DEVICE_POINTER = 3,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    RANGE_START = 11,
    RANGE_SIZE = 12,
    ACCESS_FLAGS = 16,
    MAPPING_SIZE = 18,
    MAPPING_START = 19,
};
enum { HOST_MEMORY = 1, READ_ONLY = 1, CAPTURE_RELAXED = 2, LOCATION_DEVICE = 1 };

md_driver md_cuda;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool loaded, running, inherited;
static atomic_int gpu_count; /* 0 until it is first needed */
static _Atomic(md_handle) primaries[MD_MAX_DEVICES];

static const char *load(int flags)
{
    static char problem[256];
    if (loaded)
        return NULL;
    pthread_mutex_lock(&loading);
    void *library = loaded ? NULL : dlopen("libcuda.so.1", RTLD_NOW | flags);
    bool whole = library;
#define RESOLVE(member, symbol, ...)                                                               \
    whole = whole && (*(void **)&md_cuda.member = dlsym(library, symbol));
    MD_CUDA_FUNCTIONS(RESOLVE)
#undef RESOLVE
    if (whole) {
        *(void **)&md_cuda.copy_batch = dlsym(library, "cuMemcpyBatchAsync_v2");
        loaded = true;
    } else if (!loaded) {
        const char *error = dlerror();
        snprintf(problem, sizeof problem, "%s%s", error ? error : "libcuda.so.1 is not loaded",
                 library ? " (CUDA 12.0 or later is needed)" : "");
    }
    pthread_mutex_unlock(&loading);
    return loaded ? NULL : problem;
}

const char *md_cuda_load(void) { return load(0); }

int md_cuda_start(int *count) { return md_cuda.start(0) ?: md_cuda.device_count(count); }

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* A fork waits for this lock, because a fork in the middle of dl_iterate_phdr would leave the
 * loader locked in the child for good. */
static pthread_mutex_t counting = PTHREAD_MUTEX_INITIALIZER;

static void begin_counting(void) { pthread_mutex_lock(&counting); }
static void end_counting(void) { pthread_mutex_unlock(&counting); }

__attribute__((constructor)) static void keep_forks_apart(void)
{
    pthread_atfork(begin_counting, end_counting, end_counting);
}

/* Whether anyone has loaded the driver. Asking dlopen searches the file system, so ask only if some
 * library has been loaded since the last time. */
static bool already_loaded(void)
{
    static atomic_ullong looked_at;
    unsigned long long loads = 0;
    if (loaded)
        return true;
    begin_counting();
    dl_iterate_phdr(count_loads, &loads);
    end_counting();
    if (loads != looked_at && load(RTLD_NOLOAD))
        looked_at = loads;
    return loaded;
}

bool md_cuda_running(void)
{
    int count;
    if (!running && !inherited && already_loaded() && !md_cuda.device_count(&count))
        running = true;
    return running;
}

void md_cuda_after_fork(void)
{
    pthread_mutex_init(&loading, NULL);
    inherited = inherited || running;
    running = false;
}

const char *md_cuda_status_name(int status)
{
    const char *name = NULL;
    return loaded && !md_cuda.error_name(status, &name) ? name : NULL;
}

static int count_gpus(void)
{
    int count;
    if (!gpu_count && !md_cuda.device_count(&count))
        gpu_count = count;
    return gpu_count;
}

/* VMM memory can be used only by the GPUs that were given access to the mapping, and the GPU that
 * holds it need not be among them. Memory from a stream-ordered pool fails the query, and is left
 * as it is. */
static void find_gpu_with_access(uintptr_t address, md_pointer *found)
{
    for (int i = 0, count = count_gpus(); i < count; i++) {
        struct {
            int type, id;
        } gpu = {LOCATION_DEVICE, (found->device + i) % count};
        unsigned long long access = 0;
        if (md_cuda.mapping_access(&access, &gpu, address))
            return;
        if (access) {
            found->device = gpu.id;
            found->read_only = access == READ_ONLY;
            found->mapped_at = address;
            return;
        }
    }
    found->mapped_at = 0;
}

/* A legacy IPC mapping belongs to the context that opened it, which may be on another GPU than the
 * memory. */
static void find_gpu_of_context(md_pointer *found)
{
    md_handle context = (md_handle)found->context;
    bool at_home = (unsigned)found->device < MD_MAX_DEVICES && primaries[found->device] == context;
    if (!at_home && !md_cuda.context_push(context)) {
        md_cuda.context_device(&found->device);
        md_cuda.context_pop(&context);
    }
}

int md_cuda_pointer(uintptr_t address, md_pointer *found)
{
    unsigned type = 0, managed = 0, access = 0;
    uintptr_t size = 0, mapping = 0, mapping_size = 0;
    *found = (md_pointer){0};
    int keys[] = {CONTEXT,       MEMORY_TYPE,    DEVICE_POINTER, BUFFER_ID,
                  IS_MANAGED,    DEVICE_ORDINAL, RANGE_START,    RANGE_SIZE,
                  MAPPING_START, MAPPING_SIZE,   ACCESS_FLAGS};
    void *values[] = {
        &found->context, &type, &found->mapped_at, &found->id,    &managed, &found->device,
        &found->start,   &size, &mapping,          &mapping_size, &access};
    int status = md_cuda.pointer_attributes(sizeof keys / sizeof *keys, keys, values, address);
    if (status || !type) {
        *found = (md_pointer){0};
        return status;
    }
    found->known = true;
    found->read_only = access == READ_ONLY;
    found->managed = managed;
    found->on_device = managed || type != HOST_MEMORY;
    found->end = found->start + size;
    /* For VMM memory the range is the reservation, and the mapping is the chunk. */
    if (!found->context && mapping <= address && address - mapping < mapping_size) {
        found->start = mapping > found->start ? mapping : found->start;
        found->end = mapping + mapping_size < found->end ? mapping + mapping_size : found->end;
    }
    if (address < found->start || address >= found->end)
        *found = (md_pointer){0};
    /* With one GPU, which has access, there is nothing more to ask. */
    if (found->on_device && !managed && (!access || count_gpus() > 1)) {
        if (found->context)
            find_gpu_of_context(found);
        else
            find_gpu_with_access(address, found);
    }
    return 0;
}

uint64_t md_cuda_buffer_id(uintptr_t address)
{
    unsigned long long id = 0;
    return md_cuda.pointer_attribute(&id, BUFFER_ID, address) ? 0 : id;
}

uint64_t md_cuda_context_id(uintptr_t context)
{
    unsigned long long id = 0;
    /* The driver would take NULL for the current context, and its ids may start at 0. */
    return !context || md_cuda.context_id((md_handle)context, &id) ? 0 : id + 1;
}

static bool in_use(int device)
{
    unsigned flags;
    int active = 0;
    return !md_cuda.primary_state(device, &flags, &active) && active;
}

static int choose(int device, md_handle current, md_handle *context)
{
    int found, count;
    if (current && !md_cuda.context_device(&found) && (device < 0 || device == found)) {
        *context = current;
        return 0;
    }
    if (device < 0) {
        int status = md_cuda.device_count(&count);
        if (status)
            return status;
        for (device = 0; device < count && !in_use(device);)
            device++;
        device = device < count ? device : 0;
    }
    if (device >= MD_MAX_DEVICES)
        return MD_CUDA_INVALID_DEVICE;
    *context = primaries[device];
    if (*context && in_use(device))
        return 0;
    md_fill_standard_descriptors();
    /* The primary context is never released, because pins and allocations die with their
     * context. */
    int status = md_cuda.primary_retain(context, device);
    if (!status)
        primaries[device] = *context;
    return status;
}

int md_cuda_enter(int device, md_handle context, md_scope *scope)
{
    md_handle current = NULL;
    *scope = (md_scope){.context = context, .mode = CAPTURE_RELAXED};
    int status = md_cuda.capture_mode(&scope->mode);
    if (status)
        return status;
    status = md_cuda.context_current(&current);
    if (!status && !context)
        status = choose(device, current, &scope->context);
    if (!status && scope->context != current)
        scope->pushed = !(status = md_cuda.context_push(scope->context));
    if (!status)
        status = md_cuda.context_device(&scope->device);
    if (status)
        md_cuda_leave(scope);
    return status;
}

void md_cuda_leave(md_scope *scope)
{
    md_handle popped;
    if (scope->pushed)
        md_cuda.context_pop(&popped);
    md_cuda.capture_mode(&scope->mode);
}

uintptr_t md_cuda_pop(void)
{
    md_handle context = NULL;
    bool has_one = md_cuda_running() && !md_cuda.context_current(&context) && context;
    return has_one && !md_cuda.context_pop(&context) ? (uintptr_t)context : 0;
}

void md_cuda_push(uintptr_t context)
{
    if (context)
        md_cuda.context_push((md_handle)context);
}
