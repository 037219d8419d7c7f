/* Proves regions fresh by their buffer ids. Each allocation, VMM chunk and CUDA host pin has
 * one. */
#include "region.h"

#include "cuda/driver.h"

typedef struct {
    uintptr_t start, end;
    uint64_t id;
    uintptr_t context; /* only for a CUDA host pin: the context that it dies with */
    uint64_t context_id;
} chunk;

typedef struct {
    PyObject *get_id; /* a plugin's `buffer_id`; NULL for CUDA's */
    size_t count;
    chunk chunks[];
} id_list;

void md_free_ids(void *ids)
{
    PyObject *get_id = ids ? ((id_list *)ids)->get_id : NULL;
    PyMem_Free(ids);
    Py_XDECREF(get_id);
}

static int append(md_region *region, chunk found)
{
    id_list *ids = region->ids;
    size_t count = ids ? ids->count : 0;
    if (!(count & (count - 1))) { /* 0 or a power of two: it is full */
        ids = PyMem_Realloc(ids, sizeof *ids + (count ? 2 * count : 1) * sizeof found);
        if (!ids)
            return MD_NO_MEMORY_ERROR;
        region->ids = ids;
    }
    ids->get_id = NULL;
    ids->chunks[count] = found;
    ids->count = count + 1;
    if (!found.context) {
        region->proved_start = ids->chunks[0].start;
        region->proved_end = found.end;
    }
    return 0;
}

static int ask_plugins(md_region *region, int mem_type, uintptr_t start, uintptr_t end)
{
    PyObject *answer = PyObject_CallFunction(md_python.buffer_id, "(Okk)",
                                             PyTuple_GetItem(md_python.memory_types, mem_type),
                                             start, end - start);
    PyObject *get_id;
    chunk found = {0};
    int status = answer ? 0 : -1;
    if (answer && answer != Py_None) {
        status =
            PyArg_ParseTuple(answer, "Okkk", &get_id, &found.start, &found.end, &found.id) ? 0 : -1;
        if (!status && !(status = append(region, found)))
            ((id_list *)region->ids)->get_id = Py_NewRef(get_id);
    }
    Py_XDECREF(answer);
    return status;
}

int md_find_ids(md_region *region, int mem_type, uintptr_t start, uintptr_t end)
{
    uintptr_t cursor = start;
    md_pointer found;
    bool is_cuda = (mem_type == MD_CUDA || mem_type == MD_CUDA_MANAGED) && md_cuda_running();
    for (; is_cuda && cursor < end; cursor = found.end) {
        if (md_cuda_pointer(cursor, &found) || !found.on_device || !found.id)
            break;
        if (append(region, (chunk){.start = found.start, .end = found.end, .id = found.id}))
            return -1;
    }
    if (cursor >= end)
        return 0;
    md_free_ids(region->ids);
    region->ids = NULL;
    region->proved_start = start;
    region->proved_end = end;
    return ask_plugins(region, mem_type, start, end);
}

int md_find_host_pin_ids(md_region *region)
{
    md_pointer found;
    for (uintptr_t cursor = region->node.start; cursor < region->node.end; cursor = found.end) {
        if (!md_cuda_running() || md_cuda_pointer(cursor, &found) || !found.context)
            break;
        chunk pin = {cursor, found.end, found.id, found.context, md_cuda_context_id(found.context)};
        if (append(region, pin))
            return -1;
    }
    return 0;
}

bool md_pin_context_id(const md_region *region, uint64_t *id)
{
    const id_list *ids = region->ids;
    *id = ids ? ids->chunks[0].context_id : 0;
    for (size_t i = 0; ids && i < ids->count; i++)
        if (!*id || ids->chunks[i].context_id != *id)
            return false;
    return true;
}

/* Returns 1 if the chunk still has its id, 0 if not, or -1 for an interrupt. A plugin's `get_id`
 * may run any Python code, so the caller must look its region up again afterwards. */
