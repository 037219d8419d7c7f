/* Before a miss or a copy, verifies the regions at its addresses that only their owners prove.
 *
 * One owner that has the bytes in question, and still has its memory, vouches for a region. Only
 * where there is no such owner are all of a region's references checked. */
#include "registration.h"

/* What is needed to check one reference. The reference itself may be freed meanwhile. */
typedef struct {
    md_registration *reg;
    PyObject *view;
    const md_region *region; /* only for comparing */
    uintptr_t start, end;    /* the part of the bytes in question that the region has */
    bool of_many_owners, may_vouch;
} check;

typedef struct {
    uintptr_t start, end; /* the bytes in question */
    md_range aligned;
    const md_owner *owner;
    uint64_t number;
    check *checks;
    size_t count, room;
} verification;

/* A reference for a run of several owners' views names none of them. */
static bool has_many_owners(const md_region_ref *ref) { return !ref->owner.end; }

static bool may_vouch(const md_region_ref *ref, uintptr_t start, uintptr_t end)
{
    return start < end && (has_many_owners(ref) ? ref->start <= start && end <= ref->end
                                                : ref->owner.object && ref->owner.start <= start &&
                                                      end <= ref->owner.end);
}

static bool is_unchecked(const verification *work, const md_region_ref *ref)
{
    md_registration *reg = ref->registration;
    return reg && ref->verified != work->number && md_is_open(reg) &&
           !md_is_dying(reg);
}

/* Returns true if there is no room for another check. */
static bool add_check(verification *work, md_region_ref *ref, uintptr_t start, uintptr_t end)
{
    ref->verified = work->number;
    work->checks[work->count++] = (check){
        .reg = (md_registration *)Py_NewRef((PyObject *)ref->registration),
        .view = Py_NewRef((PyObject *)ref->view),
        .region = ref->region,
        .start = start,
        .end = end,
        .of_many_owners = has_many_owners(ref),
        .may_vouch = may_vouch(ref, start, end),
    };
    return work->count == work->room;
}

static bool collect(md_node *node, void *argument)
{
    verification *work = argument;
    md_region *region = (md_region *)node;
    if (region->proof != MD_BY_OWNER || region->vouched == work->number)
        return false;
    uintptr_t start = md_max(work->start, node->start), end = md_min(work->end, node->end);
    for (md_link *link = region->refs.next; link != &region->refs; link = link->next) {
        md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        if (work->owner && !memcmp(&ref->owner, work->owner, sizeof ref->owner))
            return false;
        if (may_vouch(ref, start, end) && is_unchecked(work, ref))
            return add_check(work, ref, start, end);
    }
    for (md_link *link = region->refs.next; link != &region->refs; link = link->next) {
        md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        if (is_unchecked(work, ref) && add_check(work, ref, start, end))
            return true;
    }
    return false;
}

typedef struct {
    const md_region *region;
    uint64_t number;
} voucher;

static bool vouch(md_node *node, void *argument)
{
    const voucher *given = argument;
    md_region *region = (md_region *)node;
    if (region == given->region)
        region->vouched = given->number;
    return region == given->region;
}

static int run_check(const verification *work, const check *item)
{
    if (!md_is_open(item->reg))
        return 0;
    int found = md_view_is_current((md_view *)item->view) ? MD_OWNED : MD_OWNER_GONE;
    if (found == MD_OWNED && item->of_many_owners) {
        md_range bytes = {item->start, item->end};
        found = md_is_open(item->reg) ? md_check_owners(item->reg, work->aligned, bytes, true)
                                      : MD_NOT_OWNED;
    }
    if (found == MD_OWNED && item->may_vouch)
        md_cache_walk_subset(MD_OUTERMOST, item->start, item->start + 1, vouch,
                             &(voucher){item->region, work->number});
    return found < 0 || (found == MD_OWNER_GONE && md_registration_verify(item->reg) < 0) ? -1 : 0;
}

/* Checks references in batches, because nothing may be allocated or called during a walk. It goes
 * on until a walk finds none, as a region that goes stale exposes those that were nested in it. */
static int verify(verification *work, uintptr_t start, uintptr_t end)
{
    static uint64_t last_number;
    check first_batch[16];
    work->number = ++last_number;
    work->aligned = (md_range){start, end};
    work->checks = first_batch;
    work->room = MD_LENGTH(first_batch);
    int status = 0;
    for (bool more = true; more && !status; work->count = 0) {
        bool full = md_cache_walk_subset(MD_OUTERMOST, start, end, collect, work);
        more = work->count;
        for (const check *item = work->checks; item < work->checks + work->count; item++) {
            status = status ? status : run_check(work, item);
            Py_DECREF(item->view);
            Py_DECREF((PyObject *)item->reg);
        }
        /* Each walk starts from the beginning, so the batches grow if memory allows. */
        check *larger = full ? PyMem_Malloc(2 * work->room * sizeof *larger) : NULL;
        if (larger) {
            if (work->checks != first_batch)
                PyMem_Free(work->checks);
            work->checks = larger;
            work->room *= 2;
        }
    }
    if (work->checks != first_batch)
        PyMem_Free(work->checks);
    return status;
}

int md_verify_overlapping(uintptr_t start, uintptr_t end, const md_owner *owner)
{
    verification work = {.start = start, .end = end, .owner = owner};
    return verify(&work, start, end);
}

int md_verify_for_request(md_request *request)
{
    verification work = {.start = request->used_start, .end = request->used_end};
    int status = verify(&work, request->start, request->end);
    request->verification = work.number;
    return status;
}
