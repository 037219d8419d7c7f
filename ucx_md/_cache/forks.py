"""Registrations with `inherit=False`, and the warning for a fork that must copy many pins.

The kernel cannot share a pinned private page with a child, so `fork` copies each one at once.
"""

import mmap
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from ucx_md._base import fork_hooks, procfs
from ucx_md._base.limits import format_size
from ucx_md._base.log import warn_of_usage
from ucx_md._base.options import parse_bool
from ucx_md._base.types import MemoryType
from ucx_md._native import core

Range = tuple[int, int]  # the start and the end
R = TypeVar("R", bound=core.NativeRegistration)

_WORTH_A_WARNING = 256 << 20

_warned = False


def register(make: Callable[..., R], inherit: object, *arguments: object) -> R:
    """Return the registration `make(*arguments)`, left out of forked children unless `inherit`."""
    if inherit is True or parse_bool("inherit", inherit):
        return make(*arguments)
    registration = make(*arguments)
    try:
        registration._withhold(_own_pages(registration))
    except BaseException:
        registration.close()
        raise
    return registration


def _own_pages(registration: core.NativeRegistration) -> tuple[Range, ...]:
    """Return the host pages that have only the bytes of a registration's buffers."""
    # With neither a region nor an owner, nothing would show that the memory has changed hands.
    watched = bool(registration._domains)
    ranges = _merged(
        (view.address, view.address + view.length)
        for view in registration._views
        if view.mem_type is MemoryType.HOST
        and (watched or view.owner is not None)
        and _is_dense(view)
    )
    page = mmap.PAGESIZE
    rounded = ((start + -start % page, end - end % page) for start, end in ranges)
    return tuple((start, end) for start, end in rounded if start < end)


def _is_dense(view: core.View) -> bool:
    """Tell whether a view's elements leave no gap, in whatever order its dimensions are."""
    if view.contiguous:
        return True
    covered = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride > covered:
            return False
        covered += stride * (size - 1)
    return True


def _merged(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            start, last_end = merged.pop()
            end = max(end, last_end)
        merged.append((start, end))
    return merged


def _size(ranges: Iterable[Range]) -> int:
    return sum(end - start for start, end in _merged(ranges))


def _shared_mappings() -> list[Range]:
    lines = (line.split(maxsplit=2) for line in procfs.read("/proc/self/maps").split("\n")[:-1])
    edges = (fields[0].partition("-") for fields in lines if fields[1].endswith("s"))
    return [(int(start, 16), int(end, 16)) for start, _, end in edges]


def _bytes_to_copy() -> int:
    """Count the pinned bytes that a fork would copy now; 0 if they are too few to matter."""
    pinned = [
        (start, end)
        for domain, start, end in core.host_pins(_WORTH_A_WARNING)
        # A locked page is shared with the child like any other.
        if getattr(domain, "_md_host_pin", None) != "mlock"
    ]
    if not pinned:
        return 0
    spared = core.withheld_ranges() + _shared_mappings()
    return _size(pinned + spared) - _size(spared)


def _before_fork() -> None:
    global _warned
    for registration in core.withholding():
        # Reading this marks it stale if an owner has given its memory back to the heap, where the
        # bytes may be someone else's by now.
        _ = registration.valid
    if not _warned and (nbytes := _bytes_to_copy()) > _WORTH_A_WARNING:
        _warned = True
        warn_of_usage(
            f"this fork copies {format_size(nbytes)} of pinned memory into the child, which takes "
            "time and as much RAM again for each child. If children do not need the memory, pass "
            "inherit=False to register or alloc; if they do, use alloc(shared=True), or register "
            "after the fork; or start them with the spawn or forkserver method. ucx_md.flush() "
            "releases the pins that are idle"
        )


os.register_at_fork(before=fork_hooks.protected(_before_fork))
