/* Real pins, as io_uring fixed buffers: after an unmap they still reach the old pages.
 *
 * They count against the user's locked-memory limit, which the code under test needs too,
 * so only a share of it is used. A registration beyond that share holds no pages, and
 * reaches whatever is mapped at its address. */
#include "sim.h"

#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define SLOTS 256

static pthread_mutex_t ring_lock = PTHREAD_MUTEX_INITIALIZER;
static struct io_uring_params layout;
static struct io_uring_sqe *request;
static char *rings;
static int ring, channel[2];
static uint64_t budget, charges[SLOTS];

void pages_start(void)
{
    static struct iovec empty[SLOTS];
    struct rlimit limit;
    if ((ring = syscall(SYS_io_uring_setup, 1, &layout)) < 0)
        return;
    size_t size = layout.cq_off.cqes + layout.cq_entries * sizeof(struct io_uring_cqe) + KIB;
    rings = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    request = mmap(NULL, sizeof *request, PROT_READ | PROT_WRITE, MAP_SHARED, ring,
                   IORING_OFF_SQES);
    /* Bytes move through a pipe, because file I/O would start kernel workers, which the tests
     * would take for leaked threads. */
    if (rings == MAP_FAILED || request == MAP_FAILED || getrlimit(RLIMIT_MEMLOCK, &limit) ||
        syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, empty, SLOTS) ||
        pipe2(channel, O_CLOEXEC | O_NONBLOCK)) {
        close(ring);
        return;
    }
    budget = geteuid() ? MIN(limit.rlim_cur / 4, 16 * MIB) : 16 * MIB;
}

static bool set_slot(int slot, uint64_t start, uint64_t size)
{
    struct iovec buffer = {POINTER(start), size};
    struct io_uring_rsrc_update2 update = {.offset = slot, .data = (uintptr_t)&buffer, .nr = 1};
    return syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE, &update,
                   sizeof update) == 1;
}

int pages_pin(uint64_t start, uint64_t size)
{
    uint64_t charge = ROUND_UP(start % HOST_PAGE + size, HOST_PAGE);
    int slot = 0;
    pthread_mutex_lock(&ring_lock);
    while (slot < SLOTS && charges[slot])
        slot++;
    if (slot < SLOTS && charge <= budget && set_slot(slot, start, size))
        budget -= charges[slot] = charge;
    else
        slot = -1;
    pthread_mutex_unlock(&ring_lock);
    return slot;
}

void pages_unpin(int slot)
{
    if (slot < 0)
        return;
    pthread_mutex_lock(&ring_lock);
    set_slot(slot, 0, 0);
    budget += charges[slot];
    charges[slot] = 0;
    pthread_mutex_unlock(&ring_lock);
}

static int run(int opcode, int fd, int slot, uint64_t address, unsigned size)
{
    unsigned *head = (unsigned *)(rings + layout.cq_off.head);
    unsigned *tail = (unsigned *)(rings + layout.cq_off.tail);
    struct io_uring_cqe *results = (struct io_uring_cqe *)(rings + layout.cq_off.cqes);
    *request = (struct io_uring_sqe){
        .opcode = opcode, .fd = fd, .addr = address, .len = size, .buf_index = slot};
    __atomic_add_fetch((unsigned *)(rings + layout.sq_off.tail), 1, __ATOMIC_RELEASE);
    while (*head == __atomic_load_n(tail, __ATOMIC_ACQUIRE))
        syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    int result = results[*head % layout.cq_entries].res;
    __atomic_add_fetch(head, 1, __ATOMIC_RELEASE);
    return result;
}

void pages_move(int slot, uint64_t address, char *bytes, uint64_t size, bool into_pin)
{
    pthread_mutex_lock(&ring_lock);
    for (ssize_t moved; size; address += moved, bytes += moved, size -= moved) {
        unsigned step = MIN(size, 64 * KIB);
        moved = into_pin ? write(channel[1], bytes, step)
                         : run(IORING_OP_WRITE_FIXED, channel[1], slot, address, step);
        if (moved <= 0 || moved != (into_pin
                                    ? run(IORING_OP_READ_FIXED, channel[0], slot, address, moved)
                                    : read(channel[0], bytes, moved)))
            abort();
    }
    pthread_mutex_unlock(&ring_lock);
}
