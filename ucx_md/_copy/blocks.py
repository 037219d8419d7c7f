"""`copy_blocks`: checks indices and strides, and describes the blocks to the engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ucx_md._base import limits
from ucx_md._base.errors import InvalidParamError
from ucx_md._base.options import parse_size
from ucx_md._base.types import MemoryType, Span
from ucx_md._copy import buffers, usage
from ucx_md._copy.pairs import Side
from ucx_md._copy.submit import submit
from ucx_md._copy.transfer import Transfer
from ucx_md._native import core
from ucx_md._native.api import ffi

# Above this many indices, check that they fit in RAM: a range or a broadcast array can name more.
_MANY = 1 << 22


class _Indices(NamedTuple):
    data: bytes
    lowest: int
    highest: int


def copy_blocks(
    dst: object,
    src: object,
    *,
    dst_blocks: object,
    src_blocks: object,
    block_bytes: int | str,
    dst_stride: int | str | None = None,
    src_stride: int | str | None = None,
    stream: object = None,
) -> Transfer:
    """Copy block `src_blocks[i]` of `src` to block `dst_blocks[i]` of `dst`, for each i.

    Block n starts `n * stride` bytes into its buffer; a stride defaults to `block_bytes`. `dst`
    and `src` may be equal-length lists that share the indices. The indices, sequences or integer
    arrays, may be reused on return. `stream` is as for `copy`.
    """
    length = parse_size("block_bytes", block_bytes)
    if not length:
        raise InvalidParamError("copy_blocks: block_bytes must be at least 1")
    dst_step = _stride("dst", dst_stride, length)
    src_step = _stride("src", src_stride, length)
    views = buffers.views_of("copy_blocks", dst, src)
    dst_indices = _read("dst_blocks", dst_blocks, stream)
    src_indices = _read("src_blocks", src_blocks, stream)
    count = len(dst_indices.data) // 8
    if len(src_indices.data) != len(dst_indices.data):
        raise InvalidParamError(
            f"copy_blocks: {count} dst_blocks, but {len(src_indices.data) // 8} src_blocks"
        )
    if not count:
        return submit("copy_blocks", views, [], stream)
    dst_array, src_array = (
        ffi.from_buffer("int64_t[]", each.data) for each in (dst_indices, src_indices)
    )
    pairs = [
        (
            _side("dst", views[index], dst_indices, dst_array, dst_step, length),
            _side("src", views[index + 1], src_indices, src_array, src_step, length),
            length,
            count,
        )
        for index in range(0, len(views), 2)
    ]
    if pairs and (repeated := core.find_repeat(dst_indices.data, dst_indices.highest)) is not None:
        raise InvalidParamError(f"copy_blocks: destination block {repeated} is repeated")
    for dst_view, src_view in zip(views[::2], views[1::2], strict=True):
        usage.warn_of_values("copy_blocks", dst_view, src_view)
        usage.warn_of_block_order(dst_view, src_view, dst_step or length, src_step or length)
    return submit("copy_blocks", views, pairs, stream)


def _stride(side: str, given: int | str | None, length: int) -> int | None:
    stride = None if given is None else parse_size(f"{side}_stride", given)
    if stride is not None and stride < length:
        raise InvalidParamError(
            f"copy_blocks: {side}_stride ({stride}) is below block_bytes ({length}); "
            "strides are in bytes"
        )
    return stride


def _side(
    side: str, view: core.View, indices: _Indices, array: Any, stride: int | None, length: int
) -> Side:
    if not view.contiguous and not _has_rows(view, stride or length, length):
        raise InvalidParamError(
            f"copy_blocks: {side} has gaps (shape {view.shape}, strides {view.strides}), so its "
            f"blocks must be its rows: pass their size and {side}_stride, or the whole base array"
        )
    stride = stride or length
    blocks = (view.length - length) // stride + 1 if view.length >= length else 0
    for index in (indices.lowest, indices.highest):
        if not 0 <= index < blocks:
            raise InvalidParamError(
                f"copy_blocks: index {index} in {side}_blocks is out of range: {side} has "
                f"{blocks} blocks of {length} bytes, {stride} apart"
            )
    return view.address, stride, array, view.mem_type is MemoryType.HOST


def _has_rows(view: core.View, stride: int, length: int) -> bool:
    """Tell whether blocks of this size and stride cover only the view's own elements."""
    row, grid = buffers.rows_of(view)
    fits = all(length <= row <= pitch and stride % pitch == 0 for pitch, _ in grid)
    return fits and len(grid) <= 1 and min(view.strides) >= 0


def _read(name: str, indices: Any, stream: object) -> _Indices:
    if isinstance(indices, Sequence) and not isinstance(indices, memoryview | str):
        if isinstance(indices, range) and indices[_MANY:]:
            count = (indices[-1] - indices[0]) // indices.step + 1
            limits.check_ram(f"reading {name}", 48 * count)  # each is an int in a tuple first
        return _Indices(*core.read_indices(tuple(indices), True))
    try:
        view = core.inspect(indices)
    except TypeError:
        raise TypeError(f"{name} must be a sequence or an array of integers") from None
    if len(view.shape) != 1:
        raise InvalidParamError(f"{name} must have one dimension, not the shape {view.shape}")
    usage.warn_of_mask("copy_blocks", view)
    signed = _is_signed(name, view) if view.length else True
    if view.shape[0] > _MANY:
        limits.check_ram(f"reading {name}", 8 * view.shape[0])
    if view.mem_type is not MemoryType.HOST and view.length:
        view = _download(view, stream)
    return _Indices(*core.read_indices(view, signed))


def _is_signed(name: str, view: core.View) -> bool:
    kind = view.dtype.kind
    if kind not in ("i", "u") or isinstance(view.object, Span):
        raise TypeError(f"{name} must hold integers, in this machine's byte order")
    return kind == "i"


def _download(view: core.View, stream: object) -> core.View:
    """Copy indices from a GPU to the host, where they are checked before the copy starts."""
    whole = Span(view.address, view.length, mem_type=view.mem_type, device=view.device)
    fetched = core.inspect(bytearray(view.length))
    buffers.copy(fetched, whole, stream=view.stream if stream is None else stream).wait()
    first = fetched.address + view.first - view.address
    layout = first, view.shape, view.strides, view.itemsize
    return core.view_of_fields(fetched, None, "none", layout, MemoryType.HOST, None, True, None)
