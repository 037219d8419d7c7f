/* NativeRegistration, the base of Registration and RegistrationSet: it keeps views, and references
 * to their regions. */
#include "registration.h"

PyTypeObject *md_registration_type;

static md_link open_registrations = {&open_registrations, &open_registrations};
static size_t open_count;

void md_registrations_after_fork(void)
{
    md_list_init(&open_registrations);
    open_count = 0;
}

static bool is_open(const md_registration *reg)
{
    return reg->views && reg->generation == md_generation;
}

/* Deep in a nest of containers, CPython puts off the finalizer of an object that has lost its
 * last reference. Taking another one meanwhile would have it freed twice. */
static bool is_dying(md_registration *reg) { return !Py_REFCNT((PyObject *)reg); }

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

int md_registration_close(md_registration *reg)
{
    bool ours = is_open(reg);
    PyObject *views = reg->views, *on_close = reg->on_close;
    reg->views = reg->on_close = NULL;
    md_raised raised = {0};
    if (ours) {
        md_list_remove(&reg->link);
        open_count--;
        if (on_close && on_close != Py_None && Py_IsInitialized()) {
            Py_XDECREF(PyObject_CallNoArgs(on_close));
            raised = md_set_aside();
        }
        for (md_region_ref *ref = reg->refs; ref; ref = ref->next)
            md_cache_release(ref);
        if (md_drain_unpins())
            md_keep_first(&raised);
    }
    /* Drop the views last, because their memory must not be freed before it is unpinned. */
    Py_XDECREF(on_close);
    Py_XDECREF(views);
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

int md_registration_verify(md_registration *reg)
{
    if (!is_open(reg))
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
        if (!current && is_open(reg))
            abandon(reg, view);
    }
    int status = 0;
    for (md_region_ref *ref = reg->refs; ref && status >= 0 && is_open(reg); ref = ref->next)
        if (!(status = md_check_ids(ref, ref->start, ref->end)) && is_open(reg))
            reg->stale = true;
    Py_DECREF(views);
    return status < 0 || md_drain_unpins() ? -1 : is_open(reg) && !reg->stale;
}

typedef struct {
    const md_owner *owner;
    const md_registration *self;
    md_registration *found[32];
    size_t count;
    unsigned stamp;
} to_verify;

static bool collect_registrations(md_node *node, void *argument)
{
    to_verify *list = argument;
    md_region *region = (md_region *)node;
    if (region->proof != MD_BY_OWNER)
        return false;
    for (md_link *link = region->refs.next; link != &region->refs; link = link->next) {
        const md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        md_registration *reg = ref->registration;
        if (!reg || reg == list->self || reg->verified_stamp == list->stamp || is_dying(reg) ||
            (list->owner && !memcmp(&ref->owner, list->owner, sizeof ref->owner)))
            continue;
        reg->verified_stamp = list->stamp;
        list->found[list->count++] = (md_registration *)Py_NewRef((PyObject *)reg);
        if (list->count == MD_LENGTH(list->found))
            return true;
    }
    return false;
}

int md_verify_overlapping(uintptr_t start, uintptr_t end, const md_owner *owner,
                          md_registration *self)
{
    static unsigned stamps;
    /* The stamp lets `self` verify each other registration only once, however many of its runs
     * overlap that registration. */
    if (self && !self->own_stamp)
        self->own_stamp = ++stamps;
    to_verify list = {.owner = owner, .self = self, .stamp = self ? self->own_stamp : ++stamps};
    int status = 0;
    for (bool more = true; more && !status; list.count = 0) {
        more = md_cache_walk(start, end, collect_registrations, &list);
        for (size_t i = 0; i < list.count; i++) {
            if (!status && md_registration_verify(list.found[i]) < 0)
                status = -1;
            Py_DECREF((PyObject *)list.found[i]);
        }
    }
    return status;
}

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
    if (reg == ref->registration || reg->stale || !is_open(reg) || is_dying(reg))
        return 1;
    Py_INCREF((PyObject *)reg);
    PyObject *view = Py_NewRef((PyObject *)oldest_ref->view);
    int status = md_view_is_current((md_view *)view);
    if (!status) {
        md_cache_release(ref);
        if (is_open(reg))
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
        if (is_dying(reg))
            continue;
        Py_INCREF((PyObject *)reg);
        int status = md_registration_verify(reg);
        Py_DECREF((PyObject *)reg);
        if (status < 0)
            return -1;
    }
    *any |= open_count > 0;
    left = open_count ? left : 0;
    return !left;
}

