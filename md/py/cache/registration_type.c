/* NativeRegistration, the base of Registration and RegistrationSet, as Python sees it. */
#include "registration.h"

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
    Py_VISIT(reg->stem);
    return 0;
}

static void dealloc(md_registration *reg)
{
    PyObject_GC_UnTrack(reg);
    if (reg->weak_references)
        PyObject_ClearWeakRefs((PyObject *)reg);
    for (md_region_ref *ref = reg->refs, *next; ref != md_shared_refs(reg); ref = next) {
        next = ref->next;
        PyMem_Free(ref);
    }
    PyMem_Free(reg->owner_index);
    PyMem_Free(reg->ref_index);
    Py_XDECREF((PyObject *)reg->stem);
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
    for (md_region_ref *ref = reg->refs; list && ref && md_is_open(reg); ref = ref->next) {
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
    return PyUnicode_FromString(!reg->views ? "closed" : !md_is_open(reg) ? "inherited"
                                : reg->stale ? "stale" : "open");
}

static PyMethodDef methods[] = {
    {"close", (PyCFunction)close_registration, METH_NOARGS,
     "close($self, /)\n--\n\nRelease the registration and let go of its buffers.\n\n"
     "A region may stay pinned in the cache. Any thread may call this, any number of times;\n"
     "no stream is synchronised."},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))leave, METH_FASTCALL, NULL},
    {"regions", (PyCFunction)(void (*)(void))md_list_regions, METH_FASTCALL | METH_KEYWORDS,
     "regions($self, /, domain)\n--\n\n"
     "Return each `Region` that `domain`, a name or an instance, pinned, in address order.\n\n"
     "There are several over `max_reg`, or where an exclusive domain pinned gaps."},
    {"_member_regions", (PyCFunction)md_list_member_regions, METH_VARARGS, NULL},
    {"_withhold", (PyCFunction)md_withhold, METH_O, NULL},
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
