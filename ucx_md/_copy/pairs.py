"""A copy as the engine takes it, in pairs of blocks, and the checks of overlap and status."""

from typing import Any, TypeAlias

from ucx_md._base import limits
from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._cuda import cuda
from ucx_md._native.api import lib

Side: TypeAlias = tuple[int, int, Any, bool]
"""An md_side: address, stride, indices or NULL, and whether it is host memory."""
Pair: TypeAlias = tuple[Side, Side, int, int]
"""An md_pair: destination, source, bytes in a block, and blocks."""


def check(operation: str, status: int, staging: int = 0) -> None:
    """Raise the error for a status of the copy engine's, unless it is success."""
    if status == lib.MD_CAPTURING:
        raise UnsupportedError(
            f"{operation} cannot run while its stream is capturing a graph, which would replay it "
            "after its buffers are gone; copy before or after the capture, or on another stream"
        )
    if status == lib.MD_NO_STAGING:
        raise limits.ram_exceeded(f"allocating pinned staging for {operation}", staging)
    if status == lib.MD_NO_MEMORY:
        raise limits.exceeded(f"listing the blocks of {operation}", "ram", None, None, None)
    cuda.check(operation, status)


def overlaps(operation: str, pairs: Any, on_host: bool) -> bool:
    """Tell whether a host copy reads bytes that it writes. Raise for any other overlap."""
    found = lib.md_find_overlap(pairs, len(pairs))
    if found == lib.MD_WRITES_TWICE:
        raise InvalidParamError(f"{operation}: two destinations overlap")
    if found == lib.MD_READS_WRITTEN and not on_host:
        raise InvalidParamError(
            f"{operation}: a source overlaps a destination, so the result would depend on the "
            "GPU's timing; go through a temporary buffer"
        )
    check(operation, min(found, 0))
    return bool(found)
