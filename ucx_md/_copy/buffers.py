"""`copy`: checks that two buffers match, and describes their bytes to the engine."""

import itertools
import math

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.types import MemoryType
from ucx_md._copy import usage
from ucx_md._copy.pairs import Pair
from ucx_md._copy.submit import submit
from ucx_md._copy.transfer import Transfer
from ucx_md._native import core
from ucx_md._native.api import ffi

_HOST = MemoryType.HOST


def views_of(operation: str, dst: object, src: object) -> list[core.View]:
    """Inspect two buffers or two lists of them: each destination, then its source."""
    if not isinstance(dst, list | tuple):
        views = [core.inspect(dst), core.inspect(src)]
    elif isinstance(src, list | tuple) and len(dst) == len(src):
        views = [core.inspect(each) for pair in zip(dst, src, strict=True) for each in pair]
    else:
        given = f"{len(src)} sources" if isinstance(src, list | tuple) else "no list of sources"
        raise InvalidParamError(f"{operation}: a list of {len(dst)} destinations, but {given}")
    for view in views[::2]:
        view.check_writable(operation)
    for view in views:
        view.check_mapped(operation)
    return views


def copy(dst: object, src: object, *, stream: object = None) -> Transfer:
    """Copy the bytes of a buffer, or of each in a list, by the fastest path.

    Without `stream` the copy follows the work that is queued on the buffers' own streams, and is
    complete on return. With one it is queued there, and keeps both sides alive until it has run;
    only pageable memory blocks the caller.
    """
    views = views_of("copy", dst, src)
    pairs: list[Pair] = []
    for index in range(0, len(views), 2):
        dst_view, src_view = views[index], views[index + 1]
        if dst_view.contiguous and src_view.contiguous and dst_view.length == src_view.length:
            if dst_view.length:
                dst_side = (dst_view.address, 0, ffi.NULL, dst_view.mem_type is _HOST)
                src_side = (src_view.address, 0, ffi.NULL, src_view.mem_type is _HOST)
                pairs.append((dst_side, src_side, dst_view.length, 1))
        else:
            pairs += _strided(dst_view, src_view)
        usage.warn_of_values("copy", dst_view, src_view)
    return submit("copy", views, pairs, stream)


def _layout(view: core.View) -> list[tuple[int, int]]:
    """Return the stride and size of each dimension, leaving out those of size 1.

    An element's own bytes count as the last dimension.
    """
    dimensions = [*zip(view.strides, view.shape, strict=True), (1, view.itemsize)]
    return [(stride, size) for stride, size in dimensions if size != 1]


def rows_of(view: core.View) -> tuple[int, list[tuple[int, int]]]:
    """Return the length of a view's rows, which are its runs of adjacent bytes, and their grid.

    The grid is a stride and a count for each dimension, smallest stride first. Dimensions that
    continue one another are merged, so evenly spaced rows have one and a dense view has none.
    """
    length = 1
    grid: list[tuple[int, int]] = []
    for stride, size in sorted((abs(stride), size) for stride, size in _layout(view)):
        if stride == length and not grid:
            length *= size
        elif grid and stride == math.prod(grid[-1]):
            grid[-1] = (grid[-1][0], grid[-1][1] * size)
        else:
            grid.append((stride, size))
    return length, grid


def _strided(dst: core.View, src: core.View) -> list[Pair]:
    """Describe a copy between two views that have gaps, and must have the same layout."""
    sizes = [math.prod(view.shape) * view.itemsize for view in (dst, src)]
    if sizes[0] != sizes[1]:
        raise InvalidParamError(
            f"copy: the destination has {sizes[0]} bytes and the source {sizes[1]}; "
            "slice the larger one"
        )
    if _layout(dst) != _layout(src):
        raise InvalidParamError(
            f"copy: the layouts differ: shape {dst.shape} with strides {dst.strides} from shape "
            f"{src.shape} with strides {src.strides}; make both contiguous, or use copy_blocks"
        )
    length, grid = rows_of(dst)
    reach = length
    for stride, size in grid:
        if stride < reach:
            raise InvalidParamError(
                f"copy: with strides {dst.strides} the destination's elements overlap or "
                "interleave; make both contiguous"
            )
        reach += stride * (size - 1)
    (stride, count), *outer = grid or [(0, 1)]
    return [
        (
            (dst.address + offset, stride, ffi.NULL, dst.mem_type is _HOST),
            (src.address + offset, stride, ffi.NULL, src.mem_type is _HOST),
            length,
            count,
        )
        for offset in map(sum, itertools.product(*(range(0, s * n, s) for s, n in outer)))
    ]
