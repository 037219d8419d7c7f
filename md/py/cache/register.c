/* Turns the arguments of `register` into a registration that is open in each of its domains. */
#include "registration.h"

#include <stdlib.h>

md_cache *md_cache_new(uint64_t max_regions, uint64_t max_bytes)
{
    md_cache *cache = PyMem_Malloc(sizeof *cache);
    if (!cache)
        return (md_cache *)PyErr_NoMemory();
    md_cache_init(cache, max_regions, max_bytes);
    return cache;
}

int md_context_forget_defaults(md_context *context)
{
    for (int i = 0; i < MD_MAX_TYPES; i++)
        Py_CLEAR(context->defaults[i]);
    return 0;
}

md_cache *md_context_own_cache(md_context *context)
{
    if (!context->cache)
        return (md_cache *)PyErr_Format(md_python.InvalidParamError,
                                        "the context was not initialised");
    if (context->generation != md_generation) {
        md_cache *cache = md_cache_new(context->cache->max_regions, context->cache->max_bytes);
        if (!cache)
            return NULL;
        context->cache = cache;
        context->generation = md_generation;
        md_context_forget_defaults(context);
    }
    return context->cache;
}

static md_cache *cache_if_open(md_context *context)
{
    if (context->closed)
        return (md_cache *)PyErr_Format(md_python.InvalidParamError, "the context is closed");
    return md_context_own_cache(context);
}

/* Resolves one name or domain, alone or in a list, without calling Python. Returns a borrowed
 * reference, or NULL without an error if Python must resolve it. */
static PyObject *single_domain(PyObject *domains)
{
    if (PyList_CheckExact(domains) && PyList_Size(domains) == 1)
        domains = PyList_GetItem(domains, 0);
    else if (PyTuple_CheckExact(domains) && PyTuple_Size(domains) == 1)
        domains = PyTuple_GetItem(domains, 0);
    if (PyUnicode_CheckExact(domains)) {
        /* This is None until a domain is opened. PyDict_GetItem finds nothing in None. */
        PyObject *by_name = PyObject_GetAttr(md_python.open_domains, md_names.existing);
        domains = by_name ? PyDict_GetItem(by_name, domains) : NULL;
        Py_XDECREF(by_name);
        return domains;
    }
    bool is_domain = PyObject_TypeCheck(domains, md_domain_type);
    return is_domain && ((md_domain *)domains)->name ? domains : NULL;
}

/* Returns a new tuple of the configured domains that `domains` stands for, or NULL with an
 * error. */
static PyObject *resolve(md_context *context, PyObject *domains, int mem_type)
{
    PyObject *defaults = domains == Py_None ? context->defaults[mem_type] : NULL;
    /* Reuse the defaults, unless their domain is closed. That matters for a plugin's memory type,
     * whose default is whichever instance detected it. */
    if (defaults && (mem_type <= MD_CUDA_MANAGED || !PyTuple_Size(defaults) ||
                     !((md_domain *)PyTuple_GetItem(defaults, 0))->closed))
        return Py_NewRef(defaults);
    if (defaults)
        Py_CLEAR(context->defaults[mem_type]);
    PyObject *single = domains == Py_None ? NULL : single_domain(domains);
    if (single)
        return PyTuple_Pack(1, single);
    PyObject *found = PyObject_CallMethod((PyObject *)context, "_resolve", "OO", domains,
                                          PyTuple_GetItem(md_python.memory_types, mem_type));
    for (Py_ssize_t i = 0; found && i < PyTuple_Size(found); i++) {
        PyObject *domain = PyTuple_GetItem(found, i);
        if (!single_domain(domain)) {
            PyErr_Format(PyExc_TypeError, "%R must not override MemoryDomain.attr", domain);
            Py_CLEAR(found);
        }
    }
    if (found && domains == Py_None && !context->defaults[mem_type])
        context->defaults[mem_type] = Py_NewRef(found);
    return found;
}

