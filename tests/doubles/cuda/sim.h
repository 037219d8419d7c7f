/* A simulated libcuda.so.1 for the tests: what its parts share.
 *
 * One lock guards all state. Every function here expects it held unless it says otherwise;
 * those that wait or move bytes drop it meanwhile, so pointers need a reference to survive. */
#ifndef SIM_H
#define SIM_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default"))) int
#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)
#define HOST_PAGE ((uint64_t)getpagesize())
#define GPU_PAGE (64 * KIB)
#define GRANULARITY (2 * MIB)
#define UNIT 512 /* alignment of small allocations */
#define DEVICE_BYTES (16 * GIB)
#define MAX_DEVICES 16
#define MAX_BINDINGS 64
#define DRIVER_VERSION 13000
#define ROUND_UP(n, to) (((n) + (to) - 1) / (to) * (to))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define POINTER(address) ((void *)(uintptr_t)(address))
#define REQUIRE(condition, error) do { if (!(condition)) return (error); } while (0)
#define TRY(call) do { int error_ = (call); if (error_) return error_; } while (0)

#define ERRORS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(DEINITIALIZED, 4) \
    X(STUB_LIBRARY, 34) X(DEVICE_UNAVAILABLE, 46) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) \
    X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) X(UNMAP_FAILED, 206) \
    X(ALREADY_MAPPED, 208) X(NO_BINARY_FOR_GPU, 209) X(NOT_MAPPED, 211) \
    X(ECC_UNCORRECTABLE, 214) X(PEER_ACCESS_UNSUPPORTED, 217) X(INVALID_PTX, 218) \
    X(JIT_COMPILER_NOT_FOUND, 221) X(UNSUPPORTED_PTX_VERSION, 222) X(OPERATING_SYSTEM, 304) \
    X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600) \
    X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701) \
    X(PEER_ACCESS_ALREADY_ENABLED, 704) X(PEER_ACCESS_NOT_ENABLED, 705) \
    X(CONTEXT_IS_DESTROYED, 709) X(TOO_MANY_PEERS, 711) X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
    X(HOST_MEMORY_NOT_REGISTERED, 713) X(LAUNCH_FAILED, 719) X(NOT_PERMITTED, 800) \
    X(NOT_SUPPORTED, 801) X(SYSTEM_NOT_READY, 802) X(SYSTEM_DRIVER_MISMATCH, 803) \
    X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) \
    X(STREAM_CAPTURE_ISOLATION, 905) X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907) \
    X(STREAM_CAPTURE_WRONG_THREAD, 908) X(TIMEOUT, 909) X(UNKNOWN, 999)
#define ENUMERATE(name, code) name = code,
enum { OK, ERRORS(ENUMERATE) };

enum { HANDLE_FD = 1, HANDLE_FABRIC = 8 };
enum { LOCATION_DEVICE = 1 };
enum { ACCESS_READ = 1, ACCESS_READ_WRITE = 3 };
enum { CONTEXT_SYNC_MEMOPS = 0x80 };
struct location { int type, id; };
struct access_request { struct location location; int flags; };

/* entry.c: the prologue of every driver call. It holds the lock until the call returns. */
enum need { NEED_NOTHING, NEED_INIT, NEED_CONTEXT };
struct call;
extern pthread_mutex_t lock;
int enter(struct call **cached, const char *symbol, enum need need);
void leave(int *status);
void *allocate(size_t size); /* zeroed; aborts rather than fail */
uint64_t next_id(void);
#define ENTER(need) \
    static struct call *call_; \
    int status_ __attribute__((cleanup(leave))) = enter(&call_, __func__, need); \
    TRY(status_)
#define LOCK() int status_ __attribute__((cleanup(leave))) = pthread_mutex_lock(&lock)

/* symbols.c */
void *symbol_find(const char *name, int version);

/* table.c: disjoint ranges in address order, and the handles that are alive. */
struct range { uint64_t start, size; };
struct table { struct range **items; size_t count, capacity; };
size_t table_index(const struct table *, uint64_t address); /* first range ending above it */
void *table_find(const struct table *, uint64_t address);
bool table_overlaps(const struct table *, uint64_t start, uint64_t size);
void table_add(struct table *, struct range *);
void table_remove(struct table *, struct range *);
void *handle_new(struct table *, size_t size); /* the struct must begin with a range */
void *handle_find(const struct table *, const void *handle);

/* device.c: ordinals are this process's view, physical numbers are the same everywhere. */
extern int device_count, physical[MAX_DEVICES];
extern bool fabric_enabled, multicast_enabled;
extern uint64_t device_used[MAX_DEVICES];
int devices_start(void);
int device_check(int device);
int device_ordinal(int physical_number); /* -1 if hidden */

/* context.c. Contexts and streams are never freed, so that stale handles stay harmless. */
struct context {
    struct range key;
    uint64_t id;
    int device, retained, sticky;
    unsigned flags, peers;
    bool alive;
    struct stream *legacy;
};
struct context *current(void);
int context_check(const struct context *);

