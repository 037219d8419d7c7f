/* The base of `Transfer`: following a queued copy to its end, and then letting its buffers go. */
#include "front.h"

#include "base/thread.h"

#include <unistd.h>

enum {
    /* In nanoseconds. A wait spins at first, as the driver's own does, and naps later. */
    SPIN = 2000000,
    BETWEEN_SIGNALS = 10000000,
    /* The progress thread polls less and less often, until a copy this long after asks it anew. */
    POLL_INTERVAL = 4000000,
    NAP_MICROSECONDS = 20,
    MOST_UNPOLLED = 1 << 14, /* in case there is no progress thread */
    STALLED_STREAMS = 8,
};

static md_link queued = {&queued, &queued};
static size_t queued_count, unpolled;
static unsigned deferred; /* how often the progress thread has been given the poll */
static uint64_t deferred_at;

void md_transfers_after_fork(void)
{
    md_list_init(&queued);
    queued_count = unpolled = deferred = 0;
}

md_transfer *md_transfer_new(md_pairs *pairs)
{
    md_transfer *self = (md_transfer *)PyType_GenericAlloc((PyTypeObject *)md_python.Transfer, 0);
    if (!self)
        return NULL;
    md_list_init(&self->link);
    self->generation = md_generation;
    self->request.graph_gone = true;
    self->pairs = (md_pairs *)Py_NewRef((PyObject *)pairs);
    if (!(self->in_flight = md_in_flight_new(pairs->views, pairs->first_run)))
        Py_CLEAR(self);
    else if (pairs->kept && !pairs->first_run)
        pairs->first_run = Py_NewRef(self->in_flight);
    return self;
}

static int let_go(md_transfer *self)
{
    PyObject *kept[] = {self->in_flight, (PyObject *)self->pairs, self->indices[0],
                        self->indices[1]};
    self->in_flight = self->indices[0] = self->indices[1] = NULL;
    self->pairs = NULL;
    if (self->generation == md_generation)
        md_copy_request_free(&self->request);
    int status = kept[0] ? md_in_flight_close(kept[0]) : 0;
    md_raised raised = md_set_aside();
    for (size_t i = 0; i < MD_LENGTH(kept); i++)
        Py_XDECREF(kept[i]);
    return md_raise_again(raised) || status ? -1 : 0;
}

int md_transfer_release(md_transfer *self, int status)
{
    if (status != MD_CUDA_NOT_READY && !self->status)
        self->status = status;
    self->pending &= status == MD_CUDA_NOT_READY;
    /* A graph may replay a captured copy for as long as the graph exists. */
    if (--self->users || self->pending || !self->request.graph_gone)
        return 0;
    bool listed = !md_list_empty(&self->link);
    md_list_remove(&self->link);
    queued_count -= listed;
    int result = let_go(self);
    if (listed)
        Py_DECREF((PyObject *)self);
    return result;
}

/* Polls every queued copy, with the GIL released once for all. */
static int poll_all(void)
{
    struct {
        md_transfer *transfer;
        int status;
    } *all = PyMem_Malloc(queued_count * sizeof *all);
    size_t count = 0, stalled_count = 0;
    uintptr_t stalled[STALLED_STREAMS];
    if (!all)
        return MD_NO_MEMORY_ERROR;
    unpolled = 0;
    for (md_link *link = queued.next; link != &queued; link = link->next) {
        md_transfer *self = MD_CONTAINER(link, md_transfer, link);
        if (!self->users++)
            all[count++].transfer = (md_transfer *)Py_NewRef((PyObject *)self);
        else
            self->users--;
    }
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) {
        /* A stream runs in order, so what follows a copy that has not run need not be asked. */
        const md_copy_request *request = &all[i].transfer->request;
        size_t known = 0;
        while (known < stalled_count && (stalled[known] != request->stream || !request->event))
            known++;
        all[i].status = known < stalled_count ? MD_CUDA_NOT_READY : md_copy_request_poll(request);
        if (all[i].status == MD_CUDA_NOT_READY && known == stalled_count &&
            known < STALLED_STREAMS && request->stream > MD_CUDA_PER_THREAD_STREAM)
            stalled[stalled_count++] = request->stream;
    }
    Py_END_ALLOW_THREADS
    md_raised first = {0};
    unsigned generation = md_generation;
    for (size_t i = 0; i < count && generation == md_generation; i++) {
        if (md_transfer_release(all[i].transfer, all[i].status))
            md_keep_first(&first);
        Py_DECREF((PyObject *)all[i].transfer);
    }
    PyMem_Free(all);
    return md_raise_again(first);
}