static int is_current(PyObject *get_id, chunk expected)
{
    /* A host pin that is gone while its context lives was another library's. That library may unpin
     * at any time, which only makes copies slower. */
    if (!get_id)
        return md_cuda_buffer_id(expected.start) == expected.id ||
               (expected.context && md_cuda_context_id(expected.context) == expected.context_id);
    Py_INCREF(get_id);
    PyObject *answer = PyObject_CallFunction(get_id, "k", expected.start);
    bool same = answer && answer != Py_None && PyLong_AsUnsignedLongLongMask(answer) == expected.id;
    Py_XDECREF(answer);
    Py_DECREF(get_id);
    if (md_interrupted())
        return -1;
    PyErr_Clear();
    return same;
}

int md_check_ids(const md_region_ref *ref, uintptr_t start, uintptr_t end)
{
    md_region *region = md_ref_region(ref);
    for (size_t i = 0; region && i < md_count_ids(region); i++) {
        const id_list *ids = region->ids;
        chunk expected = ids->chunks[i];
        if (expected.end <= start || expected.start >= end)
            continue;
        bool ran_python = ids->get_id;
        int current = is_current(ids->get_id, expected);
        if (current < 0)
            return -1;
        if (ran_python)
            region = md_ref_region(ref);
        if (region && !current) {
            md_cache_expire(region, expected.start, expected.end);
            return 0;
        }
    }
    return region != NULL;
}

/* A position in the tree's order. The region that was there may have been freed. */
typedef struct {
    uintptr_t start, region;
    const void *key; /* visit this domain's outermost regions, or the idle ones if NULL */
} cursor;

static bool is_next(md_node *node, void *argument)
{
    const cursor *last = argument;
    const md_region *region = (md_region *)node;
    return region->proof == MD_BY_ID && region->state == MD_LIVE &&
           (last->key ? region->key == last->key : !region->ref_count) &&
           md_tree_follows(node, last->start, last->region);
}

static bool is_still_there(md_node *node, void *argument)
{
    const md_region *region = (md_region *)node;
    return node == argument && region->state == MD_LIVE && region->ids;
}

/* Moves to the next region in a range, and expires those of its chunks in the range whose ids have
 * changed. Returns 1 if there was a region, 0 if not, or -1 for an interrupt. */
static int check_next(cursor *last, uintptr_t start, uintptr_t end)
{
    md_subset subset = last->key ? MD_OUTERMOST : MD_FINDABLE;
    md_region *region =
        md_cache_walk_subset(subset, md_max(start, last->start), end, is_next, last);
    if (!region)
        return 0;
    uintptr_t at = last->start = region->node.start;
    last->region = (uintptr_t)region;
    for (size_t i = 0; region && i < md_count_ids(region); i++) {
        const id_list *ids = region->ids;
        chunk expected = ids->chunks[i];
        if (expected.end <= start || expected.start >= end)
            continue;
        int current = is_current(ids->get_id, expected);
        if (current < 0)
            return -1;
        region = md_cache_walk_subset(subset, at, at + 1, is_still_there, (void *)last->region);
        if (region && !current && i < md_count_ids(region) &&
            ((id_list *)region->ids)->chunks[i].id == expected.id)
            md_cache_expire(region, expected.start, expected.end);
    }
    return 1;
}

int md_check_idle_ids(size_t budget, bool *any)
{
    static cursor last;
    for (; budget; budget--) {
        int found = check_next(&last, 0, UINTPTR_MAX);
        if (found <= 0) {
            last = (cursor){0};
            return found < 0 ? -1 : 1;
        }
        *any = true;
    }
    return 0;
}

int md_check_overlapping_ids(const md_request *request)
{
    cursor last = {.key = request->key};
    int found = request->mem_type != MD_HOST;
    while (found > 0) {
        uint64_t exposures = md_cache_exposures();
        found = check_next(&last, request->start, request->end);
        if (exposures != md_cache_exposures())
            last = (cursor){.key = request->key};
    }
    return found;
}

size_t md_count_ids(const md_region *region)
{
    return region->ids ? ((const id_list *)region->ids)->count : 0;
}
