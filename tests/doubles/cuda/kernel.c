/* Modules, and the package's two kernels. They find their addresses with the product's own code. */
#include "sim.h"

#define MD_RUNS_KERNELS
#include "../../../md/copy/launch.h"

#define FUNCTIONS 2
static const char *const names[FUNCTIONS] = {"md_copy_tiles", "md_copy_units"};

struct function {
    struct range key;
    uint64_t context_id;
    bool tiled;
};
struct module {
    struct range key;
    struct function *functions[FUNCTIONS];
};

static struct table modules, functions;

EXPORT cuModuleLoadData(struct module **module, const char *image)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(module && image, INVALID_VALUE);
    REQUIRE(strstr(image, ".version") && strstr(image, ".target"), INVALID_IMAGE);
    *module = handle_new(&modules, sizeof **module);
    for (int i = 0; i < FUNCTIONS; i++)
        if (strstr(image, names[i])) {
            struct function *function = (*module)->functions[i] =
                handle_new(&functions, sizeof *function);
            function->context_id = current()->id;
            function->tiled = !i;
        }
    return OK;
}

EXPORT cuModuleGetFunction(struct function **function, struct module *module, const char *name)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(handle_find(&modules, module), INVALID_HANDLE);
    for (int i = 0; i < FUNCTIONS; i++)
        if (!strcmp(name, names[i]) && (*function = module->functions[i]))
            return OK;
    return NOT_FOUND;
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

/* The launch that this thread is running, and the first fault of its index arithmetic. */
static __thread struct work *running;
static __thread int fault;

static inline uint64_t md_load_unsigned(uint64_t address, int width)
{
    uint64_t value = 0;
    if (!fault && !(fault = address % width ? ILLEGAL_ADDRESS
                                            : touch(running->context, address, width, ACCESS_READ)))
        fault = transfer((uintptr_t)&value, address, width, DST_PAGEABLE);
    return value;
}

static inline void md_report_fault(uint64_t address)
{
    uint32_t one = 1;
    if (!fault && !(fault = touch(running->context, address, sizeof one, ACCESS_READ_WRITE)))
        fault = transfer(address, (uintptr_t)&one, sizeof one, SRC_PAGEABLE);
}

/* `count` says whether it is the kernel for tiles, and `size` whether that has shared memory. */
static int run_kernel(struct work *work)
{
    md_launch launch;
    md_list_cursor cursor = {0};
    memcpy(&launch, work->payload, sizeof launch);
    running = work;
    fault = OK;
    for (uint64_t number = 0; number < launch.pieces && !fault; number++) {
        md_piece piece = work->count ? md_piece_of(&launch, number, &cursor)
                                     : md_piece_of_blocks(&launch, number);
        if (!piece.length)
            continue;
        if (work->count) /* differing alignments need shared memory */
            REQUIRE(piece.length <= MD_TILE &&
                        (work->size || !((piece.dst ^ piece.src) % MD_VECTOR)),
                    ILLEGAL_ADDRESS);
        else /* a unit is one aligned load and store */
            REQUIRE(!(MD_VECTOR % piece.length) && !((piece.dst | piece.src) % piece.length),
                    ILLEGAL_ADDRESS);
        TRY(touch(work->context, piece.dst, piece.length, ACCESS_READ_WRITE));
        TRY(touch(work->context, piece.src, piece.length, ACCESS_READ));
        TRY(transfer(piece.dst, piece.src, piece.length, 0));
    }
    return fault;
}

EXPORT cuLaunchKernel(struct function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      void *handle, void **parameters, void **extra)
{
    ENTER(NEED_CONTEXT);
    struct stream *stream;
    uint64_t threads = (uint64_t)block_x * block_y * block_z;
    TRY(stream_find(&stream, handle));
    REQUIRE(handle_find(&functions, function) && function->context_id == stream->context->id,
            INVALID_HANDLE);
    REQUIRE(grid_x && grid_x <= INT32_MAX && grid_y && grid_y <= 65535 && grid_z &&
                grid_z <= 65535 && threads && threads <= 1024 && shared_bytes <= 48 * KIB &&
                parameters && !extra,
            INVALID_VALUE);
    struct work *work = work_new(run_kernel, sizeof(md_launch));
    memcpy(work->payload, parameters[0], sizeof(md_launch));
    work->count = function->tiled;
    work->size = shared_bytes >= threads / MD_WARP * MD_SCRATCH;
    return submit(stream, work);
}
