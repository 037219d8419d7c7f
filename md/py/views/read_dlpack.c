/* Reading DLPack's description of a tensor, and torch's tensors through it. */
#include "readers.h"

/* Sets the memory type that a plugin defined for a device type, or else the unknown one. */
static int read_plugin_type(md_view *view, int device_type)
{
    PyObject *code = PyObject_CallFunction(md_python.dlpack_type, "i", device_type);
    if (code)
        view->mem_type = (int)PyLong_AsLong(code);
    return md_status_of(code);
}

int md_read_dlpack(md_view *view, const dl_tensor *tensor)
{
    switch (tensor->device_type) {
    case DL_CPU:
    case DL_CUDA_HOST:
    case DL_ROCM_HOST: view->mem_type = MD_HOST; break;
    case DL_CUDA: view->mem_type = MD_CUDA; break;
    case DL_CUDA_MANAGED: view->mem_type = MD_CUDA_MANAGED; break;
    case DL_ROCM: view->mem_type = MD_ROCM; break;
    case DL_ONE_API: view->mem_type = MD_ZE_DEVICE; break;
    default:
        if (read_plugin_type(view, tensor->device_type))
            return -1;
    }
    view->device = view->mem_type == MD_HOST ? -1 : tensor->device_id;
    view->first = (uintptr_t)tensor->data + tensor->byte_offset;
    view->dtype_code = tensor->code;
    /* The only vector that has a name here is the pair of 4-bit floats that fills a byte. */
    bool pair = tensor->code == DL_FLOAT4 && tensor->bits == 4 && tensor->lanes == 2;
    view->dtype_bits = pair ? 8 : tensor->lanes == 1 ? tensor->bits : 0;
    if (tensor->bits * tensor->lanes % 8)
        return MD_FAIL(md_python.UnsupportedError,
                       "elements of %d bits have no byte addresses; "
                       "view the buffer as uint8",
                       tensor->bits * tensor->lanes);
    int64_t dense = view->itemsize = tensor->bits * tensor->lanes / 8;
    if (md_layout_reserve(view, tensor->ndim))
        return -1;
    for (int i = view->ndim - 1; i >= 0; i--) {
        view->shape[i] = tensor->shape[i];
        view->strides[i] = tensor->strides ? tensor->strides[i] * view->itemsize : dense;
        __builtin_mul_overflow(dense, tensor->shape[i], &dense);
    }
    return md_view_measure(view);
}

int md_read_tensor(md_view *view, const dl_exchange *exchange, const md_view *previous)
{
    dl_tensor tensor;
    if (exchange->borrow(view->object, &tensor) || md_read_dlpack(view, &tensor))
        return md_defer_to_python();
    /* Leave a tensor whose bytes are not its values to Python, which says what to do. */
    if (md_torch_is_lazy(view->object) || (view->length && !tensor.data))
        return 1;
    view->traits |= MD_IS_TENSOR;
    return md_own_by_storage(view, view->object, previous) ? md_defer_to_python() : 0;
}
