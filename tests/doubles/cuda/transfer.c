/* Moves bytes between addresses as the GPU sees them. Addresses are looked up when the work runs,
 * so memory that went away while the work was queued is a fault. */
#include "sim.h"

#define BOUNCE (64 * KIB)
#define LOST_BYTE 0xdd

struct side { struct memory *memory; uint64_t address; };

static bool resolve(struct side *side, uint64_t address, uint64_t *size, bool pageable)
{
    *side = (struct side){pageable ? NULL : table_find(&memories, address), address};
    if (side->memory)
        *size = MIN(*size, end_of(&side->memory->range) - address);
    return pageable || side->memory;
}

/* Return a pointer to the bytes, or NULL if a plain memcpy cannot reach them. */
static char *bytes_of(struct side side, uint64_t size)
{
    struct memory *memory = side.memory;
    if (on_device(memory))
        return memory->backing->header->use == USE_MULTICAST
                   ? NULL
                   : memory->backing->bytes + (side.address - memory->mapping.start);
    if (memory && memory->kind == HOST_REGISTERED &&
        (memory->slot >= 0 || !host_mapped(side.address, size)))
        return NULL;
    return POINTER(side.address);
}

static void load(struct side from, char *bytes, uint64_t size)
{
    if (from.memory->kind == HOST_REGISTERED && from.memory->slot >= 0)
        pages_move(from.memory->slot, from.address, bytes, size, false);
    else
        memset(bytes, LOST_BYTE, size);
}

static void store(struct side to, char *bytes, uint64_t size)
{
    if (on_device(to.memory))
        multicast_write(to.memory->backing, to.address - to.memory->mapping.start, bytes, size);
    else if (to.memory->slot >= 0)
        pages_move(to.memory->slot, to.address, bytes, size, true);
}

/* This is called without the lock, and returns the number of bytes that it moved. */
static uint64_t move(struct side to, struct side from, uint64_t size)
{
    char *dst = bytes_of(to, size), *src = bytes_of(from, size);
    if (dst && src) {
        memmove(dst, src, size);
    } else if (dst) {
        load(from, dst, size);
    } else if (src) {
        store(to, src, size);
    } else {
        size = MIN(size, BOUNCE);
        char *bounce = allocate(size);
        load(from, bounce, size);
        store(to, bounce, size);
        free(bounce);
    }
    return size;
}

int transfer(uint64_t dst, uint64_t src, uint64_t size, unsigned pageable)
{
    for (uint64_t step; (step = size); dst += step, src += step, size -= step) {
        struct side sides[2];
        REQUIRE(resolve(&sides[0], dst, &step, pageable & DST_PAGEABLE) &&
                resolve(&sides[1], src, &step, pageable & SRC_PAGEABLE), ILLEGAL_ADDRESS);
        for (int i = 0; i < 2; i++)
            if (sides[i].memory)
                sides[i].memory->references++;
        pthread_mutex_unlock(&lock);
        step = move(sides[0], sides[1], step);
        pthread_mutex_lock(&lock);
        for (int i = 0; i < 2; i++)
            if (sides[i].memory)
                memory_release(sides[i].memory);
    }
    return OK;
}
