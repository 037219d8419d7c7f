/* Device pages. Each process has one sparse memfd, and each allocation is a slice of that file
 * which starts with a header. Slices are never reused.
 *
 * Whoever else wants a slice opens the file anew and takes a read lock on it. Such a lock
 * belongs to the open file, so it lasts as long as a descriptor or a mapping does, and ends
 * with a killed process. The owner discards the pages only when it can get the write lock. */
#include "sim.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define HEADER GPU_PAGE
#define MAGIC UINT64_C(0x73696d2d63756461)
_Static_assert(sizeof(struct header) <= HEADER, "the header overlaps the data");

struct orphan { struct orphan *next; struct range slice; };

static struct origin heap;
static struct orphan *orphans, **orphans_end = &orphans;

int backing_start(void)
{
    struct stat status;
    heap.pid = getpid();
    heap.fd = memfd_create("sim-cuda", MFD_CLOEXEC);
    REQUIRE(heap.fd >= 0 && !ftruncate(heap.fd, INT64_C(1) << 60) && !fstat(heap.fd, &status),
            OPERATING_SYSTEM);
    heap.inode = status.st_ino;
    return OK;
}

static bool lock_slice(int fd, short type, uint64_t offset)
{
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    return !fcntl(fd, F_OFD_SETLK, &range);
}

static void discard(struct range slice)
{
    if (lock_slice(heap.fd, F_WRLCK, slice.start)) {
        if (fallocate(heap.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slice.start, slice.size))
            abort();
        lock_slice(heap.fd, F_UNLCK, slice.start);
        return;
    }
    *orphans_end = allocate(sizeof **orphans_end);
    (*orphans_end)->slice = slice;
    orphans_end = &(*orphans_end)->next;
}

/* An orphan is a freed slice that could not be discarded because it was still in use. A free adds
 * at most one, so retrying two on each call keeps up with any rate of frees at a constant cost. */
static void retry_orphans(void)
{
    for (int i = 0; i < 2 && orphans; i++) {
        struct orphan *orphan = orphans;
        if (!(orphans = orphan->next))
            orphans_end = &orphans;
        discard(orphan->slice);
        free(orphan);
    }
}

static int map(struct backing **backing, int fd, uint64_t offset, uint64_t size)
{
    char *bytes = mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
    madvise(bytes, HEADER + size, MADV_DONTFORK);
    *backing = allocate(sizeof **backing);
    **backing = (struct backing){(struct header *)bytes, bytes + HEADER, size, 1, -1, false};
    return OK;
}

int backing_create(struct backing **backing, enum use use, int device, uint64_t size)
{
    bool charged = use == USE_BLOCK || use == USE_VMM;
    REQUIRE(size <= DEVICE_BYTES - (charged ? device_used[device] : 0), OUT_OF_MEMORY);
    retry_orphans();
    TRY(map(backing, heap.fd, heap.offset, size));
    struct header *header = (*backing)->header;
    header->size = size;
    header->origin = heap;
    header->use = use;
    header->physical = physical[device];
    header->magic = MAGIC;
    heap.offset += HEADER + size;
    (*backing)->own = true;
    if (charged) {
        (*backing)->charged = device;
        device_used[device] += size;
    }
    return OK;
}

/* The descriptor's file position tells which slice it stands for. */
static int reopen(const struct origin *origin)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", origin->pid, origin->fd);
    if (stat(path, &status) || !S_ISREG(status.st_mode) || status.st_ino != origin->inode)
        return -1;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || (lock_slice(fd, F_RDLCK, origin->offset) &&
                   lseek(fd, origin->offset, SEEK_SET) >= 0))
        return fd;
    close(fd);
    return -1;
}

int backing_fd(const struct backing *backing)
{
    return reopen(&backing->header->origin);
}

int backing_from_fd(struct backing **backing, int fd)
{
    struct { uint64_t magic, size; } start;
    off_t offset = lseek(fd, 0, SEEK_CUR);
    REQUIRE(pread(fd, &start, sizeof start, offset) == sizeof start && start.magic == MAGIC,
            INVALID_VALUE);
    return map(backing, fd, offset, start.size);
}

int backing_open(struct backing **backing, const struct origin *origin)
{
    int fd = reopen(origin);
    REQUIRE(fd >= 0, INVALID_VALUE);
    int error = backing_from_fd(backing, fd);
    close(fd);
    if (!error && __atomic_load_n(&(*backing)->header->released, __ATOMIC_ACQUIRE)) {
        backing_release(*backing);
        return INVALID_VALUE;
    }
    return error;
}

void backing_release(struct backing *backing)
{
    if (--backing->references)
        return;
    struct range slice = {backing->header->origin.offset, HEADER + backing->size};
    if (backing->header->use == USE_MULTICAST)
        multicast_forget(backing);
    if (backing->own)
        __atomic_store_n(&backing->header->released, 1, __ATOMIC_RELEASE);
    munmap(backing->header, slice.size);
    if (backing->charged >= 0)
        device_used[backing->charged] -= backing->size;
    if (backing->own)
        discard(slice);
    free(backing);
}

/* Give the libgdrapi double a descriptor for device pages. The caller must close it, and a
 * mapping made from it keeps the pages alive. */
EXPORT sim_device_backing(uint64_t address, uint64_t length, int *fd, uint64_t *offset,
                          uint64_t *buffer_id)
{
    ENTER(NEED_INIT);
    REQUIRE(length && address % GPU_PAGE == 0, INVALID_VALUE);
    /* A small allocation may start anywhere in the page. */
    REQUIRE(table_overlaps(&memories, address, GPU_PAGE), INVALID_VALUE);
    struct memory *memory = (struct memory *)memories.items[table_index(&memories, address)];
    REQUIRE(on_device(memory) && length <= end_of(&memory->mapping) - address, INVALID_VALUE);
    REQUIRE(table_overlaps(&memories, (address + length - 1) / GPU_PAGE * GPU_PAGE, GPU_PAGE),
            INVALID_VALUE);
    REQUIRE((*fd = backing_fd(memory->backing)) >= 0, OPERATING_SYSTEM);
    *offset = memory->backing->header->origin.offset + HEADER + address - memory->mapping.start;
    *buffer_id = memory->id;
    return OK;
}
