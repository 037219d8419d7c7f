/* A registration's life: it keeps views, and references to their regions, until it is closed. */
#include "registration.h"

PyTypeObject *md_registration_type;

static md_link open_registrations = {&open_registrations, &open_registrations};
static size_t open_count;

void md_registrations_after_fork(void)
{
    md_list_init(&open_registrations);
    open_count = 0;
}

md_registration *md_registration_new(PyTypeObject *type, md_context *context, PyObject *views)
{
    md_registration *reg = (md_registration *)PyType_GenericAlloc(type, 0);
    if (!reg) {
        Py_DECREF(views);
        return NULL;
    }
    reg->views = views;
    reg->context = (md_context *)Py_NewRef((PyObject *)context);
    reg->generation = md_generation;
    md_list_append(&open_registrations, &reg->link);
    open_count++;
    return reg;
}

static int close_one(md_registration *reg)
{
    bool ours = md_is_open(reg);
    PyObject *views = reg->views, *on_close = reg->on_close;
    reg->views = reg->on_close = NULL;
    md_raised raised = {0};
    if (reg->withheld) {
        md_stop_withholding(reg);
        /* A forked child never frees withheld memory, as its heap would hand those pages out. */
        views = ours ? views : NULL;
    }
    if (ours) {
        md_list_remove(&reg->link);
        open_count--;
        md_registration *root = reg->as_stem.root;
        if (root && root->as_stem.latest == reg)
            root->as_stem.latest = reg->stem && md_is_open(reg->stem) ? reg->stem : NULL;
        if (on_close && on_close != Py_None && Py_IsInitialized()) {
            Py_XDECREF(PyObject_CallNoArgs(on_close));
            raised = md_set_aside();
        }
        for (md_region_ref *ref = reg->refs; ref != md_shared_refs(reg); ref = ref->next)
            md_cache_release(ref);
        if (md_drain_unpins())
            md_keep_first(&raised);
    }
    /* Drop the views last, because their memory must not be freed before it is unpinned. */
    Py_XDECREF(on_close);
    Py_XDECREF(views);
    return raised.type ? md_raise_again(raised) : 0;
}

int md_registration_close(md_registration *reg)
{
    md_raised raised = {0};
    while (reg) {
        md_registration *stem = md_is_open(reg) ? reg->stem : NULL;
        if (close_one(reg))
            md_keep_first(&raised);
        reg = stem && !--stem->as_stem.users ? stem : NULL;
    }
    return raised.type ? md_raise_again(raised) : 0;
}

/* Marks a registration stale and drops its references for a view whose owner has given up the
 * memory. */
static void abandon(md_registration *reg, const md_view *view)
{
    uintptr_t start = view->address, end = start + view->length;
    reg->stale = true;
    for (md_region_ref *ref = reg->refs; ref; ref = ref->next)
        if (ref->start < end && start < ref->end)
            md_cache_abandon(ref, start, end);
}

/* Works as md_registration_verify does, but checks no ids from the reference `end` on. */
static int verify_until(md_registration *reg, const md_region_ref *end)
{
    if (!md_is_open(reg))
        return 0;
    PyObject *views = Py_NewRef(reg->views);
    const md_view *last = NULL;
    bool current = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(views); i < count; i++) {
        const md_view *view = (md_view *)PyTuple_GetItem(views, i);
        if (!view->length)
            continue;
        if (!last || view->owner != last->owner || view->base != last->base ||
            view->base_length != last->base_length)
            current = md_view_is_current(last = view);
        if (!current && md_is_open(reg))
            abandon(reg, view);
    }
    int status = 0;
    for (md_region_ref *ref = reg->refs; ref != end && status >= 0 && md_is_open(reg);
         ref = ref->next)
        if (!(status = md_check_ids(ref, ref->start, ref->end)) && md_is_open(reg))
            reg->stale = true;
    Py_DECREF(views);
    return status < 0 || md_drain_unpins() ? -1 : md_is_open(reg) && !reg->stale;
}

int md_registration_verify(md_registration *reg) { return verify_until(reg, NULL); }

/* Add no reference to an exclusive pin whose first owner has given up its memory. The pin still
 * covers that owner's bytes; once they are unmapped, it goes stale and takes the new registration
 * with it. */
int md_verify_first_owner(md_region_ref *ref, const md_region *region)
{
    const md_region_ref *oldest_ref = ref->oldest_ref;
    if (!oldest_ref || !oldest_ref->view || !region->exclusive ||
        (region->mem_type != MD_HOST && !region->indivisible))
        return 1;
    md_registration *reg = oldest_ref->registration;
    if (reg == ref->registration || reg->stale || !md_is_open(reg) || md_is_dying(reg))
        return 1;
    Py_INCREF((PyObject *)reg);
    PyObject *view = Py_NewRef((PyObject *)oldest_ref->view);
    int status = md_view_is_current((md_view *)view);
    if (!status) {
        md_cache_release(ref);
        if (md_is_open(reg))
            abandon(reg, (md_view *)view);
        status = md_drain_unpins();
    }
    Py_DECREF(view);
    Py_DECREF((PyObject *)reg);
    return status;
}

int md_check_registrations(size_t budget, bool *any)
{
    static size_t left;
    left = left ? left : open_count;
    for (; budget && left && open_count; budget--, left--) {
        md_registration *reg = MD_CONTAINER(open_registrations.next, md_registration, link);
        md_list_remove(&reg->link);
        md_list_append(&open_registrations, &reg->link);
        if (md_is_dying(reg))
            continue;
        Py_INCREF((PyObject *)reg);
        int status = verify_until(reg, md_shared_refs(reg)); /* a stem has its own turn */
        Py_DECREF((PyObject *)reg);
        if (status < 0)
            return -1;
    }
    *any |= open_count > 0;
    left = open_count ? left : 0;
    return !left;
}
