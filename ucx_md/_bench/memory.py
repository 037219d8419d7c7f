"""Size the large allocations that the rows make, and check that they hold bytes."""

import os
from typing import Any

import ucx_md
from ucx_md._base import resources
from ucx_md._bench.measure import check

_PAGE = 4096


def fitting_size(wanted: int) -> int:
    """Return `wanted`, or the power of two that leaves this machine room to spare."""
    rooms = [room.available for room in (resources.ram_room(), resources.cgroup_room()) if room]
    return min(wanted, 1 << (min(rooms, default=8 << 30) * 2 // 3).bit_length() - 1)


def check_round_trip(first: Any, last: Any, gpu: bool) -> None:
    """Send new bytes from one page to another, through the GPU if there is one."""
    memoryview(first)[:] = data = os.urandom(_PAGE)
    with ucx_md.alloc(_PAGE, mem_type="cuda" if gpu else "host", domains=()) as between:
        ucx_md.copy(between, first)
        ucx_md.copy(last, between)
    check(bytes(last) == data, "a copy within new memory")


def check_ends(buffer: ucx_md.Buffer, gpu: bool) -> None:
    """Send new bytes from a Buffer's first page to its last."""
    first, last = (buffer.view(_PAGE, "uint8", at) for at in (0, buffer.length - _PAGE))
    check_round_trip(first, last, gpu)
