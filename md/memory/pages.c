/* Maps host pages and places them. */
#include "pages.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Spelt out, because the headers at build time may be older than the kernel. */
enum { POLICY_PREFERRED = 1, POLICY_BIND = 2 };
enum { MAX_NODES = 1024 };

/* A guard page on each side stops overruns, and keeps the kernel from merging the mapping with a
 * neighbour: /proc then reports huge pages and NUMA nodes for it alone. */
int md_pages_map(size_t length, size_t alignment, uintptr_t *address)
{
    size_t page = getpagesize(), reserved;
    if (__builtin_add_overflow(length, alignment + page, &reserved))
        return ENOMEM;
    char *base = mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return errno;
    char *start = (char *)(((uintptr_t)base + alignment) & -alignment);
    char *low = start - page, *high = start + length + page;
    if (mprotect(start, length, PROT_READ | PROT_WRITE)) {
        int error = errno;
        munmap(base, reserved);
        return error;
    }
    if (base < low)
        munmap(base, low - base);
    if (high < base + reserved)
        munmap(high, base + reserved - high);
    *address = (uintptr_t)start;
    return 0;
}

void md_pages_unmap(uintptr_t *address, size_t length)
{
    if (*address)
        munmap((void *)(*address - getpagesize()), length + 2 * getpagesize());
    *address = 0;
}

int md_pages_huge(uintptr_t address, size_t length, bool wanted)
{
    return madvise((void *)address, length, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE) ? errno : 0;
}

enum { MASK_BITS = 8 * sizeof(long) };

typedef struct {
    unsigned long bits[MAX_NODES / MASK_BITS];
} node_mask;

/* The mask is empty for a node that cannot exist. */
static node_mask mask_of(unsigned node)
{
    node_mask mask = {0};
    if (node < MAX_NODES)
        mask.bits[node / MASK_BITS] = 1ul << node % MASK_BITS;
    return mask;
}

int md_pages_place(uintptr_t address, size_t length, unsigned node, bool strict)
{
    if (node >= MAX_NODES)
        return EINVAL;
    node_mask mask = mask_of(node);
    long policy = strict ? POLICY_BIND : POLICY_PREFERRED;
    return syscall(SYS_mbind, address, length, policy, &mask, MAX_NODES + 1l, 0l) ? errno : 0;
}

int md_pages_prefer_node(unsigned node)
{
    node_mask mask = mask_of(node);
    return syscall(SYS_set_mempolicy, (long)POLICY_PREFERRED, &mask, MAX_NODES + 1l) ? errno : 0;
}
