/* What the parts of the copy engine share. All calls need the stream's context to be current. */
#pragma once

#include "copy.h"
#include "host.h"

enum {
    MD_SLOT_BYTES = 4 << 20,
    MD_CHUNKS_IN_FLIGHT = 8,
    MD_ENGINE_RUN = 2 << 20, /* from this length on, a call for each run costs next to nothing */
    MD_FEW = 8,              /* up to this many short copies cost less than one kernel's launch */
};

/* context_state.c: what the engine keeps for each CUDA context. */

/* A stream and events of the engine's own, for one copy at a time. */
typedef struct md_lane {
    struct md_lane *next;
    md_handle stream, events[MD_CHUNKS_IN_FLIGHT];
    uintptr_t scratch;     /* GPU memory, if this lane is a relay's */
    uintptr_t last_stream; /* the program's stream that used the scratch last */
} md_lane;

/* A stack of spare events or addresses. */
typedef struct {
    uintptr_t *items;
    size_t count, room;
} md_spares;

typedef struct md_context_state {
    struct md_context_state *next;
    md_handle context;
    unsigned long long id;
    md_handle tiles, units; /* the kernels; NULL if this GPU cannot load them */
    atomic_bool kernels_tried;
    md_spares events, faults;
    md_lane *lanes, *relay_lanes;
    unsigned relay_count;
} md_context_state;

extern _Atomic(const char *) md_kernel_text;
/* Guards every context's spares and lanes. It is never held over a wait. */
extern pthread_mutex_t md_state_lock;

/* Finds a context's state, and creates it at first use. */
int md_context_state_find(md_handle context, md_context_state **state);
/* Loads the kernels at first use. Returns whether this GPU can run them. */
bool md_kernels_available(md_context_state *state);
/* Takes a spare event, or makes one. */
int md_event_take(md_context_state *state, md_handle *event);
/* Takes a word of pinned memory that is 0. */
int md_fault_take(md_context_state *state, volatile uint32_t **fault);
void md_spare_return(md_spares *spares, uintptr_t item);
/* Takes the first lane of a list, or makes one if the list is empty or NULL. */
int md_lane_take(md_lane **list, md_lane **lane);
void md_lane_return(md_lane **list, md_lane *lane);

/* One call of md_copy, or one staged part of it, and the stream that gets its work. */
typedef struct {
    md_copy_request *request;
    md_handle stream;
    md_scope scope;
    bool pinned_on_host; /* every pair between host buffers can wait for its turn on the stream */
    uint64_t aside_bytes, slot_bytes; /* of the pageable sources that are read during the call */
} md_copier;

/* route.c */

/* The path of a pageable source that is read into a slot at once. It is reported as MD_STAGED. */
enum { MD_SET_ASIDE = 32 };
/* Fills the request's `routed` with the pairs, each located and with a path. */
int md_route(md_copier *self, const md_pair *pairs, uint64_t count);
/* Chooses MD_DIRECT or MD_KERNEL for those pairs that have no path yet, which the GPU can reach. */
void md_route_on_gpu(const md_copier *self, md_pair *pairs, uint64_t count);

/* engines.c: the copy engines. */

/* Whether the engines move a pair with few enough calls. */
bool md_suits_engines(const md_pair *pair);
int md_queue_on_engines(const md_copier *self, const md_pair *pair);

/* kernel.c: launching the kernels. */

/* Queues the pairs whose path is MD_DIRECT or MD_KERNEL. A relay is considered if one is given. */
typedef int md_relay_function(const md_copier *self, const md_pair *group, unsigned count,
                              bool *done);
int md_queue(const md_copier *self, const md_pair *pairs, uint64_t count, md_relay_function *relay);
enum { MD_MOST_IN_GROUP = 128 };
/* Launches on pairs that have the same grid. `sparing` keeps a copy within the GPU on a few
 * multiprocessors. */
int md_launch_group(const md_copier *self, const md_pair *group, unsigned count, bool sparing);

/* relay.c. Sets `done` if it has queued the group. */
md_relay_function md_relay;

/* slots.c: the bounded pool of pinned staging memory. */

typedef struct md_slot {
    struct md_slot *next;
    uintptr_t memory;
    uint64_t id, used;
    unsigned users;
} md_slot;

/* Takes at least one and at most `*count` slots, and sets `*count`. It waits if none is free. */
int md_slots_take(md_copy_request *request, md_slot **slots, unsigned *count);
/* Gives the request `bytes` in a slot that queued copies share. `*address` stays 0 if the pool has
 * no room for that now. */
int md_slot_share(md_copy_request *request, uint64_t bytes, uintptr_t *address);
void md_slot_return(md_slot *slot);

/* staging.c. Copies the pairs whose path is MD_STAGED, in one direction, and returns when done. */
int md_stage(const md_copier *self, bool upload);

/* nvtx.c. Each does nothing unless a profiler is attached. */
void md_range_begin(const md_copy_request *request);
void md_range_end(void);
