/* Holder, the base of Registration and RegistrationSet: views, and holds on their regions. */
#include "registration.h"

PyTypeObject *md_holder_type;

static md_link open_holders = {&open_holders, &open_holders};
static size_t open_count;

void md_holders_after_fork(void)
{
    md_list_init(&open_holders);
    open_count = 0;
}

static bool is_open(const md_holder *holder)
{
    return holder->views && holder->generation == md_generation;
}

/* Deep in a nest of containers, CPython puts off the finalizer of an object that has lost its
 * last reference. Taking another one meanwhile would have it freed twice. */
static bool is_dying(md_holder *holder) { return !Py_REFCNT((PyObject *)holder); }

md_holder *md_holder_new(PyTypeObject *type, md_context *context, PyObject *views)
{
    md_holder *holder = (md_holder *)PyType_GenericAlloc(type, 0);
    if (!holder) {
        Py_DECREF(views);
        return NULL;
    }
    holder->views = views;
    holder->context = (md_context *)Py_NewRef((PyObject *)context);
    holder->generation = md_generation;
    md_list_append(&open_holders, &holder->link);
    open_count++;
    return holder;
}

int md_holder_close(md_holder *holder)
{
    bool ours = is_open(holder);
    PyObject *views = holder->views, *on_close = holder->on_close;
    holder->views = holder->on_close = NULL;
    md_raised raised = {0};
    if (ours) {
        md_list_remove(&holder->link);
        open_count--;
        if (on_close && on_close != Py_None && Py_IsInitialized()) {
            Py_XDECREF(PyObject_CallNoArgs(on_close));
            raised = md_set_aside();
        }
        for (md_hold *hold = holder->holds; hold; hold = hold->next)
            md_cache_release(hold);
        if (md_reap() && !raised.type)
            raised = md_set_aside();
        PyErr_Clear();
    }
    /* Only now may the memory be freed. */
    Py_XDECREF(on_close);
    Py_XDECREF(views);
    return raised.type ? md_raise_again(raised) : 0;
}

/* The owner has let go of a view's memory. */
static void abandon(md_holder *holder, const md_view *view)
{
    uintptr_t start = view->address, end = start + view->length;
    holder->stale = true;
    for (md_hold *hold = holder->holds; hold; hold = hold->next)
        if (hold->start < end && start < hold->end)
            md_cache_abandon(hold, start, end);
}

int md_holder_verify(md_holder *holder)
{
    if (!is_open(holder))
        return 0;
    PyObject *views = Py_NewRef(holder->views);
    const md_view *last = NULL;
    bool anchored = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(views); i < count; i++) {
        const md_view *view = (md_view *)PyTuple_GetItem(views, i);
        if (!view->length)
            continue;
        if (!last || view->owner != last->owner || view->base != last->base ||
            view->base_length != last->base_length)
            anchored = md_view_anchored(last = view);
        if (!anchored && is_open(holder))
            abandon(holder, view);
    }
    int status = 0;
    for (md_hold *hold = holder->holds; hold && status >= 0 && is_open(holder); hold = hold->next)
        if (!(status = md_check_ids(hold, hold->start, hold->end)) && is_open(holder))
            holder->stale = true;
    Py_DECREF(views);
    return status < 0 || md_reap() ? -1 : is_open(holder) && !holder->stale;
}

typedef struct {
    const md_owner *owner;
    const md_holder *self;
    md_holder *found[32];
    size_t count;
    unsigned stamp;
} suspects;

static bool gather(md_node *node, void *argument)
{
    suspects *list = argument;
    md_region *region = (md_region *)node;
    if (region->proof != MD_BY_OWNER)
        return false;
    for (md_link *link = region->holds.next; link != &region->holds; link = link->next) {
        const md_hold *hold = MD_CONTAINER(link, md_hold, link);
        md_holder *holder = hold->holder;
        if (!holder || holder == list->self || holder->audit == list->stamp || is_dying(holder) ||
            (list->owner && !memcmp(&hold->owner, list->owner, sizeof hold->owner)))
            continue;
        holder->audit = list->stamp;
        list->found[list->count++] = (md_holder *)Py_NewRef((PyObject *)holder);
        if (list->count == MD_LENGTH(list->found))
            return true;
    }
    return false;
}

int md_audit(uintptr_t start, uintptr_t end, const md_owner *owner, md_holder *self)
{
    static unsigned stamps;
    /* One registration verifies each holder once, however many of its runs meet that holder. */
    if (self && !self->audits_as)
        self->audits_as = ++stamps;
    suspects list = {.owner = owner, .self = self, .stamp = self ? self->audits_as : ++stamps};
    int status = 0;
    for (bool more = true; more && !status; list.count = 0) {
        more = md_cache_walk(start, end, gather, &list);
        for (size_t i = 0; i < list.count; i++) {
            if (!status && md_holder_verify(list.found[i]) < 0)
                status = -1;
            Py_DECREF((PyObject *)list.found[i]);
        }
    }
    return status;
}

/* An exclusive pin whose owner has let go must not gain holders. It would last as long as they
 * do, over strangers' bytes, and the loss of those would end it under them. */
