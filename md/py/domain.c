/* Domain, the base of MemoryDomain: the attributes that a hit reads, and when to shut down. */
#include "core.h"

PyTypeObject *md_domain_type;

static void shut_down_if_unused(md_domain *domain)
{
    if (!domain->closed || domain->users || domain->shut_down ||
        domain->generation != md_generation || !Py_IsInitialized())
        return;
    domain->shut_down = true;
    md_raised raised = md_set_aside();
    PyObject *result = PyObject_CallMethodObjArgs((PyObject *)domain, md_names.shutdown, NULL);
    if (!result)
        PyErr_WriteUnraisable((PyObject *)domain);
    Py_XDECREF(result);
    md_raise_again(raised);
}

void md_domain_retain(md_domain *domain)
{
    Py_INCREF((PyObject *)domain);
    domain->users++;
}

void md_domain_release(md_domain *domain)
{
    domain->users--;
    shut_down_if_unused(domain);
    Py_DECREF((PyObject *)domain);
}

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
    int exclusive, cache_remote, pins_many, unpins_many;
    if (!PyArg_ParseTuple(args, "UIIKKpppp", &name, &domain->reg_types, &domain->cache_types,
                          &alignment, &max_reg, &exclusive, &cache_remote, &pins_many,
                          &unpins_many))
        return NULL;
    if (domain->name)
        Py_RETURN_NONE;
    /* The name is never released, so no other key can come to have its address. */
    Py_INCREF(name);
    PyUnicode_InternInPlace(&name);
    domain->name = name;
    domain->key = exclusive ? name : (PyObject *)domain;
    domain->alignment = alignment;
    domain->max_reg = max_reg;
    domain->exclusive = (char)exclusive;
    domain->cache_remote = (char)cache_remote;
    domain->pins_many = (char)pins_many;
    domain->unpins_many = (char)unpins_many;
    Py_RETURN_NONE;
}

static PyObject *close_domain(md_domain *domain, PyObject *Py_UNUSED(args))
{
    domain->closed = true;
    if (domain->users)
        md_cache_retire(NULL, domain);
    shut_down_if_unused(domain);
    return md_finish_unpins() ? NULL : Py_NewRef(Py_None);
}

static void finalize(md_domain *domain)
{
    /* One whose attributes nobody has read may be what a failed __init__ left. */
    domain->closed |= domain->name != NULL;
    shut_down_if_unused(domain);
}

typedef struct {
    PyObject_HEAD
    md_domain *domain;
} lease;

static PyObject *new_lease(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    md_domain *domain;
    if (!PyArg_ParseTuple(args, "O!", md_domain_type, &domain))
        return NULL;
    lease *self = (lease *)PyType_GenericAlloc(type, 0);
    if (self)
        md_domain_retain(self->domain = domain);
    return (PyObject *)self;
}

static PyObject *close_lease(lease *self, PyObject *Py_UNUSED(args))
{
    md_domain *domain = self->domain;
    self->domain = NULL;
    if (domain)
        md_domain_release(domain);
    Py_RETURN_NONE;
}

static void dealloc_lease(lease *self)
{
    Py_DECREF(close_lease(self, NULL));
    md_free_object((PyObject *)self);
}

int md_domain_init(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"_md_configure", (PyCFunction)configure, METH_VARARGS, NULL},
        {"_md_close", (PyCFunction)close_domain, METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"_md_closed", T_BOOL, offsetof(md_domain, closed), READONLY, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, new_domain},  {Py_tp_finalize, finalize}, {Py_tp_dealloc, md_free_object},
        {Py_tp_methods, methods}, {Py_tp_members, members},   {0},
    };
    static PyType_Spec spec = {"ucx_md._core.Domain", sizeof(md_domain), 0, Py_TPFLAGS_BASETYPE,
                               slots};
    static PyMethodDef lease_methods[] = {
        {"close", (PyCFunction)close_lease, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot lease_slots[] = {
        {Py_tp_new, new_lease}, {Py_tp_dealloc, dealloc_lease}, {Py_tp_methods, lease_methods}, {0},
    };
    static PyType_Spec lease_spec = {"ucx_md._core.Lease", sizeof(lease), 0, 0, lease_slots};
    md_domain_type = md_add_type(module, &spec);
    return md_domain_type && md_add_type(module, &lease_spec) ? 0 : -1;
}
