/* Lets registrations with the same first or last byte share references to exclusive host pins.
 *
 * Each growing prefix of an array adds one pin, and needs all the earlier ones. So a registration
 * with many pins hands its references to a *stem*: a hidden registration of the same view, which
 * stays open while anything uses it. A longer prefix uses that stem, and adds references for the
 * rest only. Its list of references ends in the stem's list, so a walk of it still sees every pin.
 * Growing suffixes work in the same way. */
#include "registration.h"

enum { FEWEST_REFS = 32 }; /* below this, taking new references is cheap enough */

static bool find_root(md_node *node, void *argument)
{
    const md_region *region = (md_region *)node;
    if (!region->exclusive || md_list_empty(&region->refs))
        return false;
    md_registration *newest = MD_CONTAINER(region->refs.prev, md_region_ref, link)->registration;
    return (*(md_registration **)argument = newest ? newest->as_stem.root : NULL);
}

/* The stem's owner proves its pages, as on any hit. Its references all stand if no exclusive pin
 * has been lost since they were taken. One check of ids speaks for all, as they have one context. */
int md_stem_use(md_registration *reg, md_request *request)
{
    md_registration *root = NULL;
    md_cache_walk_subset(MD_FINDABLE, request->start, request->start + 1, find_root, &root);
    if (!root)
        md_cache_walk_subset(MD_FINDABLE, request->end - 1, request->end, find_root, &root);
    md_registration *stem = root ? root->as_stem.latest : NULL;
    if (!stem || !md_is_open(stem) || stem->stale || stem->context != reg->context ||
        stem->refs->key != request->key || stem->as_stem.access != request->access ||
        memcmp(&stem->refs->owner, &request->owner, sizeof request->owner))
        return 0;
    md_range has = stem->as_stem.bytes;
    bool is_prefix = has.start == request->used_start && has.end <= request->used_end;
    bool is_suffix = has.end == request->used_end && has.start >= request->used_start;
    if (!is_prefix && !is_suffix)
        return 0;
    int current = md_check_ids(stem->refs, 0, UINTPTR_MAX);
    if (current <= 0 || stem->as_stem.losses != md_cache_exclusive_losses())
        return current < 0 ? -1 : 0;
    stem->as_stem.users++;
    reg->stem = (md_registration *)Py_NewRef((PyObject *)stem);
    reg->refs = stem->refs;
    if (is_prefix)
        request->start = request->used_start = has.end;
    else
        request->end = request->used_end = has.start;
    return 0;
}

/* Whether a registration's own references are worth a stem, and fit to be shared. Their pins must
 * have been made for this owner, and in the one CUDA context that this returns in `*context_id`. */
static bool is_shareable(const md_registration *reg, uint64_t *context_id)
{
    size_t count = 0;
    *context_id = reg->stem ? reg->stem->as_stem.context_id : 0;
    for (const md_region_ref *ref = reg->refs; ref != md_shared_refs(reg); ref = ref->next) {
        const md_region *region = md_ref_region(ref);
        uint64_t id;
        if (!region || ref->oldest_ref || !md_pin_context_id(region, &id) ||
            ((count++ || reg->stem) && id != *context_id))
            return false;
        *context_id = id;
    }
    return count >= (reg->stem ? 1 : FEWEST_REFS);
}

int md_stem_make(md_registration *reg, const md_run *run, uint64_t losses)
{
    uint64_t context_id;
    if (!md_is_open(reg) || !is_shareable(reg, &context_id))
        return 0;
    md_registration *stem =
        md_registration_new(Py_TYPE((PyObject *)reg), reg->context, Py_NewRef(reg->views));
    if (!stem || !(stem->domains = PyTuple_New(0))) {
        Py_XDECREF((PyObject *)stem);
        return -1;
    }
    for (md_region_ref *ref = reg->refs; ref != md_shared_refs(reg); ref = ref->next)
        ref->registration = stem;
    stem->refs = reg->refs;
    stem->stem = reg->stem;
    stem->as_stem = (md_stem){
        .root = reg->stem ? reg->stem->as_stem.root : stem,
        .users = 1,
        .bytes = {run->start, run->end},
        .access = run->access,
        .losses = losses,
        .context_id = context_id,
    };
    reg->stem = stem->as_stem.root->as_stem.latest = stem;
    return 0;
}