int md_check_elder(md_hold *hold, const md_region *region)
{
    const md_hold *elder = hold->elder;
    if (!elder || !elder->view || !region->exclusive ||
        (region->mem_type != MD_HOST && !region->indivisible))
        return 1;
    md_holder *holder = elder->holder;
    if (holder == hold->holder || holder->stale || !is_open(holder) || is_dying(holder))
        return 1;
    Py_INCREF((PyObject *)holder);
    PyObject *view = Py_NewRef((PyObject *)elder->view);
    int status = md_view_anchored((md_view *)view);
    if (!status) {
        md_cache_release(hold);
        if (is_open(holder))
            abandon(holder, (md_view *)view);
        status = md_reap();
    }
    Py_DECREF(view);
    Py_DECREF((PyObject *)holder);
    return status;
}

int md_check_holders(size_t budget, bool *any)
{
    static size_t left;
    left = left ? left : open_count;
    for (; budget && left && open_count; budget--, left--) {
        md_holder *holder = MD_CONTAINER(open_holders.next, md_holder, link);
        md_list_remove(&holder->link);
        md_list_append(&open_holders, &holder->link);
        if (is_dying(holder))
            continue;
        Py_INCREF((PyObject *)holder);
        int status = md_holder_verify(holder);
        Py_DECREF((PyObject *)holder);
        if (status < 0)
            return -1;
    }
    *any |= open_count > 0;
    left = open_count ? left : 0;
    return !left;
}

static void finalize(md_holder *holder)
{
    if (!holder->views)
        return;
    md_raised raised = md_set_aside();
    if (md_holder_close(holder))
        PyErr_WriteUnraisable(NULL);
    md_raise_again(raised);
}

static int traverse(md_holder *holder, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)holder));
    Py_VISIT(holder->views);
    Py_VISIT(holder->domains);
    Py_VISIT(holder->names);
    Py_VISIT(holder->on_close);
    Py_VISIT(holder->context);
    return 0;
}

static void dealloc(md_holder *holder)
{
    PyObject_GC_UnTrack(holder);
    if (holder->weak_references)
        PyObject_ClearWeakRefs((PyObject *)holder);
    for (md_hold *hold = holder->holds, *next; hold; hold = next) {
        next = hold->next;
        PyMem_Free(hold);
    }
    Py_XDECREF(holder->domains);
    Py_XDECREF(holder->names);
    Py_XDECREF(holder->on_close);
    Py_XDECREF((PyObject *)holder->context);
    md_free_object((PyObject *)holder);
}

static PyObject *close_holder(md_holder *holder, PyObject *Py_UNUSED(args))
{
    return md_holder_close(holder) ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(md_holder *holder, PyObject *const *Py_UNUSED(args),
                       Py_ssize_t Py_UNUSED(count))
{
    return close_holder(holder, NULL);
}

static PyObject *enter(PyObject *holder, PyObject *Py_UNUSED(args)) { return Py_NewRef(holder); }

static PyObject *list_regions(md_holder *holder, PyObject *domain)
{
    if (!PyObject_TypeCheck(domain, md_domain_type))
        return PyErr_Format(PyExc_TypeError, "%R is no memory domain", domain);
    const void *key = ((md_domain *)domain)->key;
    PyObject *list = PyList_New(0);
    for (md_hold *hold = holder->holds; list && hold && is_open(holder); hold = hold->next) {
        const md_region *region = hold->key == key ? md_hold_region(hold) : NULL;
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

static PyObject *get_valid(md_holder *holder, void *Py_UNUSED(closure))
{
    int valid = md_holder_verify(holder);
    return valid < 0 ? NULL : PyBool_FromLong(valid);
}

static PyObject *get_views(md_holder *holder, void *Py_UNUSED(closure))
{
    return holder->views ? Py_NewRef(holder->views) : PyTuple_New(0);
}

static PyObject *get_state(md_holder *holder, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(!holder->views ? "closed" : !is_open(holder) ? "inherited"
                                : holder->stale ? "stale" : "open");
}

int md_holder_init(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"close", (PyCFunction)close_holder, METH_NOARGS,
         "close($self, /)\n--\n\nRelease the registration and let go of its buffers.\n\n"
         "A region may stay pinned in the cache. Any thread may call this, any number of times;\n"
         "no stream is synchronised."},
        {"__enter__", enter, METH_NOARGS, NULL},
        {"__exit__", (PyCFunction)(void (*)(void))leave, METH_FASTCALL, NULL},
        {"_regions", (PyCFunction)list_regions, METH_O, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"_address", T_ULONG, offsetof(md_holder, address), READONLY, NULL},
        {"_length", T_ULONG, offsetof(md_holder, length), READONLY, NULL},
        {"_type_code", T_INT, offsetof(md_holder, mem_type), READONLY, NULL},
        {"_device", T_INT, offsetof(md_holder, device), READONLY, NULL},
        {"_access", T_UINT, offsetof(md_holder, access), READONLY, NULL},
        {"_domains", T_OBJECT, offsetof(md_holder, domains), READONLY, NULL},
        {"_context", T_OBJECT, offsetof(md_holder, context), READONLY, NULL},
        {"_names", T_OBJECT, offsetof(md_holder, names), 0, NULL},
        {"_on_close", T_OBJECT, offsetof(md_holder, on_close), 0, NULL},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(md_holder, weak_references), READONLY, NULL},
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
        "ucx_md._native.core.Holder", sizeof(md_holder), 0,
        Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (md_holder_type = md_add_type(module, &spec)) ? 0 : -1;
}