/* One of the progress thread's checks. It returns True to end that check. */
static PyObject *poll_transfers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (queued_count && poll_all()) {
        deferred -= deferred && PyErr_ExceptionMatches(PyExc_Exception);
        return NULL;
    }
    bool ends = !queued_count || deferred > 1;
    deferred -= ends && deferred;
    return PyBool_FromLong(ends);
}

int md_transfer_enqueue(md_transfer *self)
{
    static PyMethodDef definition = {"poll_transfers", poll_transfers, METH_NOARGS, NULL};
    self->users = self->pending = true;
    md_list_append(&queued, &self->link);
    Py_INCREF((PyObject *)self);
    queued_count++;
    if (++unpolled > md_max(MOST_UNPOLLED, queued_count / 2) && poll_all())
        return -1;
    uint64_t now = md_nanoseconds();
    if (deferred && (now - deferred_at < POLL_INTERVAL || deferred > 1))
        return 0;
    deferred_at = now;
    deferred++;
    int status = md_status_of(
        PyObject_CallFunction(md_python.defer, "N", PyCFunction_New(&definition, NULL)));
    /* After an interrupt the check may not have been given, so the next copy gives it again. */
    deferred = status ? 0 : deferred;
    return status;
}

/* Waits until a copy has run, or for `seconds`. Returns 0, or -1 for an interrupt. */
static int wait_for(md_transfer *self, double seconds)
{
    uint64_t start = md_nanoseconds(), now = start;
    for (bool again = true; again && self->pairs;) {
        int status;
        self->users++;
        Py_BEGIN_ALLOW_THREADS
        for (uint64_t look = now + BETWEEN_SIGNALS;
             (status = md_copy_request_poll(&self->request)) == MD_CUDA_NOT_READY;) {
            now = md_nanoseconds();
            if (!(again = (double)(now - start) < seconds * 1e9) || now > look)
                break;
            if (now - start > SPIN)
                usleep(NAP_MICROSECONDS);
        }
        Py_END_ALLOW_THREADS
        again &= status == MD_CUDA_NOT_READY;
        if (md_transfer_release(self, status) || (again && PyErr_CheckSignals()))
            return -1;
    }
    return 0;
}

static PyObject *wait_method(md_transfer *self, PyObject *timeout)
{
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred())
        return NULL;
    if (self->pairs && self->generation != md_generation)
        return PyErr_Format(md_python.StaleError, "this copy was queued by the parent process");
    if (wait_for(self, seconds))
        return NULL;
    return self->pending ? Py_NewRef(Py_None) : PyLong_FromLong(self->status);
}

/* At exit the interpreter is about to free buffers that a stream may still use. */
PyObject *md_finish_transfers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    for (size_t left = queued_count; left && queued_count; left--) {
        md_transfer *self = MD_CONTAINER(queued.next, md_transfer, link);
        md_list_remove(&self->link);
        md_list_append(&queued, &self->link);
        Py_INCREF((PyObject *)self);
        /* A daemon thread may be in the middle of queueing this one. */
        int status = self->users && !self->request.event ? 0 : wait_for(self, HUGE_VAL);
        Py_DECREF((PyObject *)self);
        if (status)
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *get_paths(md_transfer *self, void *Py_UNUSED(closure))
{
    char text[MD_PATH_TEXT];
    md_name_paths(self->request.paths, text);
    return self->paths ? Py_NewRef(self->paths) : PyUnicode_FromString(text);
}

static int set_paths(md_transfer *self, PyObject *paths, void *Py_UNUSED(closure))
{
    Py_XDECREF(self->paths);
    self->paths = Py_XNewRef(paths);
    return 0;
}

static void dealloc(md_transfer *self)
{
    if (self->pairs)
        MD_RUN_UNRAISABLE(let_go(self), NULL);
    Py_XDECREF(self->paths);
    md_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"_wait", (PyCFunction)wait_method, METH_O, NULL}, {0}};

static PyMemberDef members[] = {
    {"_nbytes", T_ULONG, offsetof(md_transfer, nbytes), 0, NULL},
    {"_pending", T_BOOL, offsetof(md_transfer, pending), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"_paths", (getter)get_paths, (setter)set_paths, NULL, NULL},
                                   {0}};

PyType_Spec md_transfer_spec =
    MD_TYPE_SPEC("ucx_md._native.core.TransferBase", md_transfer, Py_TPFLAGS_BASETYPE,
                 {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods},
                 {Py_tp_members, members}, {Py_tp_getset, properties});
