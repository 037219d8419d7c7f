/* What all of the CPython glue shares. Everything in md/py runs with the GIL held. */
#pragma once

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* free-threaded Python does not have this limited API */
#define Py_LIMITED_API 0x030b0000
#endif

#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

/* Newer headers assume that None is immortal. It is not on Python 3.11, which may load this
 * build. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#define MD_LENGTH(array) (sizeof(array) / sizeof *(array))

/* MemoryType, by its position. Plugins define more, up to the bits of a domain's mask of types. */
enum { MD_HOST, MD_CUDA, MD_CUDA_MANAGED, MD_ROCM, MD_ZE_DEVICE = 7, MD_MAX_TYPES = 32 };

/* Every function, class and object of the package that C uses. The class Callbacks in
 * ucx_md/_native/callbacks.py describes the entries, and ucx_md/_api.py fills them in. */
#define MD_CALLBACKS(F)                                                                        \
    F(memory_types) F(Access) F(InvalidParamError) F(OutOfMemoryError) F(StaleError)           \
    F(UnsupportedError) F(log) F(check_cuda) F(open_domains) F(buffer_id) F(kind_of)           \
    F(inspect_slowly) F(element_type) F(named_stream) F(Registration) F(RegistrationSet)       \
    F(Span) F(start_watcher) F(start_progress) F(cannot_register) F(base_too_large)            \
    F(too_few_rights) F(nested) F(overflows) F(copies_file) F(dlpack_type) F(passes_handler)   \
    F(Region) F(no_remote_key) F(prefault) F(access_flags) F(defer) F(Transfer)                \
    F(start_copies) F(stream_of) F(prepare_indices) F(check_rows) F(warn_of_values)            \
    F(check_copy) F(allow_memory) F(plugin_copier)

/* Attribute names that are read often enough to be worth interning. */
#define MD_NAMES(F)                                                                            \
    F(base) F(obj) F(dtype) F(hasobject) F(untyped_storage) F(data_ptr) F(nbytes) F(resizable) \
    F(pin) F(pin_many) F(unpin) F(unpin_many) F(shutdown) F(_value_) F(existing) F(address)    \
    F(length) F(owner) F(mem_type) F(device) F(cuda_stream) F(copy)

#define MD_OBJECT_MEMBER(name) PyObject *name;
extern struct md_python { MD_CALLBACKS(MD_OBJECT_MEMBER) } md_python;
extern struct md_names { MD_NAMES(MD_OBJECT_MEMBER) } md_names;

/* Grows by one in each forked child, before any Python code runs there. */
extern unsigned md_generation;

/* The initialiser of a PyType_Spec. The last arguments are the type's slots. */
#define MD_TYPE_SPEC(name, type, flags, ...)                                                       \
    {name, sizeof(type), 0, flags, (PyType_Slot[]){__VA_ARGS__, {0}}}

/* Raises an exception as PyErr_Format does, and gives -1. */
#define MD_FAIL(...) (PyErr_Format(__VA_ARGS__), -1)
/* Raises MemoryError, and gives -1. */
#define MD_NO_MEMORY_ERROR (PyErr_NoMemory(), -1)

/* Returns None, or NULL with an ImportError in a subinterpreter. */
PyObject *md_require_main_interpreter(PyObject *module, PyObject *args);

/* Drops the result of a call. Returns 0, or -1 if the call failed. */
int md_status_of(PyObject *result);

/* Frees an instance of a heap type and drops its reference to the type. */
void md_free_object(PyObject *self);

/* An exception that is put aside while other Python code runs. */
typedef struct {
    PyObject *type, *value, *traceback;
} md_raised;

/* Clears the current exception, if there is one, and returns it. */
md_raised md_set_aside(void);
/* Whether the current exception is an interrupt: one that a signal handler raised, whatever its
 * class, or one that is no Exception. Ask this before clearing an exception of Python code. */
bool md_interrupted(void);
/* If the current exception is an interrupt, clears it, has the interpreter raise it again soon, and
 * returns true. With `until_return`, that waits until Python's current call of C returns. */
bool md_postpone_interrupt(bool until_return);
/* Moves the current exception to `first`, or drops it if `first` has one already. An interrupt is
 * not dropped: it takes the place of an ordinary exception. */
void md_keep_first(md_raised *first);
/* Raises an exception that was set aside, in place of any later one but an interrupt. Returns -1 if
 * an exception is now set, and otherwise 0. */
int md_raise_again(md_raised raised);

/* Evaluates `call` where nothing can be raised, as in a finalizer. If it gives nonzero, an
 * interrupt is postponed, and another exception is printed as one of `object`. An exception that
 * was already set stays set. */
#define MD_RUN_UNRAISABLE(call, object)                                                            \
    do {                                                                                           \
        md_raised pending = md_set_aside();                                                        \
        if ((call) && !md_postpone_interrupt(false))                                               \
            PyErr_WriteUnraisable(object);                                                         \
        md_raise_again(pending);                                                                   \
    } while (0)

/* Sleeps a moment without the GIL. Returns -1 if a signal handler raised. */
int md_pause(void);

/* Calls `function` with `argument`, or with none if that is NULL, so that no interrupt can skip it.
 * It is called again if a signal stopped it before its first line, and if it is `repeatable`, also
 * if it was stopped later. The first exception that led to a repeat, or that was an interrupt, goes
 * to `interrupt`. Returns 0, or -1 with an error if the function failed by itself. */
int md_run_undo(PyObject *function, PyObject *argument, bool repeatable, md_raised *interrupt);
