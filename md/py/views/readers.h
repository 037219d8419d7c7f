/* What the readers of the protocols share. */
#pragma once

#include "view.h"

bool md_lies_in(const md_view *view, uintptr_t base, uintptr_t length);
/* Raises StaleError for a view whose owner no longer has its memory, and returns -1. */
int md_raise_dangling(const md_view *view);
int md_call_for_size(PyObject *object, PyObject *method, uintptr_t *value);
bool md_inherit_owner(md_view *view, const md_view *previous, const PyObject *owner, md_owner_check owner_check);
int md_own_by_storage(md_view *view, PyObject *tensor, const md_view *previous);

/* Each of these returns 0, or -1 with an error, or 1 to leave the object to Python. The first
 * turns an ordinary exception into 1, so that Python can explain it. */
int md_defer_to_python(void);
int md_read_dlpack(md_view *view, const dl_tensor *tensor);
int md_read_tensor(md_view *view, const dl_exchange *exchange, const md_view *previous);
int md_read_exporter(md_view *view, known_type type, const md_view *previous);
