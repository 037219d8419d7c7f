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
    side->located = side->known && (!side->host || side->undivided);
}

PyObject *md_pairs_keep(md_pairs *self, PyObject *Py_UNUSED(args))
{
    self->kept = true;
    self->apart = self->in_blocks && !md_may_overlap(self->pairs, self->count);
    if (self->by_plugin || !self->device_address)
        Py_RETURN_NONE;
    if (md_status_of(PyObject_CallFunctionObjArgs(md_python.start_copies, Py_True, NULL)))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (uint64_t i = 0; i < 2 * self->count; i++)
        locate_whole(&self->pairs[i / 2], i % 2);
    md_copy_prepare(self->device_address);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* Whether a torch tensor still looks at the view's memory. `tensor.data = other` changes that,
 * though the old storage lives on. */
static bool still_views(const md_view *view, known_type *type)
{
    dl_tensor tensor;
    if (view->owner_check != MD_CHECK_STORAGE)
        return true;
    if (type->type != (PyObject *)Py_TYPE(view->object) && md_classify(view->object, type))
        return false;
    return type->kind != TENSOR || (!type->exchange->borrow(view->object, &tensor) &&
                                    (uintptr_t)tensor.data + tensor.byte_offset == view->first);
}

int md_verify_plan(md_pairs *self)
{
    known_type type = {0};
    const md_view *last[2] = {NULL, NULL};
    uint64_t good_ids[2] = {0, 0};
    uintptr_t good_context = 0;
    for (md_pair *pair = self->pairs; pair < self->pairs + self->count; pair++)
        for (int dst = 0; dst < 2; dst++) {
            const md_view *view = md_leaf_view(self, pair->leaf, dst);
            md_side *side = dst ? &pair->dst : &pair->src;
            bool same_owner = last[dst] && view->owner && view->owner == last[dst]->owner &&
                              view->base == last[dst]->base &&
                              view->base_length == last[dst]->base_length;
            bool untouched = md_tensor_is_untouched(view);
            bool current =
                untouched || (still_views(view, &type) && (same_owner || md_view_is_current(view)));
            last[dst] = view;
            /* What torch allocated in a context, and still has, can go only with that context. */
            bool vouched = untouched && good_context && side->context == good_context &&
                           !md_view_borrows(view);
            if (current && side->located && !vouched && side->id != good_ids[dst]) {
                if (md_cuda_buffer_id(view->address) == side->id) {
                    good_ids[dst] = side->id;
                    good_context = side->context ? side->context : good_context;
                } else if (side->host) { /* the pin has changed, and each run now asks the driver */
                    side->located = false;
                } else {
                    current = false;
                }
            }
            if (current)
                continue;
            if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
                return -1;
            PyErr_Format(md_python.StaleError,
                         "%U: the memory of the %s was resized, replaced or freed since the plan "
                         "was made; make a new plan",
                         self->operation, dst ? "destination" : "source");
            return md_blame(self, pair->leaf);
        }
    return 0;
}
