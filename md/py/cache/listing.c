/* A registration's `regions`: the public Region objects for all of it, or for one member. */
#include "registration.h"

#include <stdlib.h>

/* Raises the error for a registration that is closed, inherited or stale, and returns NULL. */
static PyObject *raise_invalid(md_registration *reg)
{
    reg->stale = true;
    Py_XDECREF(PyObject_CallMethod((PyObject *)reg, "_check_state", NULL));
    return NULL;
}

/* Whether `name` is a domain's name, or the part of it before the colon. */
static bool is_called(const md_domain *domain, PyObject *name)
{
    Py_ssize_t size = PyUnicode_GetLength(name);
    return PyUnicode_Tailmatch(domain->name, name, 0, size, -1) == 1 &&
           (PyUnicode_GetLength(domain->name) == size ||
            PyUnicode_ReadChar(domain->name, size) == ':');
}

/* Returns the key of the registration's domain that `asked` stands for, or NULL with an error.
 * Python is asked only about aliases and mistakes. */
static const void *find_key(md_registration *reg, PyObject *asked)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(reg->domains); i++) {
        const md_domain *domain = (md_domain *)PyTuple_GetItem(reg->domains, i);
        if (asked == (PyObject *)domain || asked == domain->name ||
            (PyUnicode_CheckExact(asked) && is_called(domain, asked)))
            return domain->key;
    }
    PyObject *found = PyObject_CallMethod((PyObject *)reg, "_find", "(O)", asked);
    const void *key = found ? ((md_domain *)found)->key : NULL;
    Py_XDECREF(found);
    return key;
}

typedef struct {
    uintptr_t start, end;
    PyObject *object;
} listed;

/* Gets a reference's Region, which is made once and then kept with the region. Returns 0, or -1
 * with an error. */
static int get_region(md_registration *reg, const md_region_ref *ref, listed *found)
{
    PyObject *made = NULL;
    md_region *region = md_is_open(reg) ? md_ref_region(ref) : NULL;
    if (region && !region->object) {
        made = PyObject_CallFunction(md_python.Region, "kkO", region->node.start,
                                     region->node.end - region->node.start, region->handle);
        if (!made)
            return -1;
        region = md_is_open(reg) ? md_ref_region(ref) : NULL; /* other threads may have run */
        if (region && !region->object)
            region->object = Py_NewRef(made);
    }
    if (region)
        *found = (listed){region->node.start, region->node.end, Py_NewRef(region->object)};
    Py_XDECREF(made);
    return region ? 0 : md_status_of(raise_invalid(reg));
}

static int by_address(const void *left, const void *right)
{
    const listed *a = left, *b = right;
    return a->start != b->start ? (a->start > b->start ? 1 : -1)
           : a->end != b->end   ? (a->end > b->end ? 1 : -1)
                                : (a->object > b->object) - (a->object < b->object);
}

/* Returns a tuple of the distinct objects in address order, or NULL with an error. */
static PyObject *sorted_tuple(listed *items, size_t count)
{
    if (count == 1)
        return PyTuple_Pack(1, items->object);
    qsort(items, count, sizeof *items, by_address);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        if ((!i || items[i].object != items[i - 1].object) && PyList_Append(list, items[i].object))
            Py_CLEAR(list);
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

PyObject *md_list_regions(md_registration *reg, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords)
{
    Py_ssize_t named = keywords ? PyTuple_Size(keywords) : 0;
    if (count + named != 1 ||
        (named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "domain")))
        return PyErr_Format(PyExc_TypeError, "regions() takes one argument, `domain`");
    int valid = md_registration_verify(reg);
    if (valid <= 0)
        return valid ? NULL : raise_invalid(reg);
    const void *key = find_key(reg, args[0]);
    if (!key)
        return NULL;
    const md_region_ref *refs = reg->refs;
    size_t room = 0, size = 0;
    for (const md_region_ref *ref = refs; ref; ref = ref->next)
        room += ref->key == key;
    listed one, *items = room <= 1 ? &one : PyMem_Malloc(room * sizeof *items);
    if (!items)
        return PyErr_NoMemory();
    int status = 0;
    for (const md_region_ref *ref = refs; ref && !status; ref = ref->next)
        if (ref->key == key && !(status = get_region(reg, ref, &items[size])))
            size++;
    PyObject *result = status ? NULL : sorted_tuple(items, size);
    while (size)
        Py_DECREF(items[--size].object);
    if (items != &one)
        PyMem_Free(items);
    return result;
}

typedef struct {
    const void *key;
    unsigned access;
    int mem_type;
    const md_region_ref *best;
    bool stale;
} choice;

/* Picks the reference that reaches furthest, among those with the rights that the member needs. */
static void choose(md_region_ref *ref, void *argument)
{
    choice *wanted = argument;
    if (ref->key != wanted->key)
        return;
    const md_region *region = md_ref_region(ref);
    wanted->stale |= !region;
    if (region && region->mem_type == wanted->mem_type && !(wanted->access & ~region->access) &&
        (!wanted->best || ref->end > wanted->best->end))
        wanted->best = ref;
}

/* Appends the regions that cover a view. Returns 1, 0 if some byte has none, or -1 with an error. */
static int cover(md_registration *reg, const void *key, const md_view *view, PyObject *list)
{
    unsigned access = md_rights_for(reg, view);
    for (uintptr_t cursor = view->address, end = cursor + view->length; cursor < end;) {
        choice wanted = {.key = key, .access = access, .mem_type = view->mem_type};
        if (!md_is_open(reg))
            return md_status_of(raise_invalid(reg));
        if (md_visit_refs(reg, cursor, cursor + 1, choose, &wanted))
            return -1;
        if (!wanted.best && !wanted.stale)
            return 0;
        int current = wanted.stale ? 0 : md_check_ids(wanted.best, cursor, end);
        if (current <= 0)
            return current ? -1 : md_status_of(raise_invalid(reg));
        listed found;
        if (get_region(reg, wanted.best, &found))
            return -1;
        Py_ssize_t size = PyList_Size(list);
        bool repeated = size && PyList_GetItem(list, size - 1) == found.object;
        int status = repeated ? 0 : PyList_Append(list, found.object);
        Py_DECREF(found.object);
        if (status)
            return -1;
        cursor = wanted.best->end;
    }
    return 1;
}

PyObject *md_list_member_regions(md_registration *reg, PyObject *args)
{
    PyObject *domain;
    md_view *view;
    if (!PyArg_ParseTuple(args, "OO!", &domain, md_view_type, &view))
        return NULL;
    const void *key = find_key(reg, domain);
    if (!key)
        return NULL;
    md_range bytes = {view->address, view->address + view->length};
    int found = !md_is_open(reg) || reg->stale ? MD_OWNER_GONE
                : view->length                 ? md_check_owners(reg, bytes, bytes, false)
                                               : MD_OWNED;
    if (found == MD_OWNER_GONE)
        return md_registration_verify(reg) < 0 ? NULL : raise_invalid(reg);
    if (found != MD_OWNED)
        return found < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *list = PyList_New(0);
    int covered = list ? cover(reg, key, view, list) : -1;
    PyObject *result = covered < 0 ? NULL : covered ? PyList_AsTuple(list) : Py_NewRef(Py_None);
    Py_XDECREF(list);
    return result;
}
