/* UndoStack: make a call and record how to undo it, with no moment between for an interrupt.
 *
 * Python runs signal handlers between bytecodes. So Ctrl-C can land after a call has returned a
 * resource and before the caller has stored it, or in a clean-up function before its first line.
 * No bytecode runs here, which closes both gaps. */
#include "runtime.h"

enum { MOST_REPEATS = 100 }; /* so that a step that always raises SystemExit cannot hang */

typedef struct step {
    struct step *next;
    PyObject *function;
    PyObject *argument; /* NULL for a step from `push`, which may be repeated */
} step;

/* The garbage collector is deliberately not shown the steps. In a garbage cycle it would finalize
 * the objects that they refer to in any order, but the steps must run last first. */
typedef struct {
    PyObject_HEAD
    step *top;
    unsigned generation;
} undo_stack;

/* Takes the reference to `object`, which may be NULL. */
static PyObject *attribute(PyObject *object, const char *name)
{
    PyObject *value = object ? PyObject_GetAttrString(object, name) : NULL;
    Py_XDECREF(object);
    return value;
}

/* Whether an exception stopped `function` before its first line. A signal that is pending as a
 * Python function starts is raised in that function's frame, at a position whose columns are 0 to
 * 0. */
static bool stopped_before_first_line(PyObject *function, PyObject *traceback)
{
    PyObject *code = attribute(Py_NewRef(function), "__code__");
    PyObject *running =
        attribute(attribute(Py_XNewRef(code ? traceback : NULL), "tb_frame"), "f_code");
    PyObject *offset =
        attribute(Py_XNewRef(running && running == code ? traceback : NULL), "tb_lasti");
    PyObject *positions = offset ? PyObject_CallMethod(code, "co_positions", NULL) : NULL;
    long line, end_line, column, end_column = -1;
    for (long i = 0; positions && i <= PyLong_AsLong(offset) / 2; i++) {
        PyObject *position = PyIter_Next(positions);
        if (!position ||
            !PyArg_ParseTuple(position, "llll", &line, &end_line, &column, &end_column))
            end_column = -1;
        PyErr_Clear();
        Py_XDECREF(position);
    }
    Py_XDECREF(positions);
    Py_XDECREF(offset);
    Py_XDECREF(running);
    Py_XDECREF(code);
    PyErr_Clear();
    return !end_column;
}

int md_run_undo(PyObject *function, PyObject *argument, bool repeatable, md_raised *interrupt)
{
    for (int repeats = 0;; repeats++) {
        if (PyErr_CheckSignals())
            md_keep_first(interrupt);
        if (!md_status_of(PyObject_CallFunctionObjArgs(function, argument, NULL)))
            return 0;
        /* A repeatable step that fails by itself gets one more try. */
        bool ordinary = !md_interrupted();
        md_raised raised = md_set_aside();
        bool again = repeats < MOST_REPEATS &&
                     ((repeatable && !(ordinary && repeats)) ||
                      stopped_before_first_line(function, raised.traceback));
        md_raise_again(raised);
        if (ordinary && !again)
            return -1;
        md_keep_first(interrupt);
        if (!again)
            return 0;
    }
}

/* Empties the stack, and runs the steps if `run`. Returns -1 with the first exception, or 0. */
static int unwind(undo_stack *self, bool run)
{
    md_raised first = {0};
    for (step *top; (top = self->top);) {
        self->top = top->next;
        if (run && self->generation == md_generation &&
            md_run_undo(top->function, top->argument, !top->argument, &first))
            md_keep_first(&first);
        Py_DECREF(top->function);
        Py_XDECREF(top->argument);
        PyMem_Free(top);
    }
    return md_raise_again(first);
}

/* A forked child drops its parent's steps before it records any of its own. */
static step *new_step(undo_stack *self, PyObject *function, PyObject *key)
{
    if (!PyCallable_Check(function) || (key != Py_None && !PyCallable_Check(key)))
        return (step *)PyErr_Format(PyExc_TypeError, "an undo step and its key must be callable");
    if (self->generation != md_generation)
        unwind(self, false);
    self->generation = md_generation;
    step *made = PyMem_Malloc(sizeof *made);
    return made ? made : (step *)PyErr_NoMemory();
}

static PyObject *push(undo_stack *self, PyObject *function)
{
    step *top = new_step(self, function, Py_None);
    if (!top)
        return NULL;
    *top = (step){self->top, Py_NewRef(function), NULL};
    self->top = top;
    Py_RETURN_NONE;
}

