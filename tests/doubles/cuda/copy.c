/* Copies and fills: which the driver accepts, and which block the caller. */
#include "sim.h"

#define STAGED (64 * KIB) /* a pageable upload up to this size does not wait for the stream */

enum { ASYNC = 0, SYNC = 1, DST_KNOWN = 2, SRC_KNOWN = 4 };

static bool allows(const struct memory *memory, int access)
{
    if (memory->kind != MAPPED)
        return access == ACCESS_READ || !memory->read_only;
    if (access == ACCESS_READ && memory->backing->header->use == USE_MULTICAST)
        return false;
    for (int device = 0; device < device_count; device++)
        if (memory->access[device] >= access)
            return true;
    return false;
}

/* The first byte decides which kind of memory a range is. A range may cross from one allocation
 * into the next only if both are VMM chunks. */
static int classify(struct memory **first, uint64_t address, uint64_t size, int access)
{
    REQUIRE(address + size > address, INVALID_VALUE);
    struct memory *memory = *first = table_find(&memories, address);
    if (!memory)
        return !space_overlaps(address, size) && host_mapped(address, size) ? OK : INVALID_VALUE;
    while (allows(memory, access)) {
        if (address + size <= end_of(&memory->range))
            return OK;
        REQUIRE(memory->kind == MAPPED, INVALID_VALUE);
        memory = table_find(&memories, end_of(&memory->range));
        REQUIRE(memory && memory->kind == MAPPED, INVALID_VALUE);
    }
    return INVALID_VALUE;
}

static bool on_host(const struct memory *memory)
{
    return !memory || memory->kind >= HOST_ALLOCATED;
}

static bool wants_sync(const struct memory *memory)
{
    return memory->sync_memops || current()->flags & CONTEXT_SYNC_MEMOPS;
}

static int run_copy(struct work *work)
{
    return transfer(work->dst, work->src, work->size, work->count);
}

static int copy(uint64_t dst, uint64_t src, size_t size, void *handle, unsigned how)
{
    struct stream *stream;
    struct memory *to, *from;
    TRY(stream_find(&stream, handle));
    if (!size)
        return OK;
    TRY(classify(&to, dst, size, ACCESS_READ_WRITE));
    TRY(classify(&from, src, size, ACCESS_READ));
    REQUIRE((to || !(how & DST_KNOWN)) && (from || !(how & SRC_KNOWN)), INVALID_VALUE);

    bool staged = !from && !on_host(to) && size <= STAGED && !(how & SYNC);
    struct work *work = work_new(run_copy, staged ? size : 0);
    work->dst = dst;
    work->src = staged ? (uintptr_t)memcpy(work->payload, POINTER(src), size) : src;
    work->size = size;
    work->count = (to ? 0 : DST_PAGEABLE) | (from ? 0 : SRC_PAGEABLE);
    /* Even the calls without a stream do not wait for a copy within device memory. */
    if (how & SYNC)
        work->by_caller = on_host(to) || on_host(from) || wants_sync(to) || wants_sync(from);
    else
        work->by_caller = !staged && (!to || !from || (on_host(to) && on_host(from)));
    return submit(stream, work);
}

EXPORT cuMemcpy(uint64_t dst, uint64_t src, size_t size)
{
    ENTER(NEED_CONTEXT);
    return copy(dst, src, size, NULL, SYNC);
}

EXPORT cuMemcpyAsync(uint64_t dst, uint64_t src, size_t size, void *stream)
{
    ENTER(NEED_CONTEXT);
    return copy(dst, src, size, stream, ASYNC);
}

EXPORT cuMemcpyHtoD_v2(uint64_t dst, uint64_t src, size_t size)
{
    ENTER(NEED_CONTEXT);
    return copy(dst, src, size, NULL, SYNC | DST_KNOWN);
}

EXPORT cuMemcpyDtoH_v2(uint64_t dst, uint64_t src, size_t size)
{
    ENTER(NEED_CONTEXT);
    return copy(dst, src, size, NULL, SYNC | SRC_KNOWN);
}

EXPORT cuMemcpyDtoDAsync_v2(uint64_t dst, uint64_t src, size_t size, void *stream)
{
    ENTER(NEED_CONTEXT);
    return copy(dst, src, size, stream, ASYNC | DST_KNOWN | SRC_KNOWN);
}

