"""Asking the domains about themselves, and about the memory that they detect."""

import functools
from collections.abc import Callable

from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.log import log
from ucx_md._base.types import DomainInfo, MemInfo, MemoryType
from ucx_md._cuda import cuda
from ucx_md._domains import discovery, variables
from ucx_md._domains.base import detectors
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core


def domains() -> list[DomainInfo]:
    """List every installed domain, with its attributes or the reason why it is unavailable."""
    variables.warn_of_misspelt_variables()
    discovery.entry_points.cache_clear()
    _open_detectors.cache_clear()
    return list(discovery.listing())


def _detects_by_itself(plugin: type[MemoryDomain]) -> bool:
    """Tell whether a plugin has an `identify` of its own, other than the core's CUDA query."""
    return plugin.identify not in (MemoryDomain.identify, cuda.identify)


@functools.cache
def _open_detectors(generation: int) -> None:
    """Open the plugins that detect memory. `generation` makes a forked child open its own."""
    for name, plugin in discovery.plugins():
        if _detects_by_itself(plugin):
            discovery.describe(name)


def open_detectors() -> list[MemoryDomain]:
    """List the open domains that detect memory, those made by the user included."""
    _open_detectors(core.generation())
    alive = (reference() for reference in list(detectors().values()))
    usable = (each for each in alive if isinstance(each, MemoryDomain) and not each._md_closed)
    return [each for each in usable if _detects_by_itself(type(each))]


def _detect(address: int, length: int) -> tuple[MemoryDomain, MemInfo] | None:
    for domain in open_detectors():
        try:
            if (info := domain.identify(address, length)) is not None:
                return domain, info
        except Exception as error:
            reraise_interrupt(error)
            log(f"{domain.name} failed to identify the memory at {address:#x}")
    return None


def identify(address: int, length: int) -> MemInfo | None:
    """Describe device memory, or return None for any other.

    The CUDA driver is asked directly, because opening a CUDA domain would start the driver.
    """
    if (info := cuda.identify(address, length)) is not None:
        return info
    found = _detect(address, length)
    return found[1] if found else None


def locate(address: int, length: int) -> tuple[MemoryType, int | None]:
    """Return the type and device of a range. What no domain detects is host memory."""
    info = identify(address, length) if length else None
    return (info.mem_type, info.device) if info else (MemoryType.HOST, None)


def buffer_id(
    mem_type: MemoryType, address: int, length: int
) -> tuple[Callable[[int], int | None], int, int, int] | None:
    """Return what the cache needs to check later that a range of a plugin's memory is fresh.

    That is the plugin's `buffer_id` hook, the allocation's start and end, and its id now. The
    result is None if no plugin gives an id for the whole range.
    """
    found = _detect(address, length)
    if found is None:
        return None
    domain, info = found
    start, end = info.base_address, info.base_address + info.alloc_length
    if info.mem_type is not mem_type or address < start or end < address + length:
        return None
    number = domain.buffer_id(start)
    return None if number is None else (domain.buffer_id, start, end, number)
