/* Allocates and frees regions, and counts them as users of their cache and their domain. */
#include "region.h"

void md_shut_down_if_unused(md_domain *domain)
{
    if (!domain->closed || domain->users || domain->shut_down ||
        domain->generation != md_generation || !Py_IsInitialized())
        return;
    domain->shut_down = true;
    PyObject *self = (PyObject *)domain;
    MD_RUN_UNRAISABLE(md_status_of(PyObject_CallMethodObjArgs(self, md_names.shutdown, NULL)),
                      self);
}

md_region *md_region_new(md_domain *domain, md_cache *cache)
{
    md_region *region = PyMem_Calloc(1, sizeof *region);
    if (!region)
        return (md_region *)PyErr_NoMemory();
    region->domain = Py_NewRef((PyObject *)domain);
    domain->users++;
    (region->cache = cache)->users++;
    return region;
}

void md_cache_drop(md_cache *cache)
{
    if (!--cache->users)
        PyMem_Free(cache);
}

void md_region_free(md_region *region)
{
    md_raised raised = md_set_aside();
    md_region was = *region;
    PyMem_Free(region);
    md_cache_drop(was.cache);
    md_free_ids(was.ids);
    Py_XDECREF((PyObject *)was.object);
    Py_XDECREF((PyObject *)was.handle);
    ((md_domain *)was.domain)->users--;
    md_shut_down_if_unused(was.domain);
    Py_DECREF((PyObject *)was.domain);
    md_raise_again(raised);
}
