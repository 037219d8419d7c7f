/* A view's owner: finding its range, and checking later that it still has that memory. */
#include "readers.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

bool md_lies_in(const md_view *view, uintptr_t base, uintptr_t length)
{
    return !view->length ||
           (base <= view->address && view->address + view->length <= base + length);
}

int md_raise_dangling(const md_view *view)
{
    PyObject *name = PyType_GetName(Py_TYPE(view->object));
    if (name)
        PyErr_Format(md_python.StaleError,
                     "this %U no longer has its memory: what it views was resized, freed or closed",
                     name);
    Py_XDECREF(name);
    return -1;
}

int md_call_for_size(PyObject *object, PyObject *method, uintptr_t *value)
{
    PyObject *answer = PyObject_CallMethodObjArgs(object, method, NULL);
    *value = answer ? PyLong_AsSize_t(answer) : (size_t)-1;
    Py_XDECREF(answer);
    return *value == (size_t)-1 && PyErr_Occurred() ? -1 : 0;
}

static int storage_range(PyObject *storage, uintptr_t *base, uintptr_t *length)
{
    return md_call_for_size(storage, md_names.data_ptr, base) ||
                   md_call_for_size(storage, md_names.nbytes, length)
               ? -1
               : 0;
}

bool md_inherit_owner(md_view *view, const md_view *previous, const PyObject *owner,
                      md_owner_check owner_check)
{
    if (!previous || previous->owner != owner || previous->owner_check != owner_check ||
        !md_lies_in(view, previous->base, previous->base_length))
        return false;
    view->base = previous->base;
    view->base_length = previous->base_length;
    view->owner_check = owner_check;
    return true;
}

/* The storage is the owner, and not the tensor, because the storage still has the memory after
 * `tensor.data = other`, and its range changes with `resize_`. */
int md_own_by_storage(md_view *view, PyObject *tensor, const md_view *previous)
{
    view->owner = PyObject_CallMethodObjArgs(tensor, md_names.untyped_storage, NULL);
    if (!view->owner)
        return -1;
    /* Reading the tensor's own address has ended any copy-on-write, which would move the memory. */
    if (view->traits & MD_IS_TENSOR && md_torch_place_of(view, &view->place)) {
        view->base = view->place.data;
        view->base_length = view->place.nbytes;
    } else if (md_inherit_owner(view, previous, view->owner, MD_CHECK_STORAGE)) {
        return 0;
    } else if (storage_range(view->owner, &view->base, &view->base_length)) {
        return -1;
    }
    view->owner_check = MD_CHECK_STORAGE;
    return md_lies_in(view, view->base, view->base_length) ? 0 : md_raise_dangling(view);
}

bool md_tensor_stays(const md_view *view)
{
    uintptr_t first;
    /* torch gives an empty tensor's address as 0, wherever it is in its storage. */
    return !(view->traits & MD_IS_TENSOR) ||
           (!md_call_for_size(view->object, md_names.data_ptr, &first) &&
            (first == view->first || !(first || view->length)));
}

int md_defer_to_python(void)
{
    if (md_interrupted())
        return -1;
    PyErr_Clear();
    return 1;
}

bool md_view_is_current(const md_view *view)
{
    uintptr_t base = 0, length = 0, page = (uintptr_t)getpagesize();
    Py_buffer export;
    switch (view->length ? view->owner_check : MD_CHECK_NOTHING) {
    case MD_CHECK_NOTHING: return md_cuda_stamp_holds(view->stamp);
    case MD_CHECK_SPAN:
        if (view->parent)
            return md_view_is_current((md_view *)view->parent);
        base = view->address & -page;
        return view->mem_type != MD_HOST ||
               !msync((void *)base, view->address + view->length - base, MS_ASYNC) ||
               errno != ENOMEM;
    case MD_CHECK_STORAGE:
        if (md_tensor_is_untouched(view))
            return true;
        if (storage_range(view->owner, &base, &length))
            length = 0;
        break;
    case MD_CHECK_BUFFER:
        if (PyMemoryView_Check(view->owner))
            return true;
        if (!PyObject_GetBuffer(view->owner, &export, PyBUF_STRIDES)) {
            base = (uintptr_t)export.buf;
            length = (uintptr_t)export.len;
            PyBuffer_Release(&export);
        }
    }
    /* An interrupt says nothing about the memory, so treat the view as current. */
    if (PyErr_Occurred()) {
        if (md_postpone_interrupt(false))
            return true;
        PyErr_Clear();
    }
    return base == view->base && length == view->base_length;
}