static int register_type(md_registration *reg, PyObject *asked, md_view *const *views,
                         Py_ssize_t count)
{
    PyObject *domains = resolve(reg->context, asked, count ? views[0]->mem_type : MD_HOST);
    if (!domains)
        return -1;
    int status = 0;
    for (Py_ssize_t i = 0; !status && count && views[0]->length && i < PyTuple_Size(domains); i++) {
        /* Look the cache up for each domain, because the previous domain's hook may have closed
         * the context, or forked. */
        md_cache *cache = cache_if_open(reg->context);
        md_domain *domain = (md_domain *)PyTuple_GetItem(domains, i);
        status = cache ? md_acquire(reg, cache, domain, views, count) : -1;
    }
    PyObject *before = reg->domains;
    PyObject *all = status   ? NULL
                    : before ? PySequence_Concat(before, domains)
                             : Py_NewRef(domains);
    Py_DECREF(domains);
    if (!all)
        return -1;
    reg->domains = all;
    Py_XDECREF(before);
    return 0;
}

static int by_type_and_address(const void *left, const void *right)
{
    const md_view *a = *(md_view *const *)left, *b = *(md_view *const *)right;
    if (a->mem_type != b->mem_type)
        return a->mem_type - b->mem_type;
    return (a->address > b->address) - (a->address < b->address);
}

static int register_by_type(md_registration *reg, PyObject *domains, PyObject *all)
{
    Py_ssize_t count = 0, size = PyTuple_Size(all);
    md_view **views = PyMem_Malloc((size_t)size * sizeof *views);
    if (!views)
        return MD_NO_MEMORY_ERROR;
    bool sorted = true;
    for (Py_ssize_t i = 0; i < size; i++) {
        views[count] = (md_view *)PyTuple_GetItem(all, i);
        if (views[count]->length && count++)
            sorted &= by_type_and_address(&views[count - 2], &views[count - 1]) <= 0;
    }
    if (!sorted)
        qsort(views, (size_t)count, sizeof *views, by_type_and_address);
    int status = count ? 0 : register_type(reg, domains, views, 0);
    for (Py_ssize_t first = 0, last = 0; first < count && !status; first = last) {
        while (last < count && views[last]->mem_type == views[first]->mem_type)
            last++;
        status = register_type(reg, domains, views + first, last - first);
    }
    PyMem_Free(views);
    return status;
}

static int register_in_domains(md_registration *reg, PyObject *domains)
{
    if (!reg->views || reg->generation != md_generation)
        return MD_FAIL(md_python.InvalidParamError, "the registration is closed");
    PyObject *views = Py_NewRef(reg->views);
    md_view *only = PyTuple_Size(views) == 1 ? (md_view *)PyTuple_GetItem(views, 0) : NULL;
    int status =
        only ? register_type(reg, domains, &only, 1) : register_by_type(reg, domains, views);
    Py_DECREF(views);
    return status;
}

static int parse_access(PyObject *access, unsigned *bits)
{
    enum { REMOTE_READ = 4 };
    *bits = 0;
    if (access == Py_None)
        return 0;
    PyObject *value = Py_IS_TYPE(access, (PyTypeObject *)md_python.Access)
                          ? PyObject_GetAttr(access, md_names._value_) : NULL;
    *bits = value ? (unsigned)PyLong_AsLong(value) : 0;
    Py_XDECREF(value);
    *bits |= (*bits & MD_IMPLIES_WRITE ? MD_WRITE : 0) | (*bits & REMOTE_READ ? MD_READ : 0);
    if (!*bits)
        PyErr_Format(md_python.InvalidParamError,
                     "access=%R: use one or more ucx_md.Access flags, or None", access);
    return *bits ? 0 : -1;
}

static int parse_extent(PyObject *extent, md_extent *parsed)
{
    static const char *const words[] = {"auto", "owner", "exact"};
    for (*parsed = MD_AUTO; PyUnicode_Check(extent) && *parsed <= MD_EXACT; ++*parsed)
        if (!PyUnicode_CompareWithASCIIString(extent, words[*parsed]))
            return 0;
    return MD_FAIL(md_python.InvalidParamError, "extent=%R: use \"auto\", \"owner\" or \"exact\"",
                   extent);
}

