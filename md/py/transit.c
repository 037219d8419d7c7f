/* Transit: keeps a copy's buffers alive, and the exclusive pins under them in place. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    PyObject *views;
    md_hold *holds;
    unsigned generation;
} transit;

static int keep_pins(transit *self, const md_view *view)
{
    uintptr_t cursor = view->address, end = cursor + view->length;
    if (view->mem_type != MD_HOST || cursor == end)
        return 0;
    int pinned = md_drop_stale_pins(view);
    while (pinned > 0 && cursor < end) {
        md_hold *hold = PyMem_Calloc(1, sizeof *hold);
        if (!hold) {
            PyErr_NoMemory();
            return -1;
        }
        hold->next = self->holds;
        self->holds = hold;
        cursor = md_cache_keep(cursor, end, hold);
    }
    return pinned < 0 ? -1 : 0;
}

static PyObject *new_transit(PyTypeObject *type, PyObject *views, PyObject *Py_UNUSED(keywords))
{
    transit *self = (transit *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->views = Py_NewRef(views);
    self->generation = md_generation;
    for (Py_ssize_t i = 0; self && i < PyTuple_Size(views); i++) {
        PyObject *view = PyTuple_GetItem(views, i);
        if (!Py_IS_TYPE(view, md_view_type))
            PyErr_SetString(PyExc_TypeError, "Transit takes Views");
        if (PyErr_Occurred() || keep_pins(self, (md_view *)view))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *close_transit(transit *self, PyObject *Py_UNUSED(args))
{
    PyObject *views = self->views;
    self->views = NULL;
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
    static PyType_Spec spec = {"ucx_md._core.Transit", sizeof(transit), 0, 0, slots};
    return md_add_type(module, &spec) ? 0 : -1;
}
