/* NativeRegistration, the base of Registration and RegistrationSet: views, and holds on their regions. */
#include "registration.h"

PyTypeObject *md_registration_type;

static md_link open_registrations = {&open_registrations, &open_registrations};
static size_t open_count;

void md_registrations_after_fork(void)
{
    md_list_init(&open_registrations);
    open_count = 0;
}

static bool is_open(const md_registration *registration)
{
    return registration->views && registration->generation == md_generation;
}

/* Deep in a nest of containers, CPython puts off the finalizer of an object that has lost its
 * last reference. Taking another one meanwhile would have it freed twice. */
static bool is_dying(md_registration *registration) { return !Py_REFCNT((PyObject *)registration); }

md_registration *md_registration_new(PyTypeObject *type, md_context *context, PyObject *views)
{
    md_registration *registration = (md_registration *)PyType_GenericAlloc(type, 0);
    if (!registration) {
        Py_DECREF(views);
        return NULL;
    }
    registration->views = views;
    registration->context = (md_context *)Py_NewRef((PyObject *)context);
    registration->generation = md_generation;
    md_list_append(&open_registrations, &registration->link);
    open_count++;
    return registration;
}

int md_registration_close(md_registration *registration)
{
    bool ours = is_open(registration);
    PyObject *views = registration->views, *on_close = registration->on_close;
    registration->views = registration->on_close = NULL;
    md_raised raised = {0};
    if (ours) {
        md_list_remove(&registration->link);
        open_count--;
        if (on_close && on_close != Py_None && Py_IsInitialized()) {
            Py_XDECREF(PyObject_CallNoArgs(on_close));
            raised = md_set_aside();
        }
        for (md_region_ref *ref = registration->refs; ref; ref = ref->next)
            md_cache_release(ref);
        if (md_drain_unpins() && !raised.type)
            raised = md_set_aside();
        PyErr_Clear();
    }
    /* Only now may the memory be freed. */
    Py_XDECREF(on_close);
    Py_XDECREF(views);
    return raised.type ? md_raise_again(raised) : 0;
}

/* The owner has let go of a view's memory. */
static void abandon(md_registration *registration, const md_view *view)
{
    uintptr_t start = view->address, end = start + view->length;
    registration->stale = true;
    for (md_region_ref *ref = registration->refs; ref; ref = ref->next)
        if (ref->start < end && start < ref->end)
            md_cache_abandon(ref, start, end);
}

int md_registration_verify(md_registration *registration)
{
    if (!is_open(registration))
        return 0;
    PyObject *views = Py_NewRef(registration->views);
    const md_view *last = NULL;
    bool current = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(views); i < count; i++) {
        const md_view *view = (md_view *)PyTuple_GetItem(views, i);
        if (!view->length)
            continue;
        if (!last || view->owner != last->owner || view->base != last->base ||
            view->base_length != last->base_length)
            current = md_view_is_current(last = view);
        if (!current && is_open(registration))
            abandon(registration, view);
    }
    int status = 0;
    for (md_region_ref *ref = registration->refs; ref && status >= 0 && is_open(registration); ref = ref->next)
        if (!(status = md_check_ids(ref, ref->start, ref->end)) && is_open(registration))
            registration->stale = true;
    Py_DECREF(views);
    return status < 0 || md_drain_unpins() ? -1 : is_open(registration) && !registration->stale;
}

typedef struct {
    const md_owner *owner;
    const md_registration *self;
    md_registration *found[32];
    size_t count;
    unsigned stamp;
} to_verify;

static bool gather(md_node *node, void *argument)
{
    to_verify *list = argument;
    md_region *region = (md_region *)node;
    if (region->proof != MD_BY_OWNER)
        return false;
    for (md_link *link = region->refs.next; link != &region->refs; link = link->next) {
        const md_region_ref *ref = MD_CONTAINER(link, md_region_ref, link);
        md_registration *registration = ref->registration;
        if (!registration || registration == list->self || registration->verified_stamp == list->stamp || is_dying(registration) ||
            (list->owner && !memcmp(&ref->owner, list->owner, sizeof ref->owner)))
            continue;
        registration->verified_stamp = list->stamp;
        list->found[list->count++] = (md_registration *)Py_NewRef((PyObject *)registration);
        if (list->count == MD_LENGTH(list->found))
            return true;
    }
    return false;
}

int md_verify_overlapping(uintptr_t start, uintptr_t end, const md_owner *owner, md_registration *self)
{
    static unsigned stamps;
    /* One registration verifies each holder once, however many of its runs meet that holder. */
    if (self && !self->own_stamp)
        self->own_stamp = ++stamps;
    to_verify list = {.owner = owner, .self = self, .stamp = self ? self->own_stamp : ++stamps};
    int status = 0;
    for (bool more = true; more && !status; list.count = 0) {
        more = md_cache_walk(start, end, gather, &list);
        for (size_t i = 0; i < list.count; i++) {
            if (!status && md_registration_verify(list.found[i]) < 0)
                status = -1;
            Py_DECREF((PyObject *)list.found[i]);
        }
    }
    return status;
}

