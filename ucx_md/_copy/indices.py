"""The block indices that md/py/copy/indices.c leaves to Python."""

from collections.abc import Sequence
from typing import Any

from ucx_md._base import limits
from ucx_md._base.errors import InvalidParamError
from ucx_md._base.types import CUDA_TYPES, MemoryType, Span
from ucx_md._copy import usage
from ucx_md._native import core

# Above this many indices, check that they fit in RAM: a range or a broadcast array can name more.
_MANY = 1 << 22


def prepare(name: str, indices: Any, stream: object, may_stay_on_gpu: bool) -> tuple[object, bool]:
    """Return the indices as a tuple or a View, and whether a View's integers are signed."""
    if isinstance(indices, Sequence) and not isinstance(indices, memoryview | str):
        if isinstance(indices, range) and indices[_MANY:]:
            count = (indices[-1] - indices[0]) // indices.step + 1
            limits.check_ram(f"reading {name}", 48 * count)  # each is an int in a tuple first
        return tuple(indices), True
    try:
        view = core.inspect(indices)
    except TypeError:
        raise TypeError(f"{name} must be a sequence or an array of integers") from None
    if len(view.shape) != 1:
        raise InvalidParamError(f"{name} must have one dimension, not the shape {view.shape}")
    if not view.length:
        return (), True
    usage.warn_of_mask("copy_blocks", view)
    kind = view.dtype.kind
    if kind not in ("i", "u") or isinstance(view.object, Span):
        raise TypeError(f"{name} must hold integers, in this machine's byte order")
    if view.shape[0] > _MANY:
        limits.check_ram(f"reading {name}", 8 * view.shape[0])
    if view.mem_type is not MemoryType.HOST and not (
        may_stay_on_gpu and view.mem_type in CUDA_TYPES
    ):
        view = _download(view, stream)
    return view, kind == "i"


def _download(view: core.View, stream: object) -> core.View:
    """Copy indices from a GPU to the host, where they are checked before the copy starts."""
    whole = Span(view.address, view.length, mem_type=view.mem_type, device=view.device)
    fetched = core.inspect(bytearray(view.length))
    core.copy(fetched, whole, view.stream if stream is None else stream).wait()
    layout = fetched.address + view.first - view.address, view.shape, view.strides, view.itemsize
    return core.view_of_fields(fetched, None, "none", layout, MemoryType.HOST, None, True, None)
