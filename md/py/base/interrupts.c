/* Keeps an interrupt, which is whatever a signal handler raises, from being lost.
 *
 * A handler runs inside any Python code of the main thread, so also inside a finalizer or a fork
 * hook, from which nothing can be raised. Its exception is then postponed: the interpreter raises
 * it at the next place where it would run a handler. */
#include "runtime.h"

#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    md_raised raised;
    PyObject *caller; /* a frame whose callees must not get the exception, or NULL */
    unsigned generation;
} postponed;

md_raised md_set_aside(void)
{
    md_raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    return raised;
}

static void restore(md_raised raised) { PyErr_Restore(raised.type, raised.value, raised.traceback); }

static void drop(md_raised raised)
{
    Py_XDECREF(raised.type);
    Py_XDECREF(raised.value);
    Py_XDECREF(raised.traceback);
}

/* Whether the code that is running was called, directly or not, from the frame `caller`. */
static bool runs_below(PyObject *caller)
{
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    bool found = false;
    while (frame && frame != Py_None && !found) {
        PyObject *outer = PyObject_GetAttrString(frame, "f_back");
        Py_DECREF(frame);
        found = (frame = outer) == caller;
    }
    Py_XDECREF(frame);
    PyErr_Clear();
    return found;
}

static int raise_postponed(void *argument)
{
    postponed *later = argument;
    /* A forked child inherits the interpreter's pending calls, but the signal was its parent's. */
    bool ours = later->generation == md_generation;
    if (ours && later->caller && runs_below(later->caller) &&
        !Py_AddPendingCall(raise_postponed, later))
        return 0;
    Py_XDECREF(later->caller);
    (ours ? restore : drop)(later->raised);
    PyMem_Free(later);
    return ours ? -1 : 0;
}

/* Has an exception raised later, and takes it. It is printed if that cannot be done, as on any
 * thread but the main one, where no signal handler can have raised it. */
static void postpone(md_raised raised, PyObject *caller)
{
    bool possible = Py_IsInitialized() && syscall(SYS_gettid) == getpid();
    postponed *later = possible ? PyMem_Malloc(sizeof *later) : NULL;
    if (later) {
        *later = (postponed){raised, Py_XNewRef(caller), md_generation};
        if (!Py_AddPendingCall(raise_postponed, later))
            return;
        Py_XDECREF(caller);
        PyMem_Free(later);
    }
    restore(raised);
    PyErr_WriteUnraisable(NULL);
}

static bool is_interrupt(md_raised raised)
{
    if (!PyErr_GivenExceptionMatches(raised.type, PyExc_Exception))
        return true;
    if (!raised.traceback || !Py_IsInitialized())
        return false;
    /* The question is answered by Python code, which another signal may interrupt in its turn. */
    md_raised second = {0};
    PyObject *answer = NULL;
    for (int attempt = 0; !answer && attempt < 8; attempt++) {
        answer = PyObject_CallFunctionObjArgs(md_python.passes_handler, raised.traceback, NULL);
        if (!second.type && !PyErr_ExceptionMatches(PyExc_RecursionError) &&
            !PyErr_ExceptionMatches(PyExc_MemoryError))
            second = md_set_aside();
        PyErr_Clear();
    }
    if (second.type)
        postpone(second, NULL);
    bool found = answer == Py_True;
    Py_XDECREF(answer);
    return found;
}

bool md_interrupted(void)
{
    md_raised raised = md_set_aside();
    bool found = raised.type && is_interrupt(raised);
    restore(raised);
    return found;
}

bool md_postpone_interrupt(bool until_return)
{
    if (!md_interrupted())
        return false;
    md_raised raised = md_set_aside();
    postpone(raised, until_return ? (PyObject *)PyEval_GetFrame() : NULL);
    return true;
}

void md_keep_first(md_raised *first)
{
    md_raised next = md_set_aside();
    if (!first->type) {
        *first = next;
    } else if (!next.type || !is_interrupt(next)) {
        drop(next);
    } else if (!is_interrupt(*first)) {
        drop(*first);
        *first = next;
    } else if (next.type == first->type) { /* as the kernel merges two signals of one number */
        drop(next);
    } else {
        postpone(next, NULL);
    }
}

int md_raise_again(md_raised raised)
{
    if (raised.type) {
        md_keep_first(&raised);
        restore(raised);
    }
    return PyErr_Occurred() ? -1 : 0;
}
