/* Transit: keeps a copy's buffers alive, and the exclusive pins under them in place. */
#include "registration.h"

typedef struct {
    PyObject_HEAD
    PyObject *views; /* NULL once closed */
    md_hold *holds;
    md_link link;
    unsigned generation;
} transit;

/* Guarded by the GIL. A pin that is made under one of these must last as long as it does: the
 * copy may find that pin, and would lose its pages in the middle of a DMA. */
static md_link under_way = {&under_way, &under_way};

void md_transits_after_fork(void) { md_list_init(&under_way); }

/* The view if it has host bytes, else NULL. */
static const md_view *host_view(const transit *self, Py_ssize_t index)
{
    const md_view *view = (md_view *)PyTuple_GetItem(self->views, index);
    return view->mem_type == MD_HOST && view->length ? view : NULL;
}

static md_hold *spare_hold(transit *self)
{
    if (self->holds && !md_hold_region(self->holds))
        return self->holds;
    md_hold *hold = PyMem_Calloc(1, sizeof *hold);
    if (!hold)
        return (md_hold *)PyErr_NoMemory();
    hold->next = self->holds;
    return self->holds = hold;
}

int md_transits_keep(md_region *region)
{
    for (md_link *link = under_way.next; link != &under_way; link = link->next) {
        transit *self = MD_CONTAINER(link, transit, link);
        for (Py_ssize_t i = 0, count = PyTuple_Size(self->views); i < count; i++) {
            const md_view *view = host_view(self, i);
            uintptr_t start = view ? view->address : 0, end = view ? start + view->length : 0;
            if (end <= region->node.start || region->node.end <= start)
                continue;
            md_hold *hold = spare_hold(self);
            if (!hold)
                return -1;
            md_cache_keep_pending(region, start, end, hold);
            break;
        }
    }
    return 0;
}

static int keep_pins(transit *self, const md_view *view)
{
    const md_region *last = NULL;
    for (md_hold *hold; (hold = spare_hold(self));)
        if (!(last = md_cache_keep(view->address, view->address + view->length, last, hold)))
            return 0;
    return -1;
}

static bool is_exclusive(md_node *node, void *Py_UNUSED(argument))
{
    return ((md_region *)node)->exclusive;
}

static bool is_exclusive_and_leaving(md_node *node, void *Py_UNUSED(argument))
{
    const md_region *region = (md_region *)node;
    return region->exclusive && (region->state > MD_LIVE || region->stale) &&
           !md_is_on_this_thread(region);
}

/* An exclusive pin redirects every copy in its range: waits until none that is stale or on its
 * way out covers a view. */
static int drop_stale_pins(const md_view *view)
{
    uintptr_t start = view->address, end = start + view->length;
    if (!md_cache_walk(start, end, is_exclusive, NULL))
        return 0;
    while (!md_cache_settle())
        if (md_pause())
            return -1;
    md_owner owner = {view->owner, view->base, view->base + view->base_length};
    if (md_audit(start, end, view->owner ? &owner : NULL, NULL))
        return -1;
    return md_await_unpins(start, end, is_exclusive_and_leaving, NULL);
}

static PyObject *new_transit(PyTypeObject *type, PyObject *views, PyObject *Py_UNUSED(keywords))
{
    Py_ssize_t count = PyTuple_Size(views);
    for (Py_ssize_t i = 0; i < count; i++)
        if (!Py_IS_TYPE(PyTuple_GetItem(views, i), md_view_type))
            return PyErr_Format(PyExc_TypeError, "Transit takes Views");
    transit *self = (transit *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->views = Py_NewRef(views);
    self->generation = md_generation;
    md_list_append(&under_way, &self->link);
    /* Every hold first, as the second step lets other threads run. */
    int status = 0;
    for (Py_ssize_t i = 0; i < count && !status; i++)
        status = host_view(self, i) ? keep_pins(self, host_view(self, i)) : 0;
    for (Py_ssize_t i = 0; i < count && !status; i++)
        status = host_view(self, i) ? drop_stale_pins(host_view(self, i)) : 0;
    if (status)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *close_transit(transit *self, PyObject *Py_UNUSED(args))
{
    PyObject *views = self->views;
    self->views = NULL;
    if (self->generation == md_generation)
        md_list_remove(&self->link);
    for (md_hold *hold; self->generation == md_generation && (hold = self->holds);) {
        self->holds = hold->next;
        md_cache_release(hold);
        PyMem_Free(hold);
    }
    int status = views ? md_reap() : 0;
    md_raised raised = md_set_aside();
    Py_XDECREF(views);
    return md_raise_again(raised) || status ? NULL : Py_NewRef(Py_None);
}

static void dealloc(transit *self)
{
    md_raised raised = md_set_aside();
    PyObject *result = close_transit(self, NULL);
    if (!result)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    md_raise_again(raised);
    md_free_object((PyObject *)self);
}

int md_transit_init(PyObject *module)
{
    static PyMethodDef methods[] = {{"close", (PyCFunction)close_transit, METH_NOARGS, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, new_transit}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0},
    };
    static PyType_Spec spec = {"ucx_md._native.core.Transit", sizeof(transit), 0, 0, slots};
    return md_add_type(module, &spec) ? 0 : -1;
}
