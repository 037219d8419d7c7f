/* What the native Python types share. Everything here runs with the GIL held. */
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <structmember.h>

/* Newer headers take None for immortal. On 3.11, which may load this build, it is not. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* MemoryType, by its position. */
enum { MD_HOST, MD_CUDA, MD_CUDA_MANAGED, MD_TYPE_COUNT = 11 };

/* From the package, set as the module is loaded. */
extern PyObject *md_mem_types; /* a tuple of every MemoryType */
extern PyObject *md_invalid_param_error, *md_out_of_memory_error;

/* Grows by one in each forked child, before any Python code runs there. */
extern unsigned md_generation;

/* Creates a type and adds it to the module. Returns a borrowed reference, or NULL. */
PyTypeObject *md_add_type(PyObject *module, PyType_Spec *spec);

/* Frees an instance of a heap type and drops its reference to the type. */
void md_free_object(PyObject *self);

/* A Buffer's memory, as `inspect` takes it. */
typedef struct {
    PyObject *keeper;        /* borrowed; the memory lives while this does */
    uintptr_t first;         /* element 0 */
    uintptr_t base, base_length; /* the block or allocation that `keeper` stands for */
    int mem_type, device;    /* device is -1 for host memory */
    bool readonly;
    int ndim;
    const int64_t *shape, *strides; /* strides in bytes */
    int64_t itemsize;
    int dtype_code, dtype_bits; /* DLPack's */
} md_buffer_info;

/* Returns 1 for a Buffer, 0 for anything else, and -1 with an error for a closed Buffer. */
int md_buffer_describe(PyObject *object, md_buffer_info *info);

/* Each adds its types and functions to the module; 0 or -1. */
int md_buffer_init(PyObject *module);
int md_pool_init(PyObject *module);
