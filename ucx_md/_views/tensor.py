"""The view of a torch tensor that C could not read."""

import sys
from typing import Any

from ucx_md._base.errors import StaleError, UnsupportedError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import MemoryType
from ucx_md._native import core


def view_of(tensor: Any) -> core.View:
    """Read a tensor through torch's Python API, or raise the reason why it has no plain bytes.

    C leaves a tensor to this if its bytes are not its values, or if this torch cannot be read in C.
    """
    torch = sys.modules["torch"]
    place = tensor.device.type
    if hasattr(tensor, "to_local"):
        raise UnsupportedError(
            f"a {type(tensor).__name__} has no memory of its own, as its values are spread over "
            "the ranks; pass its to_local()"
        )
    if tensor.is_nested:
        raise UnsupportedError("a nested tensor is no range of bytes; pass its unbind()")
    if tensor.layout != torch.strided or place not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"a {tensor.layout} tensor on {tensor.device} is no range of bytes; "
            "pass a dense CPU or CUDA tensor"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise UnsupportedError(
            "this tensor's conjugation or sign is not in its bytes; "
            "call resolve_conj() and resolve_neg() first"
        )
    if tensor.is_quantized:
        raise UnsupportedError(
            "a quantized tensor's scale and zero point are not in its bytes; "
            "pass its int_repr(), or dequantize() it first"
        )
    try:
        address, stored = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
    except RuntimeError as error:
        reraise_interrupt(error)
        raise UnsupportedError(f"this {type(tensor).__name__} has no memory: {error}") from None
    if tensor.numel() and not stored:
        raise StaleError(f"this {type(tensor).__name__} has no memory: its storage is empty")
    mem_type, size, stream = MemoryType.HOST, tensor.element_size(), None
    if place == "cuda":
        mem_type = MemoryType.ROCM if torch.version.hip else MemoryType.CUDA
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
    device = tensor.device.index if place == "cuda" else None
    layout = address, tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size
    return core.view_of_fields(tensor, tensor, "storage", layout, mem_type, device, False, stream)
