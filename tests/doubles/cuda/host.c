/* Memory that the CPU can touch too: managed, allocated pinned, and registered. */
#include "sim.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>

enum { POPULATE_READ = 22, POPULATE_WRITE = 23 };
enum { REGISTER_IO = 4, REGISTER_READ_ONLY = 8 };

static int advise(uint64_t start, uint64_t size, int advice)
{
    return madvise(POINTER(start - start % HOST_PAGE), size + start % HOST_PAGE, advice);
}

bool host_mapped(uint64_t start, uint64_t size)
{
    return !msync(POINTER(start - start % HOST_PAGE), size + start % HOST_PAGE, MS_ASYNC);
}

int host_allocate(struct memory **memory, enum kind kind, uint64_t size)
{
    TRY(capture_unsafe_call());
    REQUIRE(size, INVALID_VALUE);
    REQUIRE(size / HOST_PAGE < (uint64_t)sysconf(_SC_PHYS_PAGES), OUT_OF_MEMORY);
    struct range *range = allocate(sizeof *range);
    int error = space_reserve(range, size, 0, 0);
    /* The mapping is shared, as the real driver's mappings are. */
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    if (!error &&
        mmap(POINTER(range->start), size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
        space_free(range);
        error = OUT_OF_MEMORY;
    }
    if (error) {
        free(range);
        return error;
    }
    *memory = memory_add(kind, range->start, size, current());
    (*memory)->mapping = *range;
    (*memory)->reservation = range;
    return OK;
}

void host_release(struct memory *memory)
{
    if (memory->kind == HOST_REGISTERED) {
        pages_unpin(memory->slot);
        return;
    }
    mmap(POINTER(memory->range.start), memory->range.size, PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
    space_free(memory->reservation);
    free(memory->reservation);
}

EXPORT cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory;
    REQUIRE(flags == 1 || flags == 2, INVALID_VALUE);
    TRY(host_allocate(&memory, MANAGED, size));
    memory->sync_memops = true;
    *address = memory->range.start;
    return OK;
}

EXPORT cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory;
    REQUIRE(flags <= 7, INVALID_VALUE);
    TRY(host_allocate(&memory, HOST_ALLOCATED, size));
    *pointer = POINTER(memory->range.start);
    return OK;
}

EXPORT cuMemFreeHost(void *pointer)
{
    ENTER(NEED_CONTEXT);
    return pointer ? memory_free((uintptr_t)pointer, 1 << HOST_ALLOCATED, INVALID_VALUE) : OK;
}

static bool is_private_page(uint64_t address)
{
    uint64_t entry = 0;
    int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool known = pread(fd, &entry, sizeof entry, address / HOST_PAGE * sizeof entry) > 0;
    close(fd);
    return known && !(entry >> 61 & 1);
}

/* The kernel refuses lasting writable pins on pages that it may have to write back. */
static bool is_shared_disk_file(uint64_t address)
{
    FILE *maps = is_private_page(address) ? NULL : fopen("/proc/self/maps", "re");
    char line[4352], mode[5];
    bool disk = false;
    while (maps && fgets(line, sizeof line, maps)) {
        unsigned long start, end;
        unsigned major;
        struct statfs system;
        if (sscanf(line, "%lx-%lx %4s %*x %x", &start, &end, mode, &major) != 4 || end <= address)
            continue;
        line[strcspn(line, "\n")] = 0;
        const char *path = strchr(line, '/');
        disk = mode[3] == 's' && (major || (path && !statfs(path, &system) &&
                                            system.f_type != TMPFS_MAGIC &&
                                            system.f_type != HUGETLBFS_MAGIC));
        break;
    }
    if (maps)
        fclose(maps);
    return disk;
}

/* Faults the pages in as a pin does, which also checks that they allow the access. */
static bool can_pin(uint64_t start, uint64_t size, bool read_only)
{
    int advice = read_only ? POPULATE_READ : POPULATE_WRITE;
    bool kernel_can_populate = !madvise(NULL, 0, advice);
    return host_mapped(start, size) && !(kernel_can_populate && advise(start, size, advice)) &&
           (read_only || !is_shared_disk_file(start));
}

EXPORT cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    uint64_t start = (uintptr_t)pointer;
    bool read_only = flags & REGISTER_READ_ONLY;
    TRY(capture_unsafe_call());
    REQUIRE(start && start + size > start && flags <= 15 && !(flags & REGISTER_IO) &&
            !space_overlaps(start, size), INVALID_VALUE);
    REQUIRE(!table_overlaps(&memories, start, size), HOST_MEMORY_ALREADY_REGISTERED);

    pthread_mutex_unlock(&lock);
    bool pinnable = can_pin(start, size, read_only);
    int slot = pinnable && !read_only ? pages_pin(start, size) : -1;
    pthread_mutex_lock(&lock);

    REQUIRE(pinnable, INVALID_VALUE);
    if (table_overlaps(&memories, start, size)) {
        pages_unpin(slot);
        return HOST_MEMORY_ALREADY_REGISTERED;
    }
    struct memory *memory = memory_add(HOST_REGISTERED, start, size, current());
    memory->slot = slot;
    memory->read_only = read_only;
    return OK;
}

EXPORT cuMemHostUnregister(void *pointer)
{
    ENTER(NEED_CONTEXT);
    return memory_free((uintptr_t)pointer, 1 << HOST_REGISTERED, HOST_MEMORY_NOT_REGISTERED);
}

EXPORT cuMemHostGetDevicePointer_v2(uint64_t *address, void *pointer, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    struct memory *memory = table_find(&memories, (uintptr_t)pointer);
    REQUIRE(memory && memory->kind >= HOST_ALLOCATED && !flags, INVALID_VALUE);
    *address = (uintptr_t)pointer;
    return OK;
}

/* Fills in up to `capacity` registrations, and returns how many there are. */
EXPORT sim_host_pins(struct range *pins, int capacity)
{
    LOCK();
    int count = 0;
    for (size_t i = 0; i < memories.count; i++)
        if (((struct memory *)memories.items[i])->kind == HOST_REGISTERED && count++ < capacity)
            pins[count - 1] = *memories.items[i];
    return count;
}

EXPORT sim_holds_pages(uint64_t address)
{
    LOCK();
    struct memory *memory = table_find(&memories, address);
    return memory && memory->kind == HOST_REGISTERED && memory->slot >= 0;
}
