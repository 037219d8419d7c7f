/* The pool of pinned staging memory: slots of one size, allocated as they are first needed.
 *
 * Slots are never freed, because freeing pinned memory stalls every thread's CUDA calls. Only the
 * job that has the workers takes many, and queued copies keep at most a quarter of the pool, so a
 * small copy finds a slot whatever else is going on. */
#include "engine.h"

enum { SLOTS = 32, MOST_SHARED = 8, ALIGNMENT = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;
static md_slot all[SLOTS];
static unsigned made, shared_count;
/* The free slots are used in turn. The GPU writes at half the rate to lines that are still in a
 * core's cache from the last time. */
static md_slot *oldest, **end_of_free = &oldest;
static md_slot *bare;    /* the free slots that have no memory */
static md_slot *filling; /* the shared slot that has room; it counts as one of its users */

/* Needs the lock. Prefers a slot that has its memory already. */
static md_slot *take(void)
{
    md_slot *slot = oldest ? oldest : bare ? bare : made < SLOTS ? &all[made++] : NULL;
    if (oldest && !(oldest = oldest->next))
        end_of_free = &oldest;
    if (bare && slot == bare)
        bare = bare->next;
    if (slot)
        slot->users = 1;
    return slot;
}

/* Needs the lock. */
static void release(md_slot *slot)
{
    if (--slot->users)
        return;
    shared_count -= slot->used > 0;
    slot->used = 0;
    if (slot->memory) {
        slot->next = NULL;
        *end_of_free = slot;
        end_of_free = &slot->next;
    } else {
        slot->next = bare;
        bare = slot;
    }
    pthread_cond_signal(&returned);
}

void md_slot_return(md_slot *slot)
{
    pthread_mutex_lock(&lock);
    release(slot);
    pthread_mutex_unlock(&lock);
}

/* A slot's memory goes with the context that allocated it. */
static bool has_memory(const md_slot *slot)
{
    return slot->memory && md_cuda_buffer_id(slot->memory) == slot->id;
}

/* Gives memory to the slots that have none, or returns them all. */
static int furnish(md_copy_request *request, md_slot **slots, unsigned count)
{
    int status = 0;
    request->staging = 0;
    for (unsigned i = 0; i < count; i++)
        if (!has_memory(slots[i])) {
            slots[i]->memory = 0;
            request->staging += MD_SLOT_BYTES;
        }
    for (unsigned i = 0; i < count && !status; i++) {
        void *memory;
        if (slots[i]->memory)
            continue;
        status = request->may_stage
                     ? md_cuda.host_alloc(&memory, MD_SLOT_BYTES, MD_CUDA_PORTABLE_AND_MAPPED)
                     : MD_NO_STAGING;
        if (!status)
            slots[i]->id = md_cuda_buffer_id(slots[i]->memory = (uintptr_t)memory);
    }
    for (unsigned i = 0; status && i < count; i++)
        md_slot_return(slots[i]);
    return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
}

int md_slots_take(md_copy_request *request, md_slot **slots, unsigned *count)
{
    unsigned taken = 1;
    pthread_mutex_lock(&lock);
    while (!(slots[0] = take()))
        pthread_cond_wait(&returned, &lock);
    while (taken < *count && (slots[taken] = take()))
        taken++;
    pthread_mutex_unlock(&lock);
    return furnish(request, slots, *count = taken);
}

int md_slot_share(md_copy_request *request, uint64_t bytes, uintptr_t *address)
{
    bytes += -bytes % ALIGNMENT;
    md_slot *slot = NULL;
    pthread_mutex_lock(&lock);
    if (filling && filling->used + bytes <= MD_SLOT_BYTES && has_memory(filling)) {
        filling->users++;
        *address = filling->memory + filling->used;
        filling->used += bytes;
        request->slot = filling;
    } else {
        if (filling)
            release(filling);
        filling = NULL;
        if (shared_count < MOST_SHARED && (slot = take())) {
            slot->used = bytes;
            shared_count++;
        }
    }
    pthread_mutex_unlock(&lock);
    int status = slot ? furnish(request, &slot, 1) : 0;
    if (!slot || status)
        return status;
    *address = (request->slot = slot)->memory;
    pthread_mutex_lock(&lock);
    if (!filling)
        (filling = slot)->users++;
    pthread_mutex_unlock(&lock);
    return 0;
}
