/* Finds a registration's owners and references by address, so that a question about one member of
 * a large set does not cost a pass over all of them. Each index is built when first needed. */
#include "registration.h"

#include <stdlib.h>

typedef struct {
    md_node node;
    void *item; /* an md_view or an md_region_ref */
} entry;

typedef struct md_index {
    md_node *root;
    const md_region_ref *newest_ref; /* adding a domain adds references, and outdates the index */
    entry entries[];
} md_index;

static md_index *new_index(size_t count)
{
    md_index *index = PyMem_Calloc(1, sizeof *index + count * sizeof(entry));
    return index ? index : (md_index *)PyErr_NoMemory();
}

static int compare(uintptr_t a, uintptr_t b) { return (a > b) - (a < b); }

static int by_owner(const void *left, const void *right)
{
    const md_view *a = ((const entry *)left)->item, *b = ((const entry *)right)->item;
    return a->base != b->base                 ? compare(a->base, b->base)
           : a->base_length != b->base_length ? compare(a->base_length, b->base_length)
                                              : compare((uintptr_t)a->owner, (uintptr_t)b->owner);
}

/* Enters one view for each owner, under the owner's whole range. */
static md_index *index_owners(PyObject *views)
{
    Py_ssize_t size = PyTuple_Size(views);
    md_index *index = new_index((size_t)size);
    if (!index)
        return NULL;
    size_t count = 0;
    for (Py_ssize_t i = 0; i < size; i++) {
        md_view *view = (md_view *)PyTuple_GetItem(views, i);
        if (view->length)
            index->entries[count++] =
                (entry){{.start = view->base, .end = view->base + view->base_length}, view};
    }
    qsort(index->entries, count, sizeof(entry), by_owner);
    for (entry *each = index->entries; each < index->entries + count; each++)
        if (each == index->entries || by_owner(each - 1, each))
            md_tree_insert(&index->root, &each->node);
    return index;
}

typedef struct {
    uintptr_t start, end;
    bool named_only, owned;
} owner_search;

static bool is_gone(md_node *node, void *argument)
{
    owner_search *search = argument;
    const md_view *view = ((entry *)node)->item;
    search->owned |= (view->owner || !search->named_only) && node->start <= search->start &&
                     search->end <= node->end;
    return !md_view_is_current(view);
}

int md_check_owners(md_registration *reg, md_range around, md_range bytes, bool named_only)
{
    if (!reg->owner_index && !(reg->owner_index = index_owners(reg->views)))
        return -1;
    /* Keep the views, as a check may run Python code that closes the registration. */
    PyObject *views = Py_NewRef(reg->views);
    owner_search search = {bytes.start, bytes.end, named_only, false};
    bool gone = md_tree_walk(reg->owner_index->root, around.start, around.end, is_gone, &search);
    Py_DECREF(views);
    return gone ? MD_OWNER_GONE : search.owned ? MD_OWNED : MD_NOT_OWNED;
}

static md_index *index_refs(md_region_ref *refs)
{
    size_t count = 0;
    for (const md_region_ref *ref = refs; ref; ref = ref->next)
        count++;
    md_index *index = new_index(count);
    if (!index)
        return NULL;
    index->newest_ref = refs;
    for (entry *each = index->entries; refs; refs = refs->next, each++) {
        *each = (entry){{.start = refs->start, .end = refs->end}, refs};
        md_tree_insert(&index->root, &each->node);
    }
    return index;
}

typedef struct {
    void (*visit)(md_region_ref *, void *);
    void *argument;
} ref_visit;

static bool visit_ref(md_node *node, void *argument)
{
    const ref_visit *call = argument;
    call->visit(((entry *)node)->item, call->argument);
    return false;
}

int md_visit_refs(md_registration *reg, uintptr_t start, uintptr_t end,
                  void (*visit)(md_region_ref *, void *), void *argument)
{
    if (!reg->ref_index || reg->ref_index->newest_ref != reg->refs) {
        PyMem_Free(reg->ref_index);
        if (!(reg->ref_index = index_refs(reg->refs)))
            return -1;
    }
    md_tree_walk(reg->ref_index->root, start, end, visit_ref, &(ref_visit){visit, argument});
    return 0;
}
