/* The module `ucx_md._native.core`. It shares a file with cffi's `ucx_md._native.api`, and so its state. */
#include "py/memory/buffer.h"
#include "py/cache/registration.h"

#include "copy/copy.h"

/* Another thread may have been anywhere, so nothing of the parent's is touched again. */
static void after_fork(void)
{
    md_generation++;
    md_cache_reset();
    md_watcher_after_fork();
    md_cuda_after_fork();
    md_workers_after_fork();
    md_registrations_after_fork();
    md_in_flight_after_fork();
    md_progress_after_fork();
}

PyMODINIT_FUNC PyInit_core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ucx_md._native.core", .m_size = -1};
    static int (*const parts[])(PyObject *) = {
        md_view_init,    md_inspect_init, md_domain_init, md_evict_init, md_context_init,
        md_registration_init,  md_progress_init, md_scope_init,  md_buffer_init, md_pool_init,
        md_indices_init, md_in_flight_init, md_runtime_init, md_block_init, md_undo_init,
    };
    if (md_names.base)
        return PyErr_Format(PyExc_ImportError, "ucx_md can be loaded only once in a process");
    md_cache_reset();
    pthread_atfork(NULL, NULL, after_fork);
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < MD_LENGTH(parts); i++)
        if (parts[i](module))
            Py_CLEAR(module);
    return module;
}