/* An exclusive pin whose owner has let go must not gain holders. It would last as long as they
 * do, over strangers' bytes, and the loss of those would end it under them. */
int md_verify_first_owner(md_region_ref *ref, const md_region *region)
{
    const md_region_ref *oldest_ref = ref->oldest_ref;
    if (!oldest_ref || !oldest_ref->view || !region->exclusive ||
        (region->mem_type != MD_HOST && !region->indivisible))
        return 1;
    md_registration *registration = oldest_ref->registration;
    if (registration == ref->registration || registration->stale || !is_open(registration) || is_dying(registration))
        return 1;
    Py_INCREF((PyObject *)registration);
    PyObject *view = Py_NewRef((PyObject *)oldest_ref->view);
    int status = md_view_is_current((md_view *)view);
    if (!status) {
        md_cache_release(ref);
        if (is_open(registration))
            abandon(registration, (md_view *)view);
        status = md_drain_unpins();
    }
    Py_DECREF(view);
    Py_DECREF((PyObject *)registration);
    return status;
}

int md_check_registrations(size_t budget, bool *any)
{
    static size_t left;
    left = left ? left : open_count;
    for (; budget && left && open_count; budget--, left--) {
        md_registration *registration = MD_CONTAINER(open_registrations.next, md_registration, link);
        md_list_remove(&registration->link);
        md_list_append(&open_registrations, &registration->link);
        if (is_dying(registration))
            continue;
        Py_INCREF((PyObject *)registration);
        int status = md_registration_verify(registration);
        Py_DECREF((PyObject *)registration);
        if (status < 0)
            return -1;
    }
    *any |= open_count > 0;
    left = open_count ? left : 0;
    return !left;
}

static void finalize(md_registration *registration)
{
    if (!registration->views)
        return;
    md_raised raised = md_set_aside();
    if (md_registration_close(registration))
        PyErr_WriteUnraisable(NULL);
    md_raise_again(raised);
}

static int traverse(md_registration *registration, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)registration));
    Py_VISIT(registration->views);
    Py_VISIT(registration->domains);
    Py_VISIT(registration->names);
    Py_VISIT(registration->on_close);
    Py_VISIT(registration->context);
    return 0;
}

static void dealloc(md_registration *registration)
{
    PyObject_GC_UnTrack(registration);
    if (registration->weak_references)
        PyObject_ClearWeakRefs((PyObject *)registration);
    for (md_region_ref *ref = registration->refs, *next; ref; ref = next) {
        next = ref->next;
        PyMem_Free(ref);
    }
    Py_XDECREF(registration->domains);
    Py_XDECREF(registration->names);
    Py_XDECREF(registration->on_close);
    Py_XDECREF((PyObject *)registration->context);
    md_free_object((PyObject *)registration);
}

static PyObject *close_registration(md_registration *registration, PyObject *Py_UNUSED(args))
{
    return md_registration_close(registration) ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(md_registration *registration, PyObject *const *Py_UNUSED(args),
                       Py_ssize_t Py_UNUSED(count))
{
    return close_registration(registration, NULL);
}

static PyObject *enter(PyObject *registration, PyObject *Py_UNUSED(args)) { return Py_NewRef(registration); }

static PyObject *list_regions(md_registration *registration, PyObject *domain)
{
    if (!PyObject_TypeCheck(domain, md_domain_type))
        return PyErr_Format(PyExc_TypeError, "%R is no memory domain", domain);
    const void *key = ((md_domain *)domain)->key;
    PyObject *list = PyList_New(0);
    for (md_region_ref *ref = registration->refs; list && ref && is_open(registration); ref = ref->next) {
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

static PyObject *get_valid(md_registration *registration, void *Py_UNUSED(closure))
{
    int valid = md_registration_verify(registration);
    return valid < 0 ? NULL : PyBool_FromLong(valid);
}

static PyObject *get_views(md_registration *registration, void *Py_UNUSED(closure))
{
    return registration->views ? Py_NewRef(registration->views) : PyTuple_New(0);
}

static PyObject *get_state(md_registration *registration, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(!registration->views ? "closed" : !is_open(registration) ? "inherited"
                                : registration->stale ? "stale" : "open");
}

int md_registration_init(PyObject *module)
{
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
    static PyType_Slot slots[] = {
        {Py_tp_finalize, finalize}, {Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse},
        {Py_tp_methods, methods},   {Py_tp_members, members}, {Py_tp_getset, properties},
        {0},
    };
    static PyType_Spec spec = {
        "ucx_md._native.core.NativeRegistration", sizeof(md_registration), 0,
        Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (md_registration_type = md_add_type(module, &spec)) ? 0 : -1;
}
