/* The driver's address space, which the CPU cannot touch, and the life of each range in it. */
#include "sim.h"

#define SPACE_BYTES (256 * GIB)

struct table memories;
static struct table taken;
static struct range space;

int space_start(void)
{
    void *start = mmap(NULL, SPACE_BYTES + GRANULARITY, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
    space = (struct range){ROUND_UP((uintptr_t)start, GRANULARITY), SPACE_BYTES};
    return OK;
}

bool space_overlaps(uint64_t start, uint64_t size)
{
    return start < end_of(&space) && start + size > space.start;
}

/* This takes the first gap that fits, so that a freed address is reused at once. */
int space_reserve(struct range *range, uint64_t size, uint64_t alignment, uint64_t hint)
{
    REQUIRE(size <= SPACE_BYTES && alignment <= SPACE_BYTES, OUT_OF_MEMORY);
    size = ROUND_UP(size, GRANULARITY);
    alignment = alignment > GRANULARITY ? alignment : GRANULARITY;
    uint64_t start = hint;
    if (hint < space.start || hint > end_of(&space) - size || hint % alignment ||
        table_overlaps(&taken, hint, size)) {
        start = ROUND_UP(space.start, alignment);
        for (size_t i = 0; i < taken.count && taken.items[i]->start < start + size; i++)
            start = ROUND_UP(end_of(taken.items[i]), alignment);
    }
    REQUIRE(start + size <= end_of(&space), OUT_OF_MEMORY);
    *range = (struct range){start, size};
    table_add(&taken, range);
    return OK;
}

void space_free(struct range *range)
{
    table_remove(&taken, range);
}

struct memory *memory_add(enum kind kind, uint64_t start, uint64_t size, struct context *context)
{
    struct memory *memory = allocate(sizeof *memory);
    memory->range = memory->mapping = (struct range){start, size};
    memory->kind = kind;
    memory->id = next_id();
    memory->references = 1;
    memory->context = context;
    memory->device = context ? context->device : 0;
    table_add(&memories, &memory->range);
    return memory;
}

void memory_release(struct memory *memory)
{
    if (--memory->references)
        return;
    if (memory->kind == DEVICE) {
        block_release(memory);
    } else if (memory->kind == MAPPED) {
        allocation_unmapped(memory->allocation);
    } else if (memory->kind == IMPORTED) {
        backing_release(memory->backing);
        space_free(memory->reservation);
        free(memory->reservation);
    } else {
        host_release(memory);
    }
    free(memory);
}

void memory_remove(struct memory *memory)
{
    table_remove(&memories, &memory->range);
    memory_release(memory);
}

int memory_free(uint64_t address, unsigned kinds, int unknown)
{
    TRY(capture_unsafe_call());
    struct memory *memory = table_find(&memories, address);
    REQUIRE(memory, unknown);
    REQUIRE(kinds >> memory->kind & 1 && memory->range.start == address && !memory->freeing,
            INVALID_VALUE);
    uint64_t id = memory->id;
    memory->freeing = true;
    drain(on_device(memory) ? memory->context : NULL);
    /* Its context may have been destroyed during the wait. */
    memory = table_find(&memories, address);
    if (memory && memory->id == id)
        memory_remove(memory);
    return OK;
}

EXPORT cuMemFree_v2(uint64_t address)
{
    ENTER(NEED_CONTEXT);
    return address ? memory_free(address, 1 << DEVICE | 1 << MANAGED, INVALID_VALUE) : OK;
}
