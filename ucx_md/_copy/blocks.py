"""`copy_blocks`, and the ways in which it and a plan divide buffers into blocks."""

import math
import operator
from typing import Any, NamedTuple

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.options import parse_size
from ucx_md._copy import buffers, usage
from ucx_md._copy.transfer import Transfer
from ucx_md._native import core

_LARGEST = 2**63 - 1  # C takes signed numbers, and no buffer is this large


class Blocks(NamedTuple):
    length: int  # of a block; 0 if a block is an index along a dimension
    dst: int  # each side's stride, or its dimension
    src: int
    pad: int | None


def _integer(operation: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or abs(value) > _LARGEST:
        raise InvalidParamError(f"{operation}: {name} must be an integer, not {value!r}")
    return operator.index(value)


def divide(
    operation: str,
    dim: int | tuple[int, int] | None,
    block_bytes: int | str | None,
    strides: tuple[int | str | None, int | str | None],
    pad: int | None,
) -> Blocks:
    """Check the arguments that say what a block is. `strides` has the destination's first."""
    if (dim is None) == (block_bytes is None):
        raise InvalidParamError(
            f"{operation}: pass one of dim and block_bytes, to say what a block is"
        )
    pad = None if pad is None else _integer(operation, "pad", pad)
    if dim is not None:
        if strides != (None, None):
            raise InvalidParamError(f"{operation}: with dim, the strides are the arrays' own")
        dst, src = dim if isinstance(dim, tuple | list) and len(dim) == 2 else (dim, dim)
        return Blocks(0, _integer(operation, "dim", dst), _integer(operation, "dim", src), pad)
    length = parse_size("block_bytes", block_bytes)
    if not length:
        raise InvalidParamError(f"{operation}: block_bytes must be at least 1")
    steps = []
    for name, given in zip(("dst_stride", "src_stride"), strides, strict=True):
        steps.append(step := length if given is None else parse_size(name, given))
        if step < length:
            raise InvalidParamError(
                f"{operation}: {name} ({step}) is below block_bytes ({length}); "
                "strides are in bytes"
            )
    return Blocks(min(length, _LARGEST), min(steps[0], _LARGEST), min(steps[1], _LARGEST), pad)


def copy_blocks(
    dst: object,
    src: object,
    *,
    dst_blocks: object,
    src_blocks: object,
    block_bytes: int | str | None = None,
    dst_stride: int | str | None = None,
    src_stride: int | str | None = None,
    stream: object = None,
    dim: int | tuple[int, int] | None = None,
    pad: int | None = None,
) -> Transfer:
    """Copy block `src_blocks[i]` of `src` to block `dst_blocks[i]` of `dst`, for each i.

    - `dst`, `src`: two buffers, or two trees whose buffers share the indices.
    - `dst_blocks`, `src_blocks`: sequences or integer arrays, which may be reused on return.
    - `dim`: block n is index n along this dimension, whatever the strides. A pair gives the
      destination's dimension and then the source's.
    - `block_bytes`: in place of `dim`, the size of a block: any size, at any alignment.
    - `dst_stride`, `src_stride`: with `block_bytes`, block n starts n strides into its buffer. The
      default is `block_bytes`.
    - `pad`: a pair of indices that has this value on either side is passed over.
    - `stream`: as for `copy`.
    """
    for name, indices in (("dst_blocks", dst_blocks), ("src_blocks", src_blocks)):
        if indices is None:
            raise TypeError(f"{name} must be a sequence or an array of integers")
    blocks = divide("copy_blocks", dim, block_bytes, (dst_stride, src_stride), pad)
    pairs = buffers.pairs_of("copy_blocks", dst, src, blocks)
    transfer: Transfer = pairs.run(dst_blocks, src_blocks, stream)
    return transfer


def check_rows(
    operation: str, dst: core.View, src: core.View, length: int, dst_stride: int, src_stride: int
) -> None:
    """Check blocks that are counted in bytes against views that are not contiguous."""
    for side, view, stride in (("dst", dst, dst_stride), ("src", src, src_stride)):
        if not view.contiguous and not _has_rows(view, stride, length):
            raise InvalidParamError(
                f"{operation}: {side} has gaps (shape {view.shape}, strides {view.strides}), so "
                f"blocks that are counted in bytes must be its rows: pass their size and "
                f"{side}_stride, or pass dim"
            )
    usage.warn_of_block_order(dst, src, dst_stride, src_stride)


def _has_rows(view: core.View, stride: int, length: int) -> bool:
    """Tell whether blocks of this size and stride cover only the view's own elements."""
    row = view.itemsize
    outer = sorted((s, n) for s, n in zip(view.strides, view.shape, strict=True) if n != 1)
    while outer and outer[0][0] == row:
        row *= outer.pop(0)[1]
    pitch = outer[0][0] if outer else 0
    evenly = all(s == pitch * math.prod(n for _, n in outer[:i]) for i, (s, _) in enumerate(outer))
    fits = not outer or (evenly and length <= row <= pitch and stride % pitch == 0)
    return fits and min(view.strides) >= 0
