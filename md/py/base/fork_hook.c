/* Runs a Python function as a fork hook, so that an interrupt neither skips it nor is lost. */
#include "runtime.h"

static PyObject *run(PyObject *hook, PyObject *Py_UNUSED(args))
{
    md_raised interrupt = {0};
    md_run_undo(hook, NULL, true, &interrupt);
    /* An interrupt waits until `fork` has returned, or another library's hook would swallow it. */
    if (md_raise_again(interrupt) && !md_postpone_interrupt(true))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *fork_hook(PyObject *Py_UNUSED(module), PyObject *hook)
{
    static PyMethodDef definition = {"fork_hook", run, METH_NOARGS, NULL};
    return PyCFunction_NewEx(&definition, hook, NULL);
}

PyMethodDef md_fork_hook_functions[] = {{"fork_hook", fork_hook, METH_O, NULL}, {0}};
