/* Running pairs: choosing the stream, handing them to the engine, and raising for its statuses. */
#include "front.h"

enum { WORTH_CHECKING = 64 << 20 }; /* a smaller temporary is not checked against the free RAM */

static bool configured;

/* Reads the user's stream, and the GPU that it names if it is a default stream. */
static int read_stream(const md_pairs *self, PyObject *stream, md_copy_request *request)
{
    static PyObject *torch_type; /* the last type that was seen to have `cuda_stream` */
    PyObject *handle = (PyObject *)Py_TYPE(stream) == torch_type
                           ? PyObject_GetAttr(stream, md_names.cuda_stream)
                           : NULL;
    request->stream = handle ? PyLong_AsSize_t(handle) : 0;
    Py_XDECREF(handle);
    if (PyErr_Occurred())
        return -1;
    int device = -1, is_torch = false;
    if (request->stream <= MD_CUDA_PER_THREAD_STREAM) {
        PyObject *answer = PyObject_CallFunctionObjArgs(md_python.stream_of, stream, NULL);
        bool read = answer && PyArg_ParseTuple(answer, "kip", &request->stream, &device, &is_torch);
        Py_XDECREF(answer);
        if (!read)
            return -1;
    }
    if (is_torch && !torch_type)
        torch_type = Py_NewRef((PyObject *)Py_TYPE(stream));
    /* A default stream has the same handle on every GPU, so only the stream object or the memory
     * can tell which GPU is meant. */
    request->queued = true;
    request->device = device;
    request->device_address =
        self->several_gpus || (device >= 0 && device != self->device) ? 0 : self->device_address;
    return 0;
}

static int raise_for(const md_pairs *self, int status, uint64_t staging)
{
    return status ? md_status_of(PyObject_CallFunction(md_python.check_copy, "OiK", self->operation,
                                                       status, (unsigned long long)staging))
                  : 0;
}

/* A stream that may still be writing a buffer. */
typedef struct {
    int device;
    uintptr_t stream;
} producer;

/* Works as md_view_stream does. The slower protocols name a stream only as they are read, and a
 * plan's buffers were read long ago. */
static int stream_of_the_moment(const md_pairs *self, const md_view *view, uintptr_t *stream)
{
    while (view->parent)
        view = (md_view *)view->parent;
    if (!self->kept ||
        !(view->has_stream || (view->owner_check == MD_CHECK_NOTHING && view->traits & MD_BORROWS)))
        return md_view_stream(view, stream);
    md_view *fresh = md_inspect(view->object, NULL);
    int named = fresh ? md_view_stream(fresh, stream) : -1;
    Py_XDECREF((PyObject *)fresh);
    return named;
}

/* Without a stream, a copy follows the work on its buffers' own streams. It goes on the first of
 * them, and waits here for the others. */
static int follow_producer(const md_pairs *self, const md_view *view, md_copy_request *request,
                           producer *seen, unsigned *count)
{
    producer next = {view->device, 0};
    int named = view->length ? stream_of_the_moment(self, view, &next.stream) : 0;
    bool on_gpu = view->length && view->mem_type != MD_HOST;
    if (named < 0 || (!on_gpu && !(named && md_cuda_running())))
        return named < 0 ? -1 : 0;
    for (unsigned i = 0; i < md_min(*count, MD_MAX_DEVICES); i++)
        if (seen[i].device == next.device && seen[i].stream == next.stream)
            return 0;
    seen[(*count)++ % MD_MAX_DEVICES] = next;
    if (on_gpu && !request->device_address) {
        request->stream = next.stream;
        request->device_address = view->address;
        return 0;
    }
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = md_stream_finish(next.stream, on_gpu ? view->address : 0);
    Py_END_ALLOW_THREADS
    return raise_for(self, status, 0);
}

static int follow_producers(const md_pairs *self, const md_indices sides[2],
                            md_copy_request *request)
{
    producer seen[MD_MAX_DEVICES];
    unsigned count = 0;
    int torch_device = -1; /* all of torch's tensors on one GPU have the same stream */
    for (Py_ssize_t i = 0, views = PyTuple_Size(self->views); i < views; i++) {
        const md_view *view = (md_view *)PyTuple_GetItem(self->views, i);
        bool of_torch = view->traits & MD_IS_TENSOR && view->mem_type == MD_CUDA && view->length;
        if (!(of_torch && view->device == torch_device) &&
            follow_producer(self, view, request, seen, &count))
            return -1;
        torch_device = of_torch ? view->device : torch_device;
    }
    for (int dst = 0; dst < 2; dst++)
        if (sides[dst].on_gpu.kind &&
            follow_producer(self, (md_view *)sides[dst].owner, request, seen, &count))
            return -1;
    return 0;
}

