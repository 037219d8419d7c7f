/* Modules, and the one kernel that is simulated:
 *     md_copy_blocks(const struct { uint64_t dst, src; } *items, uint64_t count, uint64_t bytes) */
#include "sim.h"

#define KERNEL "md_copy_blocks"

/* A module has at most one kernel, so its handle also serves as that function's handle. */
struct module { struct range key; uint64_t context_id; bool has_kernel; };
struct item { uint64_t dst, src; };

static struct table modules;

EXPORT cuModuleLoadData(struct module **module, const char *image)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(module && image, INVALID_VALUE);
    REQUIRE(strstr(image, ".version") && strstr(image, ".target"), INVALID_IMAGE);
    *module = handle_new(&modules, sizeof **module);
    (*module)->context_id = current()->id;
    (*module)->has_kernel = strstr(image, ".entry " KERNEL);
    return OK;
}

EXPORT cuModuleGetFunction(struct module **function, struct module *module, const char *name)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(handle_find(&modules, module), INVALID_HANDLE);
    REQUIRE(module->has_kernel && !strcmp(name, KERNEL), NOT_FOUND);
    *function = module;
    return OK;
}

static bool permits(const struct memory *memory, const struct context *context, int access)
{
    if (memory->kind == MAPPED)
        return memory->access[context->device] >= access;
    if (on_device(memory))
        return memory->device == context->device ||
               (!memory->pool && context->peers >> memory->device & 1);
    return access == ACCESS_READ || !memory->read_only;
}

/* Unlike a copy, a kernel may run from one range into the next. */
static int touch(const struct context *context, uint64_t address, uint64_t size, int access)
{
    REQUIRE(address + size >= address, ILLEGAL_ADDRESS);
    for (uint64_t next = address; next < address + size;) {
        struct memory *memory = table_find(&memories, next);
        REQUIRE(memory && permits(memory, context, access), ILLEGAL_ADDRESS);
        next = end_of(&memory->range);
    }
    return OK;
}

static int run_kernel(struct work *work)
{
    struct item items[256];
    for (uint64_t done = 0; done < work->count; done += LENGTH(items)) {
        uint64_t count = MIN(work->count - done, LENGTH(items));
        uint64_t list = work->src + done * sizeof *items;
        TRY(touch(work->context, list, count * sizeof *items, ACCESS_READ));
        TRY(transfer((uintptr_t)items, list, count * sizeof *items, DST_PAGEABLE));
        for (struct item *item = items; item < items + count; item++) {
            TRY(touch(work->context, item->dst, work->size, ACCESS_READ_WRITE));
            TRY(touch(work->context, item->src, work->size, ACCESS_READ));
            TRY(transfer(item->dst, item->src, work->size, 0));
        }
    }
    return OK;
}

EXPORT cuLaunchKernel(struct module *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      void *handle, void **parameters, void **extra)
{
    ENTER(NEED_CONTEXT);
    struct stream *stream;
    uint64_t threads = (uint64_t)block_x * block_y * block_z;
    TRY(stream_find(&stream, handle));
    REQUIRE(handle_find(&modules, function) && function->context_id == stream->context->id,
            INVALID_HANDLE);
    REQUIRE(grid_x && grid_x <= INT32_MAX && grid_y && grid_y <= 65535 && grid_z &&
            grid_z <= 65535 && threads && threads <= 1024 && shared_bytes <= 48 * KIB &&
            parameters && !extra, INVALID_VALUE);
    struct work *work = work_new(run_kernel, 0);
    memcpy(&work->src, parameters[0], sizeof work->src);
    memcpy(&work->count, parameters[1], sizeof work->count);
    memcpy(&work->size, parameters[2], sizeof work->size);
    return submit(stream, work);
}
