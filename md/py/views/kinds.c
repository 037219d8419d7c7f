/* Finds out which kind of buffer a type is. Python is asked, and the answers for the last 32 types
 * are kept. */
#include "readers.h"

static known_type known[32];

/* Fields of torch's C++ objects, as `ucx_md._views.torch_fields` found them. */
typedef struct {
    int pointer, word;
    unsigned long long bits;
} torch_field;
enum { LAZY_BITS, STORAGE, OFFSET, ALLOCATOR, DELETER, DATA, NBYTES, FIELDS };
static torch_field fields[FIELDS];
static bool all_found;
static PyObject *storage_type;

/* Returns 0 for a field that was not found. */
static uint64_t peek(const PyObject *object, int which)
{
    torch_field field = fields[which];
    return field.bits ? ((const uint64_t *const *)object)[field.pointer][field.word] : 0;
}

static bool read_fields(PyObject *found)
{
    all_found = true;
    for (torch_field *field = fields; field < fields + FIELDS; field++) {
        PyObject *parts = PyTuple_GetItem(found, field - fields);
        if (!parts || !PyArg_ParseTuple(parts, "iiK", &field->pointer, &field->word, &field->bits))
            return all_found = false;
        all_found &= field->bits != 0;
    }
    return true;
}

bool md_torch_is_lazy(const PyObject *tensor)
{
    return peek(tensor, LAZY_BITS) & fields[LAZY_BITS].bits;
}

bool md_torch_place_of(const md_view *view, md_torch_place *place)
{
    if (!all_found || (PyObject *)Py_TYPE(view->owner) != storage_type)
        return false;
    *place = (md_torch_place){peek(view->object, STORAGE), peek(view->object, OFFSET),
                              peek(view->owner, DATA), peek(view->owner, NBYTES),
                              peek(view->owner, DELETER)};
    return true;
}

bool md_tensor_is_untouched(const md_view *view)
{
    md_torch_place now;
    return view->place.storage && md_torch_place_of(view, &now) &&
           !memcmp(&now, &view->place, sizeof now);
}

/* Lists an object's pointer to its C++ object, and then the fields from `first` to `last`. */
static unsigned watch(const PyObject *object, int first, int last, md_watched *words)
{
    const uint64_t *pointer = (const uint64_t *)object + fields[first].pointer;
    unsigned count = 0;
    words[count++] = (md_watched){pointer, *pointer};
    for (int which = first; which <= last; which++) {
        const uint64_t *word = (const uint64_t *)*pointer + fields[which].word;
        words[count++] = (md_watched){word, *word};
    }
    return count;
}

unsigned md_watch_tensor(const md_view *view, md_watched *words, bool with_storage)
{
    unsigned count = watch(view->object, STORAGE, OFFSET, words);
    return count + (with_storage ? watch(view->owner, DELETER, NBYTES, words + count) : 0);
}

bool md_torch_allocated(PyObject *storage)
{
    /* A tensor's subclass may give any object as its storage. */
    if ((PyObject *)Py_TYPE(storage) != storage_type)
        return false;
    return peek(storage, ALLOCATOR) ||
           (fields[DELETER].bits && peek(storage, DELETER) == fields[DELETER].bits);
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
    PyObject *storage = NULL, *torch_fields = NULL;
    int number, traits;
    if (!answer ||
        !PyArg_ParseTuple(answer, "ii|OOO", &number, &traits, &capsule, &storage, &torch_fields) ||
        (torch_fields && !read_fields(torch_fields))) {
        Py_XDECREF(answer);
        return -1;
    }
    *found = (known_type){type, number, traits, NULL};
    if (!storage_type)
        storage_type = Py_XNewRef(storage);
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
        found->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_DECREF(answer);
    if (number == TENSOR &&
        !(fields[LAZY_BITS].bits && found->exchange && found->exchange->major == 1 &&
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