typedef struct {
    PyObject *function, *dst, *src;
    uint64_t length;
} plugin_call;

static int copy_row(uintptr_t dst, uintptr_t src, void *argument)
{
    const plugin_call *call = argument;
    return md_status_of(PyObject_CallFunction(call->function, "OOkkk", call->dst, call->src, dst,
                                              src, call->length));
}

static int by_plugin(const md_pairs *self, const md_pair *pairs, md_transfer *transfer)
{
    plugin_call call;
    PyObject *name;
    PyObject *answer =
        PyObject_CallFunction(md_python.plugin_copier, "OOO", self->operation, self->views,
                              transfer->request.queued ? Py_True : Py_False);
    int status = answer && PyArg_ParseTuple(answer, "UO", &name, &call.function) ? 0 : -1;
    transfer->paths = status ? NULL : Py_NewRef(name);
    for (const md_pair *pair = pairs; pair < pairs + self->count && !status; pair++) {
        call = (plugin_call){call.function, (PyObject *)md_leaf_view(self, pair->leaf, true),
                             (PyObject *)md_leaf_view(self, pair->leaf, false), pair->length};
        status = md_walk_rows(pair, 0, copy_row, &call);
    }
    Py_XDECREF(answer);
    return status;
}

/* Raises unless there is room for the staging that a copy has asked for, or for its temporary. */
static int allow_memory(const md_pairs *self, const char *purpose, uint64_t bytes)
{
    return md_status_of(PyObject_CallFunction(md_python.allow_memory, "sOK", purpose,
                                              self->operation, (unsigned long long)bytes));
}

static int by_engine(const md_pairs *self, const md_pair *pairs, const md_indices sides[2],
                     md_transfer *transfer)
{
    md_copy_request *request = &transfer->request;
    bool needs_cuda = (self->device_address || request->queued) && !md_cuda_running();
    if ((!configured || needs_cuda) &&
        md_status_of(PyObject_CallFunctionObjArgs(md_python.start_copies,
                                                  needs_cuda ? Py_True : Py_False, NULL)))
        return -1;
    if (request->reads_written && transfer->nbytes >= WORTH_CHECKING &&
        !(self->count == 1 && md_is_flat(pairs)) &&
        allow_memory(self, "a temporary for the overlapping buffers of", transfer->nbytes))
        return -1;
    int status =
        request->queued ? md_transfer_enqueue(transfer) : follow_producers(self, sides, request);
    int outcome = 0;
    transfer->users = 1;
    for (bool again = !status; again;) {
        Py_BEGIN_ALLOW_THREADS
        outcome = md_copy(pairs, self->count, request);
        if (!outcome && !request->queued)
            outcome = md_copy_request_poll(request);
        Py_END_ALLOW_THREADS
        again = outcome == MD_NO_STAGING && !request->may_stage &&
                !(status = allow_memory(self, "pinned staging for", request->staging));
        request->may_stage = true;
    }
    if (!status)
        status = raise_for(self, outcome, request->staging);
    md_raised raised = md_set_aside();
    int released = md_transfer_release(transfer, !status && request->event ? MD_CUDA_NOT_READY : 0);
    return md_raise_again(raised) || released ? -1 : 0;
}

/* Returns the pairs of one run: the plan's own with the indices, or with every block. */
static md_pair *choose_blocks(const md_pairs *self, const md_indices sides[2], bool all,
                              md_copy_request *request)
{
    md_pair *pairs = PyMem_Malloc(self->count * sizeof *pairs);
    if (!pairs)
        return (md_pair *)PyErr_NoMemory();
    bool on_gpu = sides[0].on_gpu.kind || sides[1].on_gpu.kind;
    int status = 0;
    memcpy(pairs, self->pairs, self->count * sizeof *pairs);
    for (uint64_t i = 0; i < self->count && !status; i++) {
        md_pair *pair = &pairs[i];
        pair->count = all ? pair->dst.limit : (uint64_t)sides[0].count;
        pair->dst.blocks = sides[1].values;
        pair->src.blocks = sides[0].values;
        if (all && pair->dst.limit != pair->src.limit) {
            PyErr_Format(
                md_python.InvalidParamError,
                "%U: dst has %llu blocks and src %llu, so it cannot copy all; pass indices",
                self->operation, (unsigned long long)pair->dst.limit,
                (unsigned long long)pair->src.limit);
            status = md_blame(self, pair->leaf);
        }
        /* Nobody knows which blocks the kernel will take, so it must reach all of them. */
        for (int dst = 0; on_gpu && dst < 2; dst++) {
            md_side *side = dst ? &pair->dst : &pair->src;
            md_pair whole = self->pairs[i];
            if (!side->located && (whole.count = side->limit)) {
                md_locate(&whole, dst, &(md_answer){0});
                *side = *md_side_of(&whole, dst);
                side->blocks = sides[dst].values;
            }
        }
    }
    if (!status && on_gpu && (!self->apart || self->by_plugin || self->several_gpus))
        status = raise_for(self, MD_NEEDS_KERNEL, 0);
    if (!status && !self->apart)
        status = md_check_overlap(self, pairs, &request->reads_written);
    if (status)
        PyMem_Free(pairs);
    return status ? NULL : pairs;
}

