/* What the readers of the protocols share. */
#pragma once

#include "view.h"

/* Whether a view's bytes lie within a range. An empty view always does. */
bool md_lies_in(const md_view *view, uintptr_t base, uintptr_t length);
/* Raises StaleError for a view whose owner no longer has its memory, and returns -1. */
int md_raise_dangling(const md_view *view);
/* Calls a method that takes no arguments and returns an address or a size. Returns 0 or -1. */
int md_call_for_size(PyObject *object, PyObject *method, uintptr_t *value);
/* Copies the owner's range from `previous` if that view has the same owner and check, and the range
 * contains this view. Returns whether it did, which saves asking the owner again. */
bool md_inherit_owner(md_view *view, const md_view *previous, const PyObject *owner,
                      md_owner_check owner_check);
/* Makes a torch tensor's storage the view's owner. Returns 0, or -1 with an error. */
int md_own_by_storage(md_view *view, PyObject *tensor, const md_view *previous);

/* Whether a tensor of kind TENSOR is lazily negated or conjugated. */
bool md_torch_is_lazy(const PyObject *tensor);
/* Whether a storage is known to have its memory from one of torch's allocators. */
bool md_torch_allocated(PyObject *storage);
/* Reads the place of a view of a tensor whose owner is set. Returns false if that cannot be done.
 */
bool md_torch_place_of(const md_view *view, md_torch_place *place);
/* Implements `core.is_readable`. */
PyObject *md_is_readable(PyObject *module, PyObject *address);

/* Clears an ordinary exception and returns 1, which leaves the object to Python, where the problem
 * can be explained. Returns -1 for an interrupt. */
int md_defer_to_python(void);
/* Fills a view from DLPack's description of a tensor. Returns 0, or -1 with an error. */
int md_read_dlpack(md_view *view, const dl_tensor *tensor);
/* Reads a torch tensor. Returns 0, -1 with an error, or 1 to leave the object to Python. */
int md_read_tensor(md_view *view, const dl_exchange *exchange, const md_view *previous);
/* Reads the buffer protocol. Returns 0, -1 with an error, or 1 to leave the object to Python. */
int md_read_exporter(md_view *view, known_type type, const md_view *previous);