static void finalize(md_registration *reg)
{
    if (reg->views)
        MD_RUN_UNRAISABLE(md_registration_close(reg), NULL);
}

static int traverse(md_registration *reg, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)reg));
    Py_VISIT(reg->views);
    Py_VISIT(reg->domains);
    Py_VISIT(reg->names);
    Py_VISIT(reg->on_close);
    Py_VISIT(reg->context);
    return 0;
}

static void dealloc(md_registration *reg)
{
    PyObject_GC_UnTrack(reg);
    if (reg->weak_references)
        PyObject_ClearWeakRefs((PyObject *)reg);
    for (md_region_ref *ref = reg->refs, *next; ref; ref = next) {
        next = ref->next;
        PyMem_Free(ref);
    }
    Py_XDECREF(reg->domains);
    Py_XDECREF(reg->names);
    Py_XDECREF(reg->on_close);
    Py_XDECREF((PyObject *)reg->context);
    md_free_object((PyObject *)reg);
}

static PyObject *close_registration(md_registration *reg, PyObject *Py_UNUSED(args))
{
    return md_registration_close(reg) ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(md_registration *reg, PyObject *const *Py_UNUSED(args),
                       Py_ssize_t Py_UNUSED(count))
{
    return close_registration(reg, NULL);
}

static PyObject *enter(PyObject *reg, PyObject *Py_UNUSED(args)) { return Py_NewRef(reg); }

static PyObject *list_regions(md_registration *reg, PyObject *domain)
{
    if (!PyObject_TypeCheck(domain, md_domain_type))
        return PyErr_Format(PyExc_TypeError, "%R is no memory domain", domain);
    const void *key = ((md_domain *)domain)->key;
    PyObject *list = PyList_New(0);
    for (md_region_ref *ref = reg->refs; list && ref && is_open(reg); ref = ref->next) {
        const md_region *region = ref->key == key ? md_ref_region(ref) : NULL;
        if (!region)
            continue;
        uintptr_t start = region->node.start, length = region->node.end - start;
        PyObject *item = Py_BuildValue("kkN", start, length, Py_NewRef(region->handle));
        if (!item || PyList_Append(list, item))
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *get_valid(md_registration *reg, void *Py_UNUSED(closure))
{
    int valid = md_registration_verify(reg);
    return valid < 0 ? NULL : PyBool_FromLong(valid);
}

static PyObject *get_views(md_registration *reg, void *Py_UNUSED(closure))
{
    return reg->views ? Py_NewRef(reg->views) : PyTuple_New(0);
}

static PyObject *get_state(md_registration *reg, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(!reg->views ? "closed" : !is_open(reg) ? "inherited"
                                : reg->stale ? "stale" : "open");
}

static PyMethodDef methods[] = {
    {"close", (PyCFunction)close_registration, METH_NOARGS,
     "close($self, /)\n--\n\nRelease the registration and let go of its buffers.\n\n"
     "A region may stay pinned in the cache. Any thread may call this, any number of times;\n"
     "no stream is synchronised."},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))leave, METH_FASTCALL, NULL},
    {"_regions", (PyCFunction)list_regions, METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_address", T_ULONG, offsetof(md_registration, address), READONLY, NULL},
    {"_length", T_ULONG, offsetof(md_registration, length), READONLY, NULL},
    {"_type_code", T_INT, offsetof(md_registration, mem_type), READONLY, NULL},
    {"_device", T_INT, offsetof(md_registration, device), READONLY, NULL},
    {"_access", T_UINT, offsetof(md_registration, access), READONLY, NULL},
    {"_domains", T_OBJECT, offsetof(md_registration, domains), READONLY, NULL},
    {"_context", T_OBJECT, offsetof(md_registration, context), READONLY, NULL},
    {"_names", T_OBJECT, offsetof(md_registration, names), 0, NULL},
    {"_on_close", T_OBJECT, offsetof(md_registration, on_close), 0, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(md_registration, weak_references), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"valid", (getter)get_valid, NULL,
     "False once closed, or once its memory was unmapped, freed or moved.", NULL},
    {"_views", (getter)get_views, NULL, NULL, NULL},
    {"_state", (getter)get_state, NULL, NULL, NULL},
    {0},
};

/* Only subclasses have instances, and their deallocation calls the finalizer first. */
PyType_Spec md_registration_spec =
    MD_TYPE_SPEC("ucx_md._native.core.NativeRegistration", md_registration,
                 Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                 {Py_tp_finalize, finalize}, {Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse},
                 {Py_tp_methods, methods}, {Py_tp_members, members}, {Py_tp_getset, properties});