static PyObject *run(md_pairs *self, PyObject *dst_blocks, PyObject *src_blocks, PyObject *stream)
{
    bool all = dst_blocks == Py_None && src_blocks == Py_None;
    if (!all && !self->in_blocks)
        return PyErr_Format(md_python.InvalidParamError,
                            "%U: indices need blocks; make the plan with dim or block_bytes",
                            self->operation);
    md_indices sides[2] = {0};
    md_transfer *transfer = NULL;
    /* Reading the indices may run any Python code, so the plan is checked after that. */
    if ((all || !md_read_indices(self, dst_blocks, src_blocks, stream, sides)) &&
        (transfer = md_transfer_new(self))) {
        for (int dst = 0; dst < 2; dst++)
            transfer->indices[dst] = Py_XNewRef(sides[dst].owner);
        md_copy_request *request = &transfer->request;
        request->device = -1;
        request->several_gpus = self->several_gpus;
        request->may_capture = self->kept;
        request->has_pin = md_has_exclusive_pin;
        request->reads_written = self->reads_written;
        request->gpu_dst = sides[1].on_gpu;
        request->gpu_src = sides[0].on_gpu;
        request->has_pad = self->has_pad;
        request->pad = self->pad;
        md_pair *pairs = (stream != Py_None && read_stream(self, stream, request)) ||
                                 (self->kept && md_verify_plan(self))
                             ? NULL
                         : self->in_blocks ? choose_blocks(self, sides, all, request)
                                           : self->pairs;
        for (uint64_t i = 0; pairs && i < self->count; i++)
            transfer->nbytes += md_pair_bytes(&pairs[i]);
        int status = !pairs              ? -1
                     : !transfer->nbytes ? 0
                     : self->by_plugin   ? by_plugin(self, pairs, transfer)
                                         : by_engine(self, pairs, sides, transfer);
        if (pairs != self->pairs)
            PyMem_Free(pairs);
        if (!status && (!transfer->nbytes || self->by_plugin)) {
            transfer->users = 1;
            status = md_transfer_release(transfer, 0);
        }
        if (status)
            Py_CLEAR(transfer);
    }
    Py_XDECREF(sides[0].owner);
    Py_XDECREF(sides[1].owner);
    return (PyObject *)transfer;
}

static PyObject *run_method(md_pairs *self, PyObject *const *args, Py_ssize_t count)
{
    return count == 3 ? run(self, args[0], args[1], args[2])
                      : PyErr_Format(PyExc_TypeError, "expected 3 arguments");
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "expected 3 arguments");
    md_pairs *pairs = md_pairs_of_two(args[0], args[1]);
    PyObject *transfer = pairs ? run(pairs, Py_None, Py_None, args[2]) : NULL;
    Py_XDECREF((PyObject *)pairs);
    return transfer;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *kernels;
    unsigned threads;
    if (!PyArg_ParseTuple(args, "yI", &kernels, &threads))
        return NULL;
    return (configured = md_copy_configure(kernels, threads)) ? Py_NewRef(Py_None)
                                                              : PyErr_NoMemory();
}

PyMethodDef md_copy_functions[] = {
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL, NULL},
    {"configure_copies", configure, METH_VARARGS, NULL},
    {"finish_transfers", md_finish_transfers, METH_NOARGS, NULL},
    {0},
};

static int traverse(md_pairs *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->views);
    Py_VISIT(self->name);
    return 0;
}

static void dealloc(md_pairs *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->operation);
    Py_XDECREF(self->views);
    Py_XDECREF(self->name);
    if (self->pairs != &self->one)
        PyMem_Free(self->pairs);
    PyMem_Free(self->axes);
    PyMem_Free(self->watched);
    PyMem_Free(self->examined);
    PyMem_Free(self->sides);
    Py_XDECREF(self->first_run);
    md_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"keep", (PyCFunction)md_pairs_keep, METH_NOARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run_method, METH_FASTCALL, NULL},
    {0},
};

PyType_Spec md_pairs_spec = MD_TYPE_SPEC("ucx_md._native.core.Pairs", md_pairs, Py_TPFLAGS_HAVE_GC,
                                         {Py_tp_new, md_pairs_new}, {Py_tp_dealloc, dealloc},
                                         {Py_tp_traverse, traverse}, {Py_tp_methods, methods});
