"""For plugins: the machine's limits, and errors that name the one that was hit."""

from ucx_md._base.errors import OutOfMemoryError
from ucx_md._base.limits import (
    check_ram,
    descriptors_exceeded,
    exceeded,
    format_size,
    memlock_exceeded,
    ram_exceeded,
)
from ucx_md._native.api import lib

__all__ = [
    "check_pinnable",
    "check_ram",
    "descriptors_exceeded",
    "exceeded",
    "format_size",
    "memlock_exceeded",
    "ram_exceeded",
]

_WORTH_CHECKING = 64 << 20  # below this, reading the limits would slow a pin noticeably


def check_pinnable(operation: str, address: int, length: int) -> None:
    """Like `check_ram`, for an `operation` that pins `length` bytes at `address`.

    Only pages that are not yet in RAM count, and a range under 64 MiB is not checked.
    """
    if length < _WORTH_CHECKING:
        return
    try:
        check_ram(operation, length)
    except OutOfMemoryError:
        check_ram(operation, lib.md_maps_absent(address, address + length))
