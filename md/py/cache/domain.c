/* Domain, the base of MemoryDomain: the attributes that a hit reads, and when to shut down. */
#include "region.h"

PyTypeObject *md_domain_type;

static PyObject *new_domain(PyTypeObject *type, PyObject *Py_UNUSED(args),
                            PyObject *Py_UNUSED(keywords))
{
    md_domain *domain = (md_domain *)PyType_GenericAlloc(type, 0);
    if (domain)
        domain->generation = md_generation;
    return (PyObject *)domain;
}

static PyObject *configure(md_domain *domain, PyObject *args)
{
    PyObject *name;
    unsigned long long alignment, max_reg;
    int cache_remote, gives_remote_keys, pins_many, unpins_many;
    if (!PyArg_ParseTuple(args, "UIIKKIpppp", &name, &domain->reg_types, &domain->cache_types,
                          &alignment, &max_reg, &domain->exclusive_types, &cache_remote,
                          &gives_remote_keys, &pins_many, &unpins_many))
        return NULL;
    if (domain->name)
        Py_RETURN_NONE;
    /* The name is never released, so no other key can come to have its address. */
    Py_INCREF(name);
    PyUnicode_InternInPlace(&name);
    domain->name = name;
    domain->key = domain->exclusive_types ? name : (PyObject *)domain;
    domain->alignment = alignment;
    domain->max_reg = max_reg;
    domain->gives_remote_keys = (char)gives_remote_keys;
    domain->cache_remote = (char)cache_remote;
    domain->pins_many = (char)pins_many;
    domain->unpins_many = (char)unpins_many;
    Py_RETURN_NONE;
}

static PyObject *close_domain(md_domain *domain, PyObject *Py_UNUSED(args))
{
    domain->closed = true;
    if (domain->users)
        md_cache_stop_keeping(NULL, domain);
    md_shut_down_if_unused(domain);
    return md_finish_unpins() ? NULL : Py_NewRef(Py_None);
}

static void finalize(md_domain *domain)
{
    /* Do not shut down a domain whose attributes nobody has read, because its __init__ may have
     * failed. */
    domain->closed |= domain->name != NULL;
    md_shut_down_if_unused(domain);
}

/* Puts off `shutdown` until a matching call of `release`, and returns the domain. */
static PyObject *retain(md_domain *domain, PyObject *Py_UNUSED(args))
{
    domain->users++;
    return Py_NewRef((PyObject *)domain);
}

/* Ends one `retain`. */
static PyObject *release(md_domain *domain, PyObject *Py_UNUSED(args))
{
    domain->users--;
    md_shut_down_if_unused(domain);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"_md_configure", (PyCFunction)configure, METH_VARARGS, NULL},
    {"_md_retain", (PyCFunction)retain, METH_NOARGS, NULL},
    {"_md_release", (PyCFunction)release, METH_NOARGS, NULL},
    {"_md_close", (PyCFunction)close_domain, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_md_closed", T_BOOL, offsetof(md_domain, closed), READONLY, NULL},
    {0},
};

PyType_Spec md_domain_spec = MD_TYPE_SPEC(
    "ucx_md._native.core.Domain", md_domain, Py_TPFLAGS_BASETYPE, {Py_tp_new, new_domain},
    {Py_tp_finalize, finalize}, {Py_tp_dealloc, md_free_object}, {Py_tp_methods, methods},
    {Py_tp_members, members});
