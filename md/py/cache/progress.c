/* The native side of the progress thread: waking it, and its rounds of checks. */
#include "registration.h"

#include <stdatomic.h>

static bool started, parked;
/* Set if work has arrived since the thread last went to sleep. Its latest round may have missed
 * that work. */
static bool work_arrived;
/* Set when the thread is woken for work that was queued just now. It then dozes before it takes
 * the GIL, because the work cannot have run yet, and the caller is likely to queue more. */
static atomic_bool may_doze;

void md_progress_after_fork(void) { started = parked = false; }

int md_progress_ensure_running(void)
{
    work_arrived = true;
    if (parked) {
        parked = false;
        sem_post(&md_cache_wakeup);
    }
    if (started || !Py_IsInitialized())
        return 0;
    started = true;
    PyObject *result = PyObject_CallNoArgs(md_python.start_progress);
    started = result == Py_True;
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *wake(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    may_doze = true;
    if (!parked)
        sem_post(&md_cache_wakeup);
    return md_progress_ensure_running() ? NULL : Py_NewRef(Py_None);
}

/* Does the next part of a round: first the open registrations, then the idle device regions.
 * Returns None until the round is complete, and then whether there was anything to check. */
static PyObject *sweep(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    enum { BUDGET = 256 }; /* between two chances for other threads to take the GIL */
    static bool registrations_done, any;
    int done =
        registrations_done ? md_check_idle_ids(BUDGET, &any) : md_check_registrations(BUDGET, &any);
    if (done < 0 || md_drain_unpins())
        return NULL;
    if (!done || (registrations_done = !registrations_done))
        Py_RETURN_NONE;
    bool worth_another = any;
    any = false;
    return PyBool_FromLong(worth_another);
}

static void wait_at_most(double seconds)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long nanoseconds = until.tv_nsec + (long)(seconds * 1e9);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    sem_timedwait(&md_cache_wakeup, &until);
}

static PyObject *wait_for_work(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    const double doze = 0.002;
    bool timed = seconds != Py_None;
    double span = timed ? PyFloat_AsDouble(seconds) : 0.1;
    if (PyErr_Occurred())
        return NULL;
    /* New work may have been missed by the last round, so sleep briefly instead of parking. */
    timed |= work_arrived;
    work_arrived = false;
    parked = !timed;
    Py_BEGIN_ALLOW_THREADS
    if (timed)
        wait_at_most(span);
    else
        sem_wait(&md_cache_wakeup);
    if (atomic_exchange(&may_doze, false))
        wait_at_most(doze);
    while (!sem_trywait(&md_cache_wakeup))
        continue;
    Py_END_ALLOW_THREADS
    parked = false;
    return md_drain_unpins() ? NULL : Py_NewRef(Py_None);
}

static PyObject *start_watcher(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    md_watcher_problem problem = md_cache_start_watcher();
    return Py_BuildValue("zN", problem.reason, PyBool_FromLong(problem.temporary));
}

PyMethodDef md_progress_functions[] = {
    {"wake_progress", wake, METH_NOARGS, NULL},
    {"sweep", sweep, METH_NOARGS, NULL},
    {"wait_for_work", wait_for_work, METH_O, NULL},
    {"start_watcher", start_watcher, METH_NOARGS, NULL},
    {0},
};