static PyObject *inspect_all(PyObject *buffers)
{
    Py_ssize_t count = PyTuple_Size(buffers);
    PyObject *views = count < 0 ? NULL : PyTuple_New(count);
    md_view *view = NULL;
    for (Py_ssize_t i = 0; views && i < count; i++) {
        view = md_inspect(PyTuple_GetItem(buffers, i), view);
        if (!view || PyTuple_SetItem(views, i, (PyObject *)view))
            Py_CLEAR(views);
    }
    return views;
}

/* A domain that the user made detects memory only once its attributes have been read. */
static int load_attributes(PyObject *domain)
{
    if (!PyObject_TypeCheck(domain, md_domain_type) || ((md_domain *)domain)->name)
        return 0;
    Py_INCREF(domain);
    int status = md_status_of(PyObject_GetAttrString(domain, "attr"));
    Py_DECREF(domain);
    return status;
}

static int load_all_attributes(PyObject *domains)
{
    bool is_list = PyList_CheckExact(domains);
    if (!is_list && !PyTuple_CheckExact(domains))
        return load_attributes(domains);
    for (Py_ssize_t i = 0; i < Py_SIZE(domains); i++)
        if (load_attributes(is_list ? PyList_GetItem(domains, i) : PyTuple_GetItem(domains, i)))
            return -1;
    return 0;
}

/* Warns if remote rights were asked for, but no peer could ever use them. Returns 0 or -1. */
static int check_remote_rights(md_registration *reg)
{
    Py_ssize_t count = reg->access & MD_REMOTE && !reg->private ? PyTuple_Size(reg->domains) : 0;
    for (Py_ssize_t i = 0; i < count; i++)
        if (((md_domain *)PyTuple_GetItem(reg->domains, i))->gives_remote_keys)
            return 0;
    return count ? md_status_of(PyObject_CallFunction(md_python.no_remote_key, "(O)", reg)) : 0;
}

/* The arguments are a buffer or a tuple of buffers, the domains, the access and the extent. */
static PyObject *make_registration(md_context *context, PyObject *const *args, Py_ssize_t count,
                                   PyObject *type, bool private)
{
    unsigned access;
    md_extent extent;
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "expected 4 arguments");
    if (!cache_if_open(context) || parse_access(args[2], &access) ||
        parse_extent(args[3], &extent) || (args[1] != Py_None && load_all_attributes(args[1])))
        return NULL;
    bool many = type == md_python.RegistrationSet;
    md_view *view = many ? NULL : md_inspect(args[0], NULL);
    PyObject *views = many ? inspect_all(args[0]) : view ? PyTuple_Pack(1, view) : NULL;
    Py_XDECREF((PyObject *)view);
    md_registration *reg = views ? md_registration_new((PyTypeObject *)type, context, views) : NULL;
    if (!reg)
        return NULL;
    reg->access = access;
    reg->extent = extent;
    reg->private = private;
    if (view) {
        reg->address = view->address;
        reg->length = view->length;
        reg->mem_type = view->mem_type;
        reg->device = view->device;
    }
    if (!register_in_domains(reg, args[1]) && !check_remote_rights(reg) &&
        !md_progress_ensure_running())
        return (PyObject *)reg;
    md_raised raised = md_set_aside();
    md_registration_close(reg);
    Py_DECREF((PyObject *)reg);
    md_raise_again(raised);
    return NULL;
}

PyObject *md_register_one(md_context *context, PyObject *const *args, Py_ssize_t count)
{
    return make_registration(context, args, count, md_python.Registration, false);
}

PyObject *md_register_private(md_context *context, PyObject *const *args, Py_ssize_t count)
{
    return make_registration(context, args, count, md_python.Registration, true);
}

PyObject *md_register_many(md_context *context, PyObject *const *args, Py_ssize_t count)
{
    return make_registration(context, args, count, md_python.RegistrationSet, false);
}

PyObject *md_add_domains(md_context *Py_UNUSED(context), PyObject *args)
{
    md_registration *reg;
    PyObject *domains;
    if (!PyArg_ParseTuple(args, "O!O", md_registration_type, &reg, &domains))
        return NULL;
    return register_in_domains(reg, domains) ? NULL : Py_NewRef(Py_None);
}
