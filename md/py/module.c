/* Creates the module `ucx_md._native.core`. It is in the same shared object as cffi's
 * `ucx_md._native.api`, so the two share all state. */
#include "py/memory/buffer.h"
#include "py/copy/front.h"

#include "copy/host.h"
#include "memory/withheld.h"

/* Resets all state in a forked child. Another thread of the parent may have been halfway through a
 * change, so the child never touches the parent's structures again. */
static void after_fork(void)
{
    md_generation++;
    md_cache_reset();
    md_watcher_after_fork();
    md_cuda_after_fork();
    md_workers_after_fork();
    md_registrations_after_fork();
    md_forks_after_fork();
    md_in_flight_after_fork();
    md_transfers_after_fork();
    md_progress_after_fork();
}

/* Each of these tables is defined in the file of the same name, and used only here. */
extern PyMethodDef md_runtime_functions[], md_inspect_functions[], md_evict_functions[],
    md_progress_functions[], md_copy_functions[], md_fork_hook_functions[], md_forks_functions[];
extern PyType_Spec md_undo_spec, md_scope_spec, md_block_spec, md_buffer_spec, md_pool_spec,
    md_view_spec, md_domain_spec, md_registration_spec, md_in_flight_spec, md_context_spec,
    md_pairs_spec, md_transfer_spec;

/* Creates a type and adds it to the module. Returns the type, which lives for good, or NULL. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

/* Adds every function and type to the module. Returns false with an error if that fails. */
static bool fill(PyObject *module)
{
    PyMethodDef *functions[] = {md_runtime_functions,  md_inspect_functions, md_evict_functions,
                                md_progress_functions, md_copy_functions,    md_fork_hook_functions,
                                md_forks_functions};
    for (size_t i = 0; i < MD_LENGTH(functions); i++)
        if (PyModule_AddFunctions(module, functions[i]))
            return false;
#define INTERN(name)                                                                               \
    if (!(md_names.name = PyUnicode_InternFromString(#name)))                                      \
        return false;
    MD_NAMES(INTERN)
    return (md_view_type = add_type(module, &md_view_spec)) &&
           (md_block_type = add_type(module, &md_block_spec)) &&
           (md_buffer_type = add_type(module, &md_buffer_spec)) &&
           (md_domain_type = add_type(module, &md_domain_spec)) &&
           (md_registration_type = add_type(module, &md_registration_spec)) &&
           add_type(module, &md_undo_spec) && add_type(module, &md_scope_spec) &&
           add_type(module, &md_pool_spec) &&
           (md_in_flight_type = add_type(module, &md_in_flight_spec)) &&
           (md_pairs_type = add_type(module, &md_pairs_spec)) &&
           add_type(module, &md_transfer_spec) && add_type(module, &md_context_spec);
}

PyMODINIT_FUNC PyInit_core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ucx_md._native.core",
                                     .m_size = -1};
    if (md_status_of(md_require_main_interpreter(NULL, NULL)))
        return NULL;
    if (md_names.base)
        return PyErr_Format(PyExc_ImportError, "ucx_md can be loaded only once in a process");
    md_cache_reset();
    md_withheld_set_up();
    pthread_atfork(NULL, NULL, after_fork);
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
