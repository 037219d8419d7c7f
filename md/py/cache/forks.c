/* What a fork needs to know of registrations: the ranges to leave out, and the pins that it will
 * copy. ucx_md/_cache/forks.py is the other half. */
#include "registration.h"

#include "memory/withheld.h"

static md_link withholding = {&withholding, &withholding}; /* of registrations */

void md_forks_after_fork(void) { md_list_init(&withholding); }

/* This may run without the GIL. References are only ever added at the front of the list, and are
 * freed after md_stop_withholding, which waits for the fork. */
static bool is_current(void *holder)
{
    const md_registration *reg = holder;
    md_cache_settle();
    for (const md_region_ref *ref = reg->refs; ref; ref = ref->next)
        if (!md_ref_region(ref))
            return false;
    return !reg->stale;
}

PyObject *md_withhold(md_registration *reg, PyObject *ranges)
{
    if (PyTuple_Size(ranges) < 0)
        return NULL;
    size_t count = (size_t)PyTuple_Size(ranges);
    if (!count || reg->withheld || !md_is_open(reg))
        Py_RETURN_NONE;
    md_withheld *withheld = PyMem_Malloc(sizeof *withheld + count * sizeof *withheld->items);
    if (!withheld)
        return PyErr_NoMemory();
    *withheld = (md_withheld){.is_current = is_current, .holder = reg, .count = count};
    for (size_t i = 0; i < count; i++) {
        md_page_range *range = &withheld->items[i].range;
        if (!PyArg_ParseTuple(PyTuple_GetItem(ranges, (Py_ssize_t)i), "kk", &range->start,
                              &range->end)) {
            PyMem_Free(withheld);
            return NULL;
        }
    }
    md_list_append(&withholding, &reg->withholding);
    md_withheld_add(reg->withheld = withheld);
    Py_RETURN_NONE;
}

void md_stop_withholding(md_registration *reg)
{
    if (reg->generation == md_generation) {
        md_list_remove(&reg->withholding);
        md_withheld_remove(reg->withheld);
    }
    PyMem_Free(reg->withheld);
    reg->withheld = NULL;
}

/* Returns a list of the open registrations that withhold something. */
static PyObject *list_withholding(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *list = PyList_New(0);
    for (md_link *link = withholding.next; list && link != &withholding; link = link->next) {
        md_registration *reg = MD_CONTAINER(link, md_registration, withholding);
        if (!md_is_dying(reg) && PyList_Append(list, (PyObject *)reg))
            Py_CLEAR(list);
    }
    return list;
}

static int append(PyObject *list, PyObject *item)
{
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static PyObject *list_withheld(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    size_t room = md_withheld_list(NULL, 0);
    md_page_range *ranges = PyMem_Malloc(room * sizeof *ranges);
    size_t count = ranges ? md_min(md_withheld_list(ranges, room), room) : 0;
    PyObject *list = ranges ? PyList_New(0) : PyErr_NoMemory();
    for (size_t i = 0; list && i < count; i++)
        if (append(list, Py_BuildValue("kk", ranges[i].start, ranges[i].end)))
            Py_CLEAR(list);
    PyMem_Free(ranges);
    return list;
}

typedef struct {
    PyObject *domain;
    md_page_range range;
} host_pin;

typedef struct {
    host_pin *pins;
    size_t count, room, bytes;
} census;

static bool count_pin(md_node *node, void *argument)
{
    census *found = argument;
    const md_region *region = (md_region *)node;
    if (region->mem_type != MD_HOST || region->state != MD_LIVE || region->stale)
        return false;
    if (found->count < found->room)
        found->pins[found->count] = (host_pin){Py_NewRef(region->domain), {node->start, node->end}};
    found->count++;
    found->bytes += node->end - node->start;
    return false;
}

/* Lists the domain, start and end of every context's host regions. The list is empty unless they
 * add up to more than `least` bytes. */
static PyObject *list_host_pins(PyObject *Py_UNUSED(module), PyObject *least)
{
    size_t threshold = PyLong_AsSize_t(least);
    if (PyErr_Occurred())
        return NULL;
    census found = {0};
    md_cache_walk_subset(MD_OUTERMOST, 0, UINTPTR_MAX, count_pin, &found);
    if (found.bytes <= threshold)
        return PyList_New(0);
    found = (census){.pins = PyMem_Malloc(found.count * sizeof *found.pins), .room = found.count};
    if (!found.pins)
        return PyErr_NoMemory();
    md_cache_walk_subset(MD_OUTERMOST, 0, UINTPTR_MAX, count_pin, &found);
    PyObject *list = PyList_New(0);
    for (host_pin *pin = found.pins; pin < found.pins + md_min(found.count, found.room); pin++) {
        if (list && append(list, Py_BuildValue("Okk", pin->domain, pin->range.start, pin->range.end)))
            Py_CLEAR(list);
        Py_DECREF(pin->domain);
    }
    PyMem_Free(found.pins);
    return list;
}

PyMethodDef md_forks_functions[] = {
    {"withholding", list_withholding, METH_NOARGS, NULL},
    {"withheld_ranges", list_withheld, METH_NOARGS, NULL},
    {"host_pins", list_host_pins, METH_O, NULL},
    {0},
};