EXPORT cuMemcpyPeerAsync(uint64_t dst, void *dst_context, uint64_t src, void *src_context,
                         size_t size, void *stream)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(dst_context && src_context, INVALID_CONTEXT);
    return copy(dst, src, size, stream, ASYNC | DST_KNOWN | SRC_KNOWN);
}

struct plane_side {
    size_t x, y;
    int type;
    void *host;
    uint64_t address;
    void *array;
    size_t pitch;
};
struct plane {
    struct plane_side src, dst;
    size_t width, height;
};

static int run_plane(struct work *work)
{
    struct plane plane;
    memcpy(&plane, work->payload, sizeof plane);
    for (size_t row = 0; row < plane.height; row++)
        TRY(transfer(plane.dst.address + row * plane.dst.pitch,
                     plane.src.address + row * plane.src.pitch, plane.width, 0));
    return OK;
}

/* Only unified addresses of memory that the driver knows are simulated. */
EXPORT cuMemcpy2DAsync_v2(const struct plane *plane, void *handle)
{
    enum { UNIFIED = 4 };
    ENTER(NEED_CONTEXT);
    struct stream *stream;
    TRY(stream_find(&stream, handle));
    for (int i = 0; i < 2; i++) {
        const struct plane_side *side = i ? &plane->dst : &plane->src;
        struct memory *memory;
        REQUIRE(side->type == UNIFIED && !side->x && !side->y, NOT_SUPPORTED);
        REQUIRE(plane->width <= side->pitch && side->pitch <= INT32_MAX, INVALID_VALUE);
        TRY(classify(&memory, side->address, (plane->height - 1) * side->pitch + plane->width,
                     i ? ACCESS_READ_WRITE : ACCESS_READ));
        REQUIRE(memory, NOT_SUPPORTED);
    }
    struct work *work = work_new(run_plane, sizeof *plane);
    memcpy(work->payload, plane, sizeof *plane);
    return submit(stream, work);
}

struct batch_attributes {
    int order;
    struct location src, dst;
    unsigned flags;
};

EXPORT cuMemcpyBatchAsync_v2(const uint64_t *dsts, const uint64_t *srcs, const size_t *sizes,
                             size_t count, const struct batch_attributes *attributes,
                             const size_t *firsts, size_t attribute_count, void *stream)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory;
    bool legacy = (uintptr_t)stream <= 1;
    REQUIRE(!legacy && count && attribute_count && attribute_count <= count && !firsts[0],
            INVALID_VALUE);
    for (size_t i = 0; i < attribute_count; i++)
        REQUIRE(attributes[i].order >= 1 && attributes[i].order <= 3 && firsts[i] < count &&
                    (!i || firsts[i] > firsts[i - 1]),
                INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        TRY(classify(&memory, dsts[i], sizes[i], ACCESS_READ_WRITE));
        TRY(classify(&memory, srcs[i], sizes[i], ACCESS_READ));
    }
    /* A batch promises no order, so it runs backwards to expose callers that rely on one. */
    while (count--)
        TRY(copy(dsts[count], srcs[count], sizes[count], stream, ASYNC));
    return OK;
}

EXPORT cuMemcpyBatchAsync(const uint64_t *dsts, const uint64_t *srcs, const size_t *sizes,
                          size_t count, const struct batch_attributes *attributes,
                          const size_t *firsts, size_t attribute_count, size_t *failed,
                          void *stream)
{
    if (failed)
        *failed = SIZE_MAX;
    return cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, attributes, firsts, attribute_count,
                                 stream);
}

static int run_fill(struct work *work)
{
    for (uint64_t done = 0; done < work->size; done += STAGED)
        TRY(transfer(work->dst + done, (uintptr_t)work->payload, MIN(work->size - done, STAGED),
                     SRC_PAGEABLE));
    return OK;
}

EXPORT cuMemsetD8Async(uint64_t dst, uint8_t value, size_t size, void *handle)
{
    ENTER(NEED_CONTEXT);
    struct stream *stream;
    struct memory *to;
    TRY(stream_find(&stream, handle));
    if (!size)
        return OK;
    TRY(classify(&to, dst, size, ACCESS_READ_WRITE));
    REQUIRE(to, INVALID_VALUE);
    struct work *work = work_new(run_fill, MIN(size, STAGED));
    memset(work->payload, value, MIN(size, STAGED));
    work->dst = dst;
    work->size = size;
    return submit(stream, work);
}
