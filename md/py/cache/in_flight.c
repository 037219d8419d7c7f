/* InFlightCopy: keeps a copy's buffers alive, and the exclusive pins under them in place. */
#include "registration.h"

/* Host memory that a copy uses: one view, or neighbouring views of one owner. */
typedef struct {
    uintptr_t start, end;
    const md_view *view; /* the first */
} span;

typedef struct {
    PyObject_HEAD
    PyObject *views; /* NULL once closed */
    span *spans, few[2];
    size_t span_count;
    md_region_ref *refs;
    md_link link;
    unsigned generation;
} in_flight_copy;

enum { WIDEST_GAP = 64 << 10 }; /* between two views of one span */

PyTypeObject *md_in_flight_type;

/* The open InFlightCopy objects, guarded by the GIL. An exclusive pin that is made over the buffers
 * of one must last until that copy ends. The driver may use the pin for the copy, and an unpin
 * would take its pages away in the middle of a DMA. */
static md_link in_flight = {&in_flight, &in_flight};

void md_in_flight_after_fork(void) { md_list_init(&in_flight); }

/* Destinations and sources alternate in `views`, so each side has its own last span. */
static int find_spans(in_flight_copy *self, const in_flight_copy *earlier)
{
    Py_ssize_t count = earlier ? (Py_ssize_t)earlier->span_count : PyTuple_Size(self->views);
    span *last[2] = {NULL, NULL};
    if (!(self->spans = count > 2 ? PyMem_Malloc((size_t)count * sizeof(span)) : self->few))
        return MD_NO_MEMORY_ERROR;
    if (earlier)
        memcpy(self->spans, earlier->spans, (self->span_count = (size_t)count) * sizeof(span));
    for (Py_ssize_t i = 0; !earlier && i < count; i++) {
        const md_view *view = (md_view *)PyTuple_GetItem(self->views, i);
        span next = {view->address, view->address + view->length, view}, *near = last[i % 2];
        if (view->mem_type != MD_HOST || !view->length)
            continue;
        if (near && view->owner && view->owner == near->view->owner &&
            view->base == near->view->base && next.start <= near->end + WIDEST_GAP &&
            near->start <= next.end + WIDEST_GAP)
            *near =
                (span){md_min(near->start, next.start), md_max(near->end, next.end), near->view};
        else
            *(last[i % 2] = &self->spans[self->span_count++]) = next;
    }
    return 0;
}

static md_region_ref *spare_ref(in_flight_copy *self)
{
    if (self->refs && !md_ref_region(self->refs))
        return self->refs;
    md_region_ref *ref = PyMem_Calloc(1, sizeof *ref);
    if (!ref)
        return (md_region_ref *)PyErr_NoMemory();
    ref->next = self->refs;
    return self->refs = ref;
}

int md_in_flight_ref_pin(md_region *region)
{
    for (md_link *link = in_flight.next; link != &in_flight; link = link->next) {
        in_flight_copy *self = MD_CONTAINER(link, in_flight_copy, link);
        for (size_t i = 0; i < self->span_count; i++) {
            uintptr_t start = self->spans[i].start, end = self->spans[i].end;
            if (end <= region->node.start || region->node.end <= start)
                continue;
            md_region_ref *ref = spare_ref(self);
            if (!ref)
                return -1;
            md_cache_ref_pending(region, start, end, ref);
            break;
        }
    }
    return 0;
}

static int ref_pins(in_flight_copy *self, const span *used)
{
    const md_region *last = NULL;
    for (md_region_ref *ref; (ref = spare_ref(self));)
        if (!(last = md_cache_ref_exclusive(used->start, used->end, last, ref)))
            return 0;
    return -1;
}

static bool is_exclusive(md_node *node, void *Py_UNUSED(argument))
{
    return ((md_region *)node)->exclusive;
}

bool md_has_exclusive_pin(uintptr_t start, uintptr_t end)
{
    return md_cache_walk(start, end, is_exclusive, NULL);
}

static bool is_exclusive_and_leaving(md_node *node, void *Py_UNUSED(argument))
{
    const md_region *region = (md_region *)node;
    return region->exclusive && (region->state > MD_LIVE || region->stale) &&
           !md_is_on_this_thread(region);
}

/* Waits until no exclusive pin that is stale or being unpinned covers a span. The driver sends
 * every copy in a pin's range to the pinned pages, which may no longer be the span's. */
static int drop_stale_pins(const span *used, bool *settled)
{
    const md_view *view = used->view;
    uintptr_t start = used->start, end = used->end;
    if (!md_has_exclusive_pin(start, end))
        return 0;
    while (!*settled && !(*settled = md_cache_settle()))
        if (md_pause())
            return -1;
    md_owner owner = {view->owner, view->base, view->base + view->base_length};
    if (md_verify_overlapping(start, end, view->owner ? &owner : NULL))
        return -1;
    return md_await_unpins(start, end, is_exclusive_and_leaving, NULL);
}

PyObject *md_in_flight_new(PyObject *views, PyObject *earlier)
{
    in_flight_copy *self = (in_flight_copy *)PyType_GenericAlloc(md_in_flight_type, 0);
    if (!self)
        return NULL;
    self->views = Py_NewRef(views);
    self->generation = md_generation;
    md_list_append(&in_flight, &self->link);
    /* Take all the references first, because dropping stale pins lets other threads run. */
    int status = find_spans(self, (in_flight_copy *)earlier);
    bool settled = false;
    for (size_t i = 0; i < self->span_count && !status; i++)
        status = ref_pins(self, &self->spans[i]);
    for (size_t i = 0; i < self->span_count && !status; i++)
        status = drop_stale_pins(&self->spans[i], &settled);
    if (status)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *new_copy(PyTypeObject *Py_UNUSED(type), PyObject *views,
                          PyObject *Py_UNUSED(keywords))
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(views); i++)
        if (!Py_IS_TYPE(PyTuple_GetItem(views, i), md_view_type))
            return PyErr_Format(PyExc_TypeError, "InFlightCopy takes Views");
    return md_in_flight_new(views, NULL);
}

static PyObject *close_copy(in_flight_copy *self, PyObject *Py_UNUSED(args))
{
    PyObject *views = self->views;
    self->views = NULL;
    if (self->generation == md_generation)
        md_list_remove(&self->link);
    for (md_region_ref *ref; self->generation == md_generation && (ref = self->refs);) {
        self->refs = ref->next;
        md_cache_release(ref);
        PyMem_Free(ref);
    }
    int status = views ? md_drain_unpins() : 0;
    md_raised raised = md_set_aside();
    Py_XDECREF(views);
    return md_raise_again(raised) || status ? NULL : Py_NewRef(Py_None);
}

int md_in_flight_close(PyObject *copy)
{
    return md_status_of(close_copy((in_flight_copy *)copy, NULL));
}

static void dealloc(in_flight_copy *self)
{
    MD_RUN_UNRAISABLE(md_status_of(close_copy(self, NULL)), NULL);
    if (self->spans != self->few)
        PyMem_Free(self->spans);
    md_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"close", (PyCFunction)close_copy, METH_NOARGS, NULL}, {0}};

PyType_Spec md_in_flight_spec =
    MD_TYPE_SPEC("ucx_md._native.core.InFlightCopy", in_flight_copy, 0, {Py_tp_new, new_copy},
                 {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods});
