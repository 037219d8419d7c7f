/* What the engine keeps for each CUDA context: its kernels, and spare events, words and lanes. */
#include "engine.h"

#include <stdlib.h>

enum { FAULT_PAGE = 4096 };

_Atomic(const char *) md_kernel_text;

/* A forked child never comes here, because it has no CUDA if its parent had. */
pthread_mutex_t md_state_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static md_context_state *states;

int md_context_state_find(md_handle context, md_context_state **state)
{
    unsigned long long id; /* unlike the handle, it is never reused */
    int status = md_cuda.context_id(context, &id);
    if (status)
        return status;
    pthread_mutex_lock(&md_state_lock);
    for (*state = states; *state && (*state)->id != id;)
        *state = (*state)->next;
    if (!*state && (*state = malloc(sizeof **state))) {
        **state = (md_context_state){.next = states, .context = context, .id = id};
        states = *state;
    }
    pthread_mutex_unlock(&md_state_lock);
    return *state ? 0 : MD_NO_MEMORY;
}

bool md_kernels_available(md_context_state *state)
{
    if (state->kernels_tried)
        return state->tiles;
    pthread_mutex_lock(&loading);
    if (!state->kernels_tried) {
        md_handle module;
        int status = md_cuda.module_load(&module, md_kernel_text);
        if (status || md_cuda.module_function(&state->units, module, "md_copy_units") ||
            md_cuda.module_function(&state->tiles, module, "md_copy_tiles"))
            state->tiles = NULL;
        state->kernels_tried = status != MD_CUDA_OUT_OF_MEMORY;
    }
    bool loaded = state->tiles;
    pthread_mutex_unlock(&loading);
    return loaded;
}

static uintptr_t take_spare(md_spares *spares)
{
    pthread_mutex_lock(&md_state_lock);
    uintptr_t item = spares->count ? spares->items[--spares->count] : 0;
    pthread_mutex_unlock(&md_state_lock);
    return item;
}

void md_spare_return(md_spares *spares, uintptr_t item)
{
    pthread_mutex_lock(&md_state_lock);
    if (spares->count == spares->room) {
        uintptr_t *items = realloc(spares->items, (2 * spares->room + 64) * sizeof *items);
        if (items)
            *spares = (md_spares){items, spares->count, 2 * spares->room + 64};
    }
    if (spares->count < spares->room)
        spares->items[spares->count++] = item;
    pthread_mutex_unlock(&md_state_lock);
}

int md_event_take(md_context_state *state, md_handle *event)
{
    md_handle taken = (md_handle)take_spare(&state->events);
    int status = taken ? 0 : md_cuda.event_create(&taken, MD_CUDA_NO_TIMING);
    *event = status ? NULL : taken;
    return status;
}

int md_fault_take(md_context_state *state, volatile uint32_t **fault)
{
    void *word = (void *)take_spare(&state->faults);
    if (!word) {
        /* It is never freed, because freeing pinned memory waits for the whole GPU. */
        int status = md_cuda.host_alloc(&word, FAULT_PAGE, MD_CUDA_PORTABLE_AND_MAPPED);
        if (status)
            return status;
        for (size_t at = sizeof **fault; at < FAULT_PAGE; at += sizeof **fault)
            md_spare_return(&state->faults, (uintptr_t)word + at);
    }
    *(*fault = word) = 0;
    return 0;
}

int md_lane_take(md_lane **list, md_lane **lane)
{
    pthread_mutex_lock(&md_state_lock);
    if ((*lane = list ? *list : NULL))
        *list = (*lane)->next;
    pthread_mutex_unlock(&md_state_lock);
    if (!*lane && !(*lane = calloc(1, sizeof **lane)))
        return MD_NO_MEMORY;
    /* After a failure the caller returns the lane, and the next taker completes it. */
    int status = 0;
    md_handle made;
    if (!(*lane)->stream && !(status = md_cuda.stream_create(&made, MD_CUDA_NON_BLOCKING)))
        (*lane)->stream = made;
    for (int i = 0; i < MD_CHUNKS_IN_FLIGHT && !status; i++)
        if (!(*lane)->events[i] && !(status = md_cuda.event_create(&made, MD_CUDA_NO_TIMING)))
            (*lane)->events[i] = made;
    return status;
}

void md_lane_return(md_lane **list, md_lane *lane)
{
    if (!lane)
        return;
    pthread_mutex_lock(&md_state_lock);
    lane->next = *list;
    *list = lane;
    pthread_mutex_unlock(&md_state_lock);
}
