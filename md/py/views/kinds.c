/* Finds out which kind of buffer a type is. Python is asked, and the answers for the last 32 types
 * are kept. */
#include "view.h"

static known_type known[32];

int md_classify(PyObject *object, known_type *found)
{
    static size_t next;
    PyObject *type = (PyObject *)Py_TYPE(object);
    for (size_t i = 0; i < MD_LENGTH(known) && known[i].type; i++)
        if (known[i].type == type) {
            *found = known[i];
            return 0;
        }
    PyObject *answer = PyObject_CallFunction(md_python.kind_of, "(O)", type), *capsule;
    int number;
    if (!answer || !PyArg_ParseTuple(answer, "iO", &number, &capsule)) {
        Py_XDECREF(answer);
        return -1;
    }
    *found = (known_type){type, number, NULL};
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
        found->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_DECREF(answer);
    if (number == TENSOR && !(found->exchange && found->exchange->major == 1 &&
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