/* backing.c: device pages, which other processes can map too. */
struct origin { int32_t pid, fd; uint64_t inode, offset; };
enum use { USE_BLOCK = 1, USE_VMM, USE_MULTICAST, USE_EVENT };
struct binding {
    uint64_t state, offset, memory_offset, size;
    struct origin origin;
    int32_t device, pid;
    struct backing *object, *held; /* addresses in the process that made the binding */
};
struct header { /* shared by every process that maps the backing */
    uint64_t magic, size;
    struct origin origin;
    int use, physical, handle_types, rdma, released;
    uint64_t recorded, completed;           /* events */
    uint32_t team_size, team;               /* multicast */
    struct binding bindings[MAX_BINDINGS];
    uint64_t exported[GRANULARITY / UNIT];  /* blocks: the buffer id at each unit */
};
struct backing {
    struct header *header;
    char *bytes;
    uint64_t size;
    int references, charged; /* the device whose usage counts it, or -1 */
    bool own;
};
int backing_start(void);
int backing_create(struct backing **, enum use, int device, uint64_t size);
int backing_open(struct backing **, const struct origin *);
int backing_from_fd(struct backing **, int fd);
int backing_fd(const struct backing *); /* keeps the pages while it is open or mapped */
void backing_release(struct backing *);

/* memory.c: the address space, and every range that the driver knows. */
enum kind { DEVICE, IMPORTED, MAPPED, MANAGED, HOST_ALLOCATED, HOST_REGISTERED };
struct memory {
    struct range range;
    struct range mapping;     /* the backing block, or the VMM chunk */
    struct range *reservation;
    enum kind kind;
    uint64_t id, exporter_id;
    int device, references, opened, slot;
    bool sync_memops, read_only, freeing;
    unsigned char access[MAX_DEVICES];
    struct context *context;
    struct pool *pool;
    struct block *block;
    struct backing *backing;
    struct allocation *allocation;
};
extern struct table memories;
int space_start(void);
bool space_overlaps(uint64_t start, uint64_t size);
int space_reserve(struct range *, uint64_t size, uint64_t alignment, uint64_t hint);
void space_free(struct range *);
struct memory *memory_add(enum kind, uint64_t start, uint64_t size, struct context *);
void memory_remove(struct memory *);
void memory_release(struct memory *);
int memory_free(uint64_t address, unsigned kinds, int unknown); /* waits for queued work */
static inline bool on_device(const struct memory *m) { return m && m->kind <= MAPPED; }
static inline uint64_t end_of(const struct range *r) { return r->start + r->size; }

/* block.c */
int block_allocate(struct memory **, uint64_t size, int device, struct context *, struct pool *);
void block_release(struct memory *);

/* pool.c */
struct pool { int device; };

/* host.c */
int host_allocate(struct memory **, enum kind, uint64_t size);
void host_release(struct memory *);
bool host_mapped(uint64_t start, uint64_t size);

/* pages.c: has its own lock, and needs no other. */
void pages_start(void);
int pages_pin(uint64_t start, uint64_t size); /* a slot, or -1 */
void pages_unpin(int slot);
void pages_move(int slot, uint64_t address, char *bytes, uint64_t size, bool into_pin);

/* vmm.c, multicast.c */
struct allocation { struct range key; struct backing *backing; int handles, mappings; };
int handle_types_check(uint64_t types);
uint64_t allocation_new(struct backing *);
struct allocation *allocation_find(uint64_t handle, enum use);
void allocation_unmapped(struct allocation *);
int multicast_await_team(struct backing *);
void multicast_write(struct backing *, uint64_t offset, const char *bytes, uint64_t size);
void multicast_forget(struct backing *);

/* queue.c: streams' work, and the threads that run it. */
struct point { const uint64_t *counter; uint64_t value; struct backing *shared; };
struct work {
    struct work *next;
    struct point after;
    int (*run)(struct work *); /* an error becomes the context's sticky one */
    struct context *context;
    uint64_t dst, src, size, count;
    void *data;
    bool by_caller;
    size_t payload_size;
    char payload[];
};
struct stream {
    struct range key;
    struct context *context;
    uint64_t queued, completed;
    unsigned flags;
    bool running;
    struct work *head, *tail;
    struct stream *next_busy, *next_capturing;
    int capture, capture_mode;
    pthread_t capture_thread;
    struct graph *graph; /* while it captures */
};
enum { STREAM_NON_BLOCKING = 1 };
int queue_start(void);
struct work *work_new(int (*run)(struct work *), size_t payload);
int submit(struct stream *, struct work *); /* takes the work; runs it first if by_caller */
struct point stream_tail(struct stream *);
bool reached(struct point);
void await(struct point);
void drain(const struct context *); /* NULL: every context */

/* stream.c */
struct stream *stream_new(struct context *, unsigned flags);
int stream_find(struct stream **, void *handle);
#define ENTER_STREAM(handle) \
    ENTER(NEED_INIT); \
    struct stream *stream; \
    TRY(stream_find(&stream, handle))

/* capture.c */
int capture_unsafe_call(void);
int capture_context_wait(const struct context *);
int capture_stream_wait(struct stream *);
/* The graph takes work that is captured. */
int capture_work(struct stream *, struct work *, bool *captured);
void capture_abandon(struct stream *);

/* graph.c */
struct graph *graph_new(void);
void graph_add(struct graph *, struct work *);
void graph_release(struct graph *);

/* transfer.c: moves bytes as the GPU sees them. */
enum { DST_PAGEABLE = 1, SRC_PAGEABLE = 2 };
int transfer(uint64_t dst, uint64_t src, uint64_t size, unsigned pageable);

#endif
