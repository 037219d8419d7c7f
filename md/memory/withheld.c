/* Keeps host ranges from forked children, and makes them fault there.
 *
 * Our own mappings have MADV_DONTFORK for good. The program's memory is marked only for the length
 * of each fork. A lasting mark would split its mapping, which makes `mremap` fail, and would stay
 * on the pages when they are moved or given to another owner. */
#include "withheld.h"

#include "base/maps.h"
#include "pages.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Spelt out, because the headers at build time may be older than the kernel. */
enum { WIPE_ON_FORK = 18, KEEP_ON_FORK = 19 };
enum { FEW_RANGES = 256 };

typedef struct own_mapping {
    struct own_mapping *next;
    md_page_range range;
} own_mapping;

static own_mapping *own_mappings;
static md_link borrowed = {&borrowed, &borrowed}; /* of md_withheld */
/* Held only to change or read the lists, and across fork. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define FOR_EACH_BORROWED(each)                                                                    \
    for (md_withheld *each = (md_withheld *)borrowed.next; &each->link != &borrowed;               \
         each = (md_withheld *)each->link.next)

static int advise(md_page_range range, int advice)
{
    return madvise((void *)range.start, range.end - range.start, advice) ? errno : 0;
}

/* Spares the fork the copying of a range, and returns the advice that undoes that, or 0. Prefer
 * MADV_WIPEONFORK, as libibverbs may have set MADV_DONTFORK here and relies on it to stay. The
 * kernel takes that advice only for anonymous memory, and copies no shared memory anyway. */
static int hide(md_page_range range)
{
    md_mapped mapped;
    if (!advise(range, WIPE_ON_FORK))
        return KEEP_ON_FORK;
    advise(range, KEEP_ON_FORK);
    if (md_maps_query(range.start, range.end, &mapped) == 1 && !mapped.private_file_bytes)
        return 0;
    advise(range, MADV_DONTFORK);
    return MADV_DOFORK;
}

/* Returns how many borrowed ranges may be hidden. Each splits a mapping in three, and both
 * processes must be left with half of their free mappings. */
static size_t affordable_ranges(void)
{
    size_t wanted = 0;
    FOR_EACH_BORROWED(each)
        wanted += each->count;
    long free = wanted > FEW_RANGES ? md_maps_limit() - md_maps_count() : 4 * FEW_RANGES;
    return free > 0 ? (size_t)free / 4 : 0;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    /* Mark our own mappings again, because another library may have undone that. Before Linux 5.12,
     * libibverbs applies MADV_DOFORK to whatever it deregisters. */
    for (own_mapping *each = own_mappings; each; each = each->next)
        advise(each->range, MADV_DONTFORK);
    size_t room = affordable_ranges();
    FOR_EACH_BORROWED(each) {
        room -= each->hidden = each->is_current(each->holder) ? md_min(each->count, room) : 0;
        for (size_t i = 0; i < each->hidden; i++)
            each->items[i].undo = hide(each->items[i].range);
    }
}

static void in_parent(void)
{
    int error = errno; /* of a fork that failed */
    FOR_EACH_BORROWED(each)
        for (size_t i = 0; i < each->hidden; i++)
            if (each->items[i].undo)
                advise(each->items[i].range, each->items[i].undo);
    pthread_mutex_unlock(&lock);
    errno = error;
}

/* Maps inaccessible pages over a range. An inherited array would otherwise silently read zeros, or
 * whatever the child maps there next. */
static void plug(md_page_range range)
{
    static const char failure[] = "ucx_md: a forked child cannot map over memory that has "
                                  "inherit=False; raise vm.max_map_count or ulimit -v\n";
    if (mmap((void *)range.start, range.end - range.start, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED) {
        (void)!write(STDERR_FILENO, failure, sizeof failure - 1);
        abort();
    }
}

static void in_child(void)
{
    for (own_mapping *each = own_mappings; each; each = each->next)
        plug(each->range);
    FOR_EACH_BORROWED(each)
        for (size_t i = 0; i < each->hidden; i++)
            plug(each->items[i].range);
    md_list_init(&borrowed);
    pthread_mutex_unlock(&lock);
}

void md_withheld_set_up(void) { pthread_atfork(before_fork, in_parent, in_child); }

void md_withheld_add(md_withheld *ranges)
{
    pthread_mutex_lock(&lock);
    md_list_append(&borrowed, &ranges->link);
    pthread_mutex_unlock(&lock);
}

void md_withheld_remove(md_withheld *ranges)
{
    pthread_mutex_lock(&lock);
    md_list_remove(&ranges->link);
    pthread_mutex_unlock(&lock);
}

size_t md_withheld_list(md_page_range *found, size_t room)
{
    size_t count = 0;
    pthread_mutex_lock(&lock);
    for (own_mapping *each = own_mappings; each; each = each->next, count++)
        if (count < room)
            found[count] = each->range;
    size_t affordable = affordable_ranges();
    FOR_EACH_BORROWED(each) {
        size_t hidden = each->is_current(each->holder) ? md_min(each->count, affordable) : 0;
        affordable -= hidden;
        for (size_t i = 0; i < hidden; i++, count++)
            if (count < room)
                found[count] = each->items[i].range;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

int md_pages_withhold(uintptr_t address, size_t length)
{
    md_page_range range = {address, address + length};
    own_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return ENOMEM;
    /* Mark it under the lock, so that no fork finds a hole that is not listed. */
    pthread_mutex_lock(&lock);
    int error = advise(range, MADV_DONTFORK);
    if (!error) {
        *mapping = (own_mapping){own_mappings, range};
        own_mappings = mapping;
    }
    pthread_mutex_unlock(&lock);
    if (error)
        free(mapping);
    return error;
}

void md_pages_forget(uintptr_t address)
{
    pthread_mutex_lock(&lock);
    own_mapping **link = &own_mappings;
    while (*link && (*link)->range.start != address)
        link = &(*link)->next;
    own_mapping *mapping = *link;
    if (mapping)
        *link = mapping->next;
    pthread_mutex_unlock(&lock);
    free(mapping);
}
