/* What a plan adds to its pairs: it asks the driver about them once, and at each run only checks
 * that the memory is still the same. */
#include "front.h"

/* Locates the whole of one side's buffer, whichever blocks a run will take. */
static void locate_whole(md_pair *pair, bool dst)
{
    md_pair whole = *pair;
    if (!(whole.count = md_side_of(pair, dst)->limit))
        return;
    md_locate(&whole, dst, &(md_answer){0});
    md_side *side = dst ? &pair->dst : &pair->src;
    *side = *md_side_of(&whole, dst);
    /* Host memory may be pinned and unpinned between runs. One id can vouch for only one pin. */
    side->known = side->located = side->known && (!side->host || side->undivided);
}

/* Sides are numbered as views are: each leaf's destination, and then its source. */
static uint64_t side_count(const md_pairs *self) { return (uint64_t)PyTuple_Size(self->views); }

static md_side *side_at(const md_pairs *self, uint64_t number, const md_view **view)
{
    static md_side of_empty_leaf; /* it has no pair, but a tensor may be given memory later */
    *view = (md_view *)PyTuple_GetItem(self->views, (Py_ssize_t)number);
    return self->sides[number] ? self->sides[number] : &of_empty_leaf;
}

enum { SAME, REPINNED, STALE };

static int examine(const md_pairs *self, uint64_t number)
{
    const md_view *view;
    const md_side *side = side_at(self, number, &view);
    if (!md_tensor_is_untouched(view) && !(md_tensor_stays(view) && md_view_is_current(view)))
        return STALE;
    return !side->located || md_cuda_buffer_id(view->address) == side->id ? SAME
           : side->host                                                   ? REPINNED
                                                                          : STALE;
}

/* Writes down the least that a run must look at. The layers of a cache mostly share their owner or
 * their allocation, and a tensor needs only a few of its words compared. */
static void summarize(md_pairs *self)
{
    const md_view *last[2] = {NULL, NULL}, *view;
    uint64_t ids[2] = {0, 0};
    uintptr_t context = 0;
    self->watched_count = self->examined_count = 0;
    for (uint64_t number = 0; number < side_count(self); number++) {
        const md_side *side = side_at(self, number, &view);
        const md_view *before = last[number % 2];
        bool same_owner = before && view->owner && view->owner == before->owner &&
                          view->base == before->base && view->base_length == before->base_length;
        bool watched = md_tensor_is_untouched(view);
        if (watched)
            self->watched_count += md_watch_tensor(view, self->watched + self->watched_count,
                                                   !same_owner || !md_tensor_is_untouched(before));
        /* What torch allocated in a context, and still has, can go only with that context. */
        bool vouched = !side->located || side->id == ids[number % 2] ||
                       (watched && context && side->context == context && !md_view_borrows(view));
        if (!vouched || !(watched || (same_owner && view->owner_check == MD_CHECK_BUFFER))) {
            self->examined[self->examined_count++] = number;
            ids[number % 2] = side->located ? side->id : 0;
            context = side->located && side->context ? side->context : context;
        }
        last[number % 2] = view;
    }
}

static bool is_unchanged(const md_pairs *self)
{
    for (uint64_t i = 0; i < self->watched_count; i++)
        if (*self->watched[i].word != self->watched[i].value)
            return false;
    for (uint64_t i = 0; i < self->examined_count; i++)
        if (examine(self, self->examined[i]) != SAME)
            return false;
    return true;
}

int md_verify_plan(md_pairs *self)
{
    if (is_unchanged(self))
        return 0;
    for (uint64_t number = 0; number < side_count(self); number++) {
        const md_view *view;
        if (md_interrupted())
            return -1;
        PyErr_Clear();
        int found = examine(self, number);
        md_side *side = side_at(self, number, &view);
        if (found == REPINNED) /* From now on each run asks the driver about this side. */
            side->known = side->located = false;
        if (found != STALE)
            continue;
        if (!md_interrupted())
            PyErr_Format(md_python.StaleError,
                         "%U: the memory of the %s was resized, replaced or freed since the plan "
                         "was made; make a new plan",
                         self->operation, number % 2 ? "source" : "destination");
        return md_blame(self, number / 2);
    }
    summarize(self);
    return 0;
}

PyObject *md_pairs_keep(md_pairs *self, PyObject *Py_UNUSED(args))
{
    uint64_t count = side_count(self);
    if (!(self->watched = PyMem_Malloc(count * MD_TENSOR_WORDS * sizeof(md_watched))) ||
        !(self->examined = PyMem_Malloc(count * sizeof *self->examined)) ||
        !(self->sides = PyMem_Calloc(count, sizeof *self->sides)))
        return PyErr_NoMemory();
    for (md_pair *pair = self->pairs; pair < self->pairs + self->count; pair++) {
        self->sides[2 * (uint64_t)pair->leaf] = &pair->dst;
        self->sides[2 * (uint64_t)pair->leaf + 1] = &pair->src;
    }
    self->kept = true;
    self->apart = self->in_blocks && !md_may_overlap(self->pairs, self->count);
    if (!self->by_plugin && self->device_address) {
        if (md_status_of(PyObject_CallFunctionObjArgs(md_python.start_copies, Py_True, NULL)))
            return NULL;
        Py_BEGIN_ALLOW_THREADS
        for (uint64_t i = 0; i < 2 * self->count; i++)
            locate_whole(&self->pairs[i / 2], i % 2);
        md_copy_prepare(self->device_address);
        Py_END_ALLOW_THREADS
    }
    summarize(self);
    Py_RETURN_NONE;
}
