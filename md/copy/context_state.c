/* What the copy engine keeps for each CUDA context: the kernel and its descriptor buffers. */
#include "copy.h"

#include <stdlib.h>

enum {
    BUFFERS_AT_ONCE = 16,
    MAX_BUFFERS = 1024, /* 64 MiB; with this many launches queued the driver blocks too */
    /* As in copy_blocks.cu: a warp moves one tile at a time. */
    TILE = 4096,
    WARP = 32,
    WARPS = 8,
    /* A few multiprocessors fill the link; the rest stay with the application. */
    BLOCKS_OVER_LINK = 48,
    BLOCKS_WITHIN_GPU = 2048,
};

_Atomic(const char *) md_kernel_text;

/* These locks need no reset after a fork: if the parent used CUDA, the child cannot, and so never
 * takes them. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, loading = PTHREAD_MUTEX_INITIALIZER;
static md_context_state *states;

int md_context_state_find(md_handle context, md_context_state **state)
{
    unsigned long long id; /* unlike the handle, never reused */
    int status = md_cuda.context_id(context, &id);
    if (status)
        return status;
    pthread_mutex_lock(&lock);
    for (*state = states; *state && (*state)->id != id;)
        *state = (*state)->next;
    if (!*state && (*state = calloc(1, sizeof **state))) {
        (*state)->id = id;
        (*state)->next = states;
        md_list_init(&(*state)->buffers);
        states = *state;
    }
    pthread_mutex_unlock(&lock);
    return *state ? 0 : MD_NO_MEMORY;
}

bool md_kernel_available(md_context_state *state)
{
    pthread_mutex_lock(&loading);
    if (!state->kernel_tried) {
        md_handle module;
        int status = md_cuda.module_load(&module, md_kernel_text);
        if (status || md_cuda.module_function(&state->kernel, module, "md_copy_blocks"))
            state->kernel = NULL;
        state->kernel_tried = status != MD_CUDA_OUT_OF_MEMORY;
    }
    bool loaded = state->kernel;
    pthread_mutex_unlock(&loading);
    return loaded;
}

int md_kernel_launch(const md_context_state *state, const md_item *items, uint64_t count,
                     uint64_t length, bool over_link, md_handle stream)
{
    uint64_t blocks = (count * ((length + TILE - 1) / TILE) + WARPS - 1) / WARPS;
    uint64_t limit = over_link ? BLOCKS_OVER_LINK : BLOCKS_WITHIN_GPU;
    void *arguments[] = {&items, &count, &length};
    return md_cuda.launch(state->kernel, (unsigned)(blocks < limit ? blocks : limit), 1, 1,
                          WARPS * WARP, 1, 1, 0, stream, arguments, NULL);
}

/* Adds descriptor buffers. They are never freed, because freeing pinned memory waits for the whole
 * GPU. */
static int add_buffers(md_context_state *state)
{
    md_descriptors *buffers = calloc(BUFFERS_AT_ONCE, sizeof *buffers);
    void *memory;
    if (!buffers)
        return MD_NO_MEMORY;
    int status = md_cuda.host_alloc(&memory, BUFFERS_AT_ONCE * MD_MAX_DESCRIPTORS * sizeof(md_item),
                                    MD_CUDA_PORTABLE_AND_MAPPED);
    if (status) {
        free(buffers);
        return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
    }
    pthread_mutex_lock(&lock);
    for (int i = 0; i < BUFFERS_AT_ONCE; i++) {
        buffers[i].items = (md_item *)memory + i * MD_MAX_DESCRIPTORS;
        md_list_append(state->buffers.next, &buffers[i].link);
    }
    state->buffer_count += BUFFERS_AT_ONCE;
    pthread_mutex_unlock(&lock);
    return 0;
}

static void put_back(md_context_state *state, md_descriptors *batch)
{
    pthread_mutex_lock(&lock);
    md_list_append(&state->buffers, &batch->link);
    pthread_mutex_unlock(&lock);
}

int md_descriptors_take(md_context_state *state, md_descriptors **batch)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        *batch = md_list_empty(&state->buffers)
                     ? NULL
                     : MD_CONTAINER(state->buffers.next, md_descriptors, link);
        bool take = *batch && (!(*batch)->event || state->buffer_count >= MAX_BUFFERS ||
                               md_cuda.event_query((*batch)->event) != MD_CUDA_NOT_READY);
        if (take)
            md_list_remove(&(*batch)->link);
        pthread_mutex_unlock(&lock);
        int status = !take             ? add_buffers(state)
                     : (*batch)->event ? md_cuda.event_finish((*batch)->event)
                                       : md_cuda.event_create(&(*batch)->event, MD_CUDA_NO_TIMING);
        if (take && status)
            put_back(state, *batch);
        if (status)
            *batch = NULL;
        if (take || status)
            return status;
    }
}

int md_descriptors_return(md_context_state *state, md_descriptors *batch, md_handle stream)
{
    int status = md_cuda.event_record(batch->event, stream);
    if (status)
        md_cuda.stream_finish(stream);
    put_back(state, batch);
    return status;
}
