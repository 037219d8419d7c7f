/* What a call asks before it touches a view's bytes: whether they are there, whether they may be
 * written, and which stream may still be writing them. */
#include "cuda/driver.h"
#include "readers.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Has the kernel read the word at an address, or atomically write it back unchanged, and so tells
 * whether the CPU can. This is quick on every kernel, which asking for the mapping is not. */
static bool cpu_can_reach(uintptr_t address, bool write)
{
    uint32_t unused = 0, *word = (uint32_t *)(address & -sizeof *word);
    long status = write ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                                  FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 1))
                        : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &unused, 0);
    return status >= 0 || errno != EFAULT;
}

PyObject *md_is_readable(PyObject *Py_UNUSED(module), PyObject *number)
{
    uintptr_t address = PyLong_AsSize_t(number);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(cpu_can_reach(address, false));
}

bool md_view_borrows(const md_view *view)
{
    return view->owner_check == MD_CHECK_STORAGE ? !md_torch_allocated(view->owner)
                                                 : view->traits & MD_BORROWS;
}

/* torch's shared memory has no allocator either, but unlike borrowed memory it is resizable. */
static bool is_resizable(const md_view *view)
{
    uintptr_t resizable = 0;
    if (view->owner_check != MD_CHECK_STORAGE ||
        !md_call_for_size(view->owner, md_names.resizable, &resizable))
        return resizable;
    if (!md_postpone_interrupt(false))
        PyErr_Clear();
    return false;
}

static bool is_writable(const md_view *view)
{
    if (view->readonly)
        return false;
    if (view->parent)
        return is_writable((md_view *)view->parent);
    return view->mem_type != MD_HOST || !md_view_borrows(view) || is_resizable(view) ||
           cpu_can_reach(view->address, true);
}

int md_view_check_writable(const md_view *view, const char *operation)
{
    if (!view->length || is_writable(view))
        return 0;
    PyObject *name = PyType_GetName(Py_TYPE(view->object));
    if (name)
        PyErr_Format(md_python.InvalidParamError, "%s: the destination, a %U, is read-only%s",
                     operation, name,
                     view->readonly ? ""
                                    : ": its memory is mapped without the right to write; map a "
                                      "file with mmap_mode=\"r+\" or \"c\", or write to a copy");
    Py_XDECREF(name);
    return -1;
}

int md_view_check_mapped(const md_view *view, const char *operation, md_pointer *last)
{
    if ((view->mem_type != MD_CUDA && view->mem_type != MD_CUDA_MANAGED) || !md_cuda_running())
        return 0;
    for (uintptr_t at = view->address; at < view->address + view->length; at = last->end) {
        /* A driver that fails here fails the copy too, which then reports it. */
        if ((at < last->start || at >= last->end) && md_cuda_pointer(at, last))
            return 0;
        /* Some GPUs can use the host's pageable memory, which the driver does not know. */
        if (!last->known)
            return cpu_can_reach(at, false)
                       ? 0
                       : MD_FAIL(md_python.StaleError,
                                 "%s: no GPU memory is mapped at %p, in a buffer of %zu bytes at "
                                 "%p: it was freed or unmapped; if its engine sleeps, wake it first",
                                 operation, (void *)at, view->length, (void *)view->address);
    }
    return 0;
}

int md_view_stream(const md_view *view, uintptr_t *stream)
{
    *stream = view->stream;
    if (view->has_stream)
        return 1;
    if (view->parent)
        return md_view_stream((md_view *)view->parent, stream);
    if (view->traits & MD_MAY_NAME_STREAM) {
        PyObject *found = PyObject_CallFunctionObjArgs(md_python.named_stream, view->object, NULL);
        int named = found && found != Py_None;
        *stream = named ? PyLong_AsSize_t(found) : 0;
        Py_XDECREF(found);
        return PyErr_Occurred() ? -1 : named;
    }
    if (view->owner_check != MD_CHECK_STORAGE || view->mem_type == MD_HOST)
        return 0;
    /* A torch tensor does not name a stream. Its work is on torch's current one. */
    known_type type;
    void *current = NULL;
    if (md_classify(view->object, &type))
        return -1;
    if (type.kind != TENSOR || (view->mem_type != MD_CUDA && view->mem_type != MD_ROCM))
        return 0;
    if (type.exchange->current_stream(view->mem_type == MD_CUDA ? DL_CUDA : DL_ROCM, view->device,
                                      &current))
        return -1;
    *stream = (uintptr_t)current;
    return 1;
}