/* Reads the keywords of `call`. The general parser would take longer than the rest of the call. */
static bool read_keywords(PyObject *const *values, PyObject *names, PyObject **undo, PyObject **key)
{
    bool known = true;
    for (Py_ssize_t i = 0; names && i < PyTuple_Size(names); i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        if (!PyUnicode_CompareWithASCIIString(name, "undo"))
            *undo = values[i];
        else if (!PyUnicode_CompareWithASCIIString(name, "key"))
            *key = values[i];
        else
            known = false;
    }
    return known && *undo;
}

static PyObject *call(undo_stack *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *undo = NULL, *key = Py_None;
    if (!count || !read_keywords(args + count, names, &undo, &key))
        return PyErr_Format(PyExc_TypeError, "call() takes a function, its arguments, and the "
                                             "keywords 'undo' and optionally 'key'");
    PyObject *function = args[0], *rest = PyTuple_New(count - 1);
    for (Py_ssize_t i = 1; rest && i < count; i++)
        PyTuple_SetItem(rest, i - 1, Py_NewRef(args[i]));
    /* The step's memory comes first, so that recording it cannot fail. */
    step *top = rest ? new_step(self, undo, key) : NULL;
    PyObject *result = top ? PyObject_Call(function, rest, NULL) : NULL;
    PyObject *argument = result && key != Py_None ? PyObject_CallFunctionObjArgs(key, result, NULL)
                                                  : Py_XNewRef(result);
    if (argument) {
        *top = (step){self->top, Py_NewRef(undo), argument};
        self->top = top;
    } else {
        PyMem_Free(top);
        Py_CLEAR(result);
    }
    Py_XDECREF(rest);
    return result;
}

static PyObject *close_stack(undo_stack *self, PyObject *Py_UNUSED(args))
{
    return unwind(self, true) ? NULL : Py_NewRef(Py_None);
}

static PyObject *enter(PyObject *self, PyObject *Py_UNUSED(args)) { return Py_NewRef(self); }

static PyObject *leave(undo_stack *self, PyObject *args)
{
    PyObject *kind = PyTuple_GetItem(args, 0);
    return !kind ? NULL : kind == Py_None ? Py_NewRef(Py_None) : close_stack(self, NULL);
}

static int has_steps(undo_stack *self) { return self->top != NULL; }

static void dealloc(undo_stack *self)
{
    MD_RUN_UNRAISABLE(unwind(self, Py_IsInitialized()), NULL);
    md_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL | METH_KEYWORDS,
     "call($self, function, /, *args, undo, key=None)\n--\n\n"
     "Return the result of `function` for `args`, and record a step that gives it to `undo`.\n\n"
     "The step runs once, so let the first call in it be the one that releases.\n"
     "`key` picks the part of the result that `undo` gets; use `operator.attrgetter` or\n"
     "`itemgetter`, as a Python function could be interrupted."},
    {"push", (PyCFunction)push, METH_O,
     "push($self, step, /)\n--\n\n"
     "Record a call of `step`. Push it before the work that it undoes.\n\n"
     "It runs again if it raises, so a repeat must be harmless."},
    {"close", (PyCFunction)close_stack, METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Take the steps, last first. One that raises stops no other; the first exception is\n"
     "raised at the end. The order holds only if one thread closes the stack."},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)leave, METH_VARARGS, NULL},
    {0},
};

PyType_Spec md_undo_spec = MD_TYPE_SPEC(
    "ucx_md.UndoStack", undo_stack, 0,
    {Py_tp_doc,
     "UndoStack()\n--\n\n"
     "Steps that undo calls, recorded and taken so that Ctrl-C cannot lose one.\n\n"
     "The steps are taken at `close()`, when a `with` block raises, or when the stack is\n"
     "collected; but never in a forked child, nor by collection as the interpreter exits.\n"
     "If a signal handler raises while a collected stack closes, its exception is raised just\n"
     "afterwards, whereas `__del__` would swallow it.\n\n"
     "In `pin`, use `try` and `except` instead of `with`. After an interrupt that lands just past\n"
     "the block, the traceback would keep the stack alive, and the memory pinned.\n\n"
     "A stack is true while it has steps. A step must not refer to its stack, or to the object\n"
     "that has the stack: the garbage collector does not break such a cycle."},
    {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_nb_bool, has_steps});
