/* Lending a Buffer's memory to other libraries: the buffer protocol and DLPack capsules. */
#include "buffer.h"
#include "py/base/dlpack.h"

#include <stdlib.h>

/* The struct module's format. A type that has none passes as unsigned integers of its size. */
static char *format_of(const md_buffer *self)
{
    static char *const formats[][5] = {
        [DL_INT] = {"b", "h", "i", "l"},
        [DL_UINT] = {"B", "H", "I", "L"},
        [DL_FLOAT] = {NULL, "e", "f", "d"},
        [DL_COMPLEX] = {[3] = "Zf", "Zd"},
        [DL_BOOL] = {"?"},
    };
    int size = __builtin_ctz(self->bits / 8);
    char *format = self->code <= DL_BOOL ? formats[self->code][size] : NULL;
    return format ? format : formats[DL_UINT][size];
}

static bool asks(int flags, int request) { return (flags & request) == request; }

static const char *refusal(const md_buffer *self, int flags)
{
    if (self->mem_type != MD_HOST && self->mem_type != MD_CUDA_MANAGED)
        return "the CPU cannot reach this Buffer's memory; use DLPack, or ucx_md.copy()";
    if (self->readonly && asks(flags, PyBUF_WRITABLE))
        return "the Buffer is read-only";
    bool c = md_buffer_contiguous(self, false), fortran = md_buffer_contiguous(self, true);
    if ((!c && (asks(flags, PyBUF_C_CONTIGUOUS) || !asks(flags, PyBUF_STRIDES))) ||
        (!fortran && asks(flags, PyBUF_F_CONTIGUOUS)) ||
        (!c && !fortran && asks(flags, PyBUF_ANY_CONTIGUOUS)))
        return "the Buffer is not contiguous";
    return NULL;
}

int md_buffer_get(md_buffer *self, Py_buffer *view, int flags)
{
    view->obj = NULL;
    if (md_buffer_check(self))
        return -1;
    const char *reason = refusal(self, flags);
    if (reason)
        return MD_FAIL(PyExc_BufferError, "%s", reason);
    /* Export a twin of this Buffer, which keeps the memory for as long as it lives, even if this
     * Buffer is closed. torch.frombuffer needs that: it releases its export at once, and keeps only
     * `obj`. */
    md_buffer *twin = md_buffer_twin(self);
    if (!twin)
        return -1;
    twin->lent = true;
    /* numpy.ndarray(buffer=...) asks with these flags, and keeps only this Buffer, not the twin. So
     * this Buffer must keep the memory even after `close`. */
    if ((flags & ~PyBUF_WRITABLE) == PyBUF_ANY_CONTIGUOUS)
        self->lent = true;

    bool shaped = asks(flags, PyBUF_ND);
    *view = (Py_buffer){
        .obj = (PyObject *)twin,
        .buf = (void *)twin->first,
        .len = twin->bits / 8,
        .itemsize = twin->bits / 8,
        .readonly = twin->readonly,
        .ndim = shaped ? twin->ndim : 1,
        .format = asks(flags, PyBUF_FORMAT) ? format_of(twin) : NULL,
        .shape = shaped && twin->ndim ? twin->shape : NULL,
        .strides = asks(flags, PyBUF_STRIDES) && twin->ndim ? twin->strides : NULL,
    };
    for (int i = 0; i < twin->ndim; i++)
        view->len *= twin->shape[i];
    return 0;
}

/* Without this slot, numpy.frombuffer would keep the Buffer instead of an export. */
void md_buffer_release(PyObject *Py_UNUSED(self), Py_buffer *Py_UNUSED(view)) {}

static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";

typedef struct {
    union {
        dl_legacy legacy;
        dl_versioned versioned;
    };
    PyObject *block;
    int64_t dims[];
} managed;

/* A consumer may call this on any thread, and after the interpreter has gone. */
static void delete_managed(managed *export)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(export->block);
        PyGILState_Release(state);
    }
    free(export);
}

static void delete_legacy(dl_legacy *tensor) { delete_managed(tensor->manager); }
static void delete_versioned(dl_versioned *tensor) { delete_managed(tensor->manager); }

/* A consumer renames the capsule when it takes the tensor over. */
static void delete_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, LEGACY) || PyCapsule_IsValid(capsule, VERSIONED))
        delete_managed(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

PyObject *md_buffer_capsule(md_buffer *self, PyObject *args)
{
    int device_type, device_id, versioned, copied, ndim = self->ndim, itemsize = self->bits / 8;
    if (!PyArg_ParseTuple(args, "iipp", &device_type, &device_id, &versioned, &copied) ||
        md_buffer_check(self))
        return NULL;
    if (self->readonly && !versioned)
        return PyErr_Format(PyExc_BufferError,
                            "a read-only Buffer needs a consumer of DLPack 1.0, or copy=True");
    for (int i = 0; i < ndim; i++)
        if (self->strides[i] % itemsize && self->shape[i] > 1)
            return PyErr_Format(PyExc_BufferError,
                                "DLPack cannot express a stride of %lld bytes with %d-byte items",
                                (long long)self->strides[i], itemsize);

    managed *export = malloc(sizeof *export + 2 * ndim * sizeof(int64_t));
    if (!export)
        return PyErr_NoMemory();
    export->block = Py_NewRef((PyObject *)self->block);
    dl_tensor tensor = {
        .data = (void *)self->first,
        .device_type = device_type,
        .device_id = device_id,
        .ndim = ndim,
        .code = self->code,
        .bits = self->code == DL_FLOAT4 ? 4 : self->bits,
        .lanes = self->code == DL_FLOAT4 ? 2 : 1,
        .shape = export->dims,
        .strides = export->dims + ndim,
    };
    for (int i = 0; i < ndim; i++) {
        tensor.shape[i] = self->shape[i];
        tensor.strides[i] = self->strides[i] / itemsize;
    }
    uint64_t flags = (self->readonly ? DL_READ_ONLY : 0) | (copied ? DL_COPIED : 0);
    if (versioned) /* 1.1 added the float8 types */
        export->versioned = (dl_versioned){1, 1, export, delete_versioned, flags, tensor};
    else
        export->legacy = (dl_legacy){tensor, export, delete_legacy};
    PyObject *capsule = PyCapsule_New(export, versioned ? VERSIONED : LEGACY, delete_unused);
    if (!capsule)
        delete_managed(export);
    return capsule;
}
