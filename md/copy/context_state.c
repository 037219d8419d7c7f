#include "copy.h"

#include <stdlib.h>

enum {
    LISTS_AT_ONCE = 16,
    MAX_LISTS = 1024, /* 64 MiB; with this many launches queued the driver blocks too */
    /* As in copy_blocks.cu: a warp moves one tile at a time. */
    TILE = 4096,
    WARP = 32,
    WARPS = 8,
    /* A few multiprocessors fill the link; the rest stay with the application. */
    BLOCKS_OVER_LINK = 48,
    BLOCKS_WITHIN_GPU = 2048,
};

_Atomic(const char *) md_kernel_text;

/* A forked child never comes here: it has no CUDA if its parent had. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, loading = PTHREAD_MUTEX_INITIALIZER;
static md_site *sites;

int md_site_find(md_handle context, md_site **site)
{
    unsigned long long id; /* unlike the handle, never reused */
    int status = md_cuda.context_id(context, &id);
    if (status)
        return status;
    pthread_mutex_lock(&lock);
    for (*site = sites; *site && (*site)->id != id;)
        *site = (*site)->next;
    if (!*site && (*site = calloc(1, sizeof **site))) {
        (*site)->id = id;
        (*site)->next = sites;
        md_list_init(&(*site)->lists);
        sites = *site;
    }
    pthread_mutex_unlock(&lock);
    return *site ? 0 : MD_NO_MEMORY;
}

bool md_site_has_kernel(md_site *site)
{
    pthread_mutex_lock(&loading);
    if (!site->kernel_tried) {
        md_handle module;
        int status = md_cuda.module_load(&module, md_kernel_text);
        if (status || md_cuda.module_function(&site->kernel, module, "md_copy_blocks"))
            site->kernel = NULL;
        site->kernel_tried = status != MD_CUDA_OUT_OF_MEMORY;
    }
    bool loaded = site->kernel;
    pthread_mutex_unlock(&loading);
    return loaded;
}

int md_site_launch(const md_site *site, const md_item *items, uint64_t count, uint64_t length,
                   bool over_link, md_handle stream)
{
    uint64_t blocks = (count * ((length + TILE - 1) / TILE) + WARPS - 1) / WARPS;
    uint64_t limit = over_link ? BLOCKS_OVER_LINK : BLOCKS_WITHIN_GPU;
    void *arguments[] = {&items, &count, &length};
    return md_cuda.launch(site->kernel, (unsigned)(blocks < limit ? blocks : limit), 1, 1,
                          WARPS * WARP, 1, 1, 0, stream, arguments, NULL);
}

/* They are never freed, because freeing pinned memory waits for the whole GPU. */
static int add_lists(md_site *site)
{
    md_list *lists = calloc(LISTS_AT_ONCE, sizeof *lists);
    void *memory;
    if (!lists)
        return MD_NO_MEMORY;
    int status = md_cuda.host_alloc(&memory, LISTS_AT_ONCE * MD_LIST_ITEMS * sizeof(md_item),
                                    MD_CUDA_PORTABLE_AND_MAPPED);
    if (status) {
        free(lists);
        return status == MD_CUDA_OUT_OF_MEMORY ? MD_NO_STAGING : status;
    }
    pthread_mutex_lock(&lock);
    for (int i = 0; i < LISTS_AT_ONCE; i++) {
        lists[i].items = (md_item *)memory + i * MD_LIST_ITEMS;
        md_list_append(site->lists.next, &lists[i].link);
    }
    site->list_count += LISTS_AT_ONCE;
    pthread_mutex_unlock(&lock);
    return 0;
}

int md_site_take_list(md_site *site, md_list **list)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        *list = md_list_empty(&site->lists) ? NULL : MD_CONTAINER(site->lists.next, md_list, link);
        bool take = *list && (!(*list)->event || site->list_count >= MAX_LISTS ||
                              md_cuda.event_query((*list)->event) != MD_CUDA_NOT_READY);
        if (take)
            md_list_remove(&(*list)->link);
        pthread_mutex_unlock(&lock);
        int status = !take            ? add_lists(site)
                     : (*list)->event ? md_cuda.event_finish((*list)->event)
                                      : md_cuda.event_create(&(*list)->event, MD_CUDA_NO_TIMING);
        if (take && status) {
            pthread_mutex_lock(&lock);
            md_list_append(&site->lists, &(*list)->link);
            pthread_mutex_unlock(&lock);
        }
        if (status)
            *list = NULL;
        if (take || status)
            return status;
    }
}

int md_site_return_list(md_site *site, md_list *list, md_handle stream)
{
    int status = md_cuda.event_record(list->event, stream);
    if (status)
        md_cuda.stream_finish(stream);
    pthread_mutex_lock(&lock);
    md_list_append(&site->lists, &list->link);
    pthread_mutex_unlock(&lock);
    return status;
}
