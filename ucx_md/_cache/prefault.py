"""Bring a large range's pages in on threads before it is pinned, as a driver does so on only one.

This only saves time. Whatever goes wrong here is left for the domain's `pin` to meet and report.
"""

import mmap

from ucx_md._base import limits, resources
from ucx_md._base.errors import Error
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.ranges import align_ptr_range
from ucx_md._cache import host_pins
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native.api import lib

_WORTH_THREADS = 16 << 20  # absent bytes
_SLICE = 256 << 20  # the bytes a thread faults in between checks of the limits and of Ctrl-C
_OPERATION = "faulting pages in"


def before_pin(domain: MemoryDomain, start: int, end: int, write: bool) -> None:
    """Fault in what the domain's pin of a host range would, unless that pin is going to fail."""
    # Another domain may not bring the pages in at all, and its range may be far larger than RAM.
    method = getattr(domain, "_md_host_pin", None)
    if not method or lib.md_maps_absent(start, end) < _WORTH_THREADS:
        return
    if (threads := resources.usable_cpus()) == 1:
        return
    try:
        host_pins.check(method, _OPERATION, start, end, write, 0)
        start, length = align_ptr_range(start, end - start, mmap.PAGESIZE)
        for mapping in host_pins.mappings(_OPERATION, start, start + length):
            # A write fault would dirty a file's page, or copy it. And a read fault is of no use on
            # anonymous memory, where it only maps the page of zeros.
            if mapping.path or (write and "w" in mapping.rights):
                _bring_in(mapping.start, mapping.end, not mapping.path, threads)
    except Error as error:
        reraise_interrupt(error)


def _bring_in(start: int, end: int, write: bool, threads: int) -> None:
    for low in range(start, end, threads * _SLICE):
        high = min(low + threads * _SLICE, end)
        if low > start:  # other processes may have used up the free RAM since the last check
            limits.check_ram(_OPERATION, lib.md_maps_absent(low, high))
        if lib.md_pages_bring_in(low, high - low, write, threads):
            return
