/* Asks the kernel what this process has mapped: by ioctl if it can, otherwise through /proc. */
#include "maps.h"
#include "descriptors.h"
#include "tree.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux 6.11's PROCMAP_QUERY, which older headers lack. */
typedef struct {
    uint64_t size, query_flags, address, start, end, flags, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
} vma;
#define QUERY _IOWR('f', 17, vma)
enum { READABLE = 1, WRITABLE = 2, SHARED = 8 };

static atomic_int maps_fd = -1;
static atomic_bool lacks_query;

static int descriptor(void)
{
    int fd = maps_fd;
    if (fd >= 0)
        return fd;
    md_fill_standard_descriptors();
    int opened = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (opened < 0 || atomic_compare_exchange_strong(&maps_fd, &fd, opened))
        return opened;
    close(opened);
    return fd;
}

void md_maps_after_fork(void)
{
    int fd = atomic_exchange(&maps_fd, -1);
    if (fd >= 0)
        close(fd); /* it describes the parent */
}

/* Returns 1 with the mapping that has `found->address`, 0 if there is none, or -1 if the kernel
 * does not answer. */
static int ask(vma *found)
{
    if (!ioctl(descriptor(), QUERY, found))
        return 1;
    if (errno == ENOTTY)
        lacks_query = true;
    return errno == ENOENT ? 0 : -1;
}

/* Gives the same answers as `ask`, by reading on in the text of /proc/self/maps. */
static int scan(FILE *text, vma *found)
{
    char rights[5];
    while (fscanf(text, "%" SCNx64 "-%" SCNx64 " %4s %*x %x:%x %" SCNu64 "%*[^\n]", &found->start,
                  &found->end, rights, &found->major, &found->minor, &found->inode) == 6) {
        found->flags = (rights[0] == 'r' ? READABLE : 0) | (rights[1] == 'w' ? WRITABLE : 0) |
                       (rights[3] == 's' ? SHARED : 0);
        if (found->end > found->address)
            return found->start <= found->address;
    }
    return feof(text) ? 0 : -1;
}

int md_maps_query(uintptr_t start, uintptr_t end, md_mapped *mapped)
{
    *mapped = (md_mapped){start, start, true, true, true, 0};
    FILE *text = NULL;
    int status = 1;
    while (mapped->end < end) {
        vma found = {.size = sizeof found, .address = mapped->end};
        status = text || lacks_query ? -1 : ask(&found);
        if (status < 0 && (text || (text = fopen("/proc/self/maps", "re"))))
            status = scan(text, &found);
        if (status != 1)
            break;
        if (!(found.flags & SHARED) && found.inode)
            mapped->private_file_bytes += md_min(found.end, end) - found.address;
        mapped->start = md_min(mapped->start, found.start);
        mapped->end = found.end;
        mapped->readable &= !!(found.flags & READABLE);
        mapped->writable &= !!(found.flags & WRITABLE);
        mapped->private_anonymous &= !(found.flags & SHARED) && !found.inode;
    }
    if (text)
        fclose(text);
    return status;
}

long md_maps_count(void)
{
    long count = 0;
    FILE *text = fopen("/proc/self/maps", "re");
    for (int letter; text && (letter = getc_unlocked(text)) != EOF;)
        count += letter == '\n';
    if (text)
        fclose(text);
    return count;
}

long md_maps_limit(void)
{
    long limit;
    FILE *text = fopen("/proc/sys/vm/max_map_count", "re");
    bool known = text && fscanf(text, "%ld", &limit) == 1;
    if (text)
        fclose(text);
    return known ? limit : 65530;
}

bool md_maps_exist(uintptr_t address)
{
    unsigned char resident;
    void *page = (void *)(address & -(uintptr_t)getpagesize());
    return !mincore(page, 1, &resident) || errno != ENOMEM;
}

uintptr_t md_maps_absent(uintptr_t start, uintptr_t end)
{
    unsigned char resident[4096];
    uintptr_t page = (uintptr_t)getpagesize(), absent = 0;
    for (start &= -page; start < end; start += sizeof resident * page) {
        uintptr_t pages = md_min((end - start - 1) / page + 1, sizeof resident);
        if (mincore((void *)start, pages * page, resident))
            break;
        for (uintptr_t i = 0; i < pages; i++)
            absent += resident[i] & 1 ? 0 : page;
    }
    return absent;
}
