/* Finds out which kind of buffer a type is. Python is asked, and the answers for the last 32 types
 * are kept. */
#include "readers.h"

static known_type known[32];

/* Fields of torch's C++ objects, as `ucx_md._views.torch_fields` found them. */
typedef struct {
    int pointer, word;
    unsigned long long bits;
} torch_field;
static torch_field lazy_bits, allocator, deleter;
static PyObject *storage_type;

#define PARTS(field) &field.pointer, &field.word, &field.bits

/* Returns 0 for a field that was not found. */
static uint64_t peek(const PyObject *object, torch_field field)
{
    return field.bits ? ((const uint64_t *const *)object)[field.pointer][field.word] : 0;
}

bool md_torch_is_lazy(const PyObject *tensor) { return peek(tensor, lazy_bits) & lazy_bits.bits; }

bool md_torch_allocated(PyObject *storage)
{
    /* A tensor's subclass may give any object as its storage. */
    if ((PyObject *)Py_TYPE(storage) != storage_type)
        return false;
    return peek(storage, allocator) || (deleter.bits && peek(storage, deleter) == deleter.bits);
}

int md_classify(PyObject *object, known_type *found)
{
    static size_t next;
    PyObject *type = (PyObject *)Py_TYPE(object);
    for (size_t i = 0; i < MD_LENGTH(known) && known[i].type; i++)
        if (known[i].type == type) {
            *found = known[i];
            return 0;
        }
    PyObject *answer = PyObject_CallFunction(md_python.kind_of, "(O)", type), *capsule = NULL;
    PyObject *storage = NULL;
    int number, traits;
    if (!answer || !PyArg_ParseTuple(answer, "ii|OO(iiK)(iiK)(iiK)", &number, &traits, &capsule,
                                     &storage, PARTS(lazy_bits), PARTS(allocator),
                                     PARTS(deleter))) {
        Py_XDECREF(answer);
        return -1;
    }
    *found = (known_type){type, number, traits, NULL};
    if (!storage_type)
        storage_type = Py_XNewRef(storage);
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
        found->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_DECREF(answer);
    if (number == TENSOR && !(lazy_bits.bits && found->exchange && found->exchange->major == 1 &&
                              found->exchange->borrow && found->exchange->current_stream))
        found->kind = OTHER;
    if (number == OTHER && PyObject_CheckBuffer(object))
        found->kind = EXPORTER;
    PyObject *forgotten = known[next].type;
    known[next] = *found;
    Py_INCREF(type);
    next = (next + 1) % MD_LENGTH(known);
    Py_XDECREF(forgotten);
    return 0;
}
