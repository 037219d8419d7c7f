"""The `nixl` domain: registrations in a NIXL agent of the user's."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import ucx_md
from ucx_md import Access, MemoryType
from ucx_md_nixl._table import Entry, Table, is_refusal, table_of

__all__ = ["NixlDomain"]

_SEGMENTS = {MemoryType.HOST: "DRAM", MemoryType.CUDA: "VRAM"}
_AGENT = ("backend_mems", "get_reg_descs", "register_memory", "deregister_memory")


class NixlError(ucx_md.DriverError, ucx_md.OutOfMemoryError):
    """A refusal by NIXL, which gives one status for every cause.

    The cause may be a lack of memory. So this is also an `OutOfMemoryError`, which makes the core
    release idle regions and try again.
    """

    status = ucx_md.DriverError.status


class NixlDomain(ucx_md.MemoryDomain):
    """Registers memory with every backend of `agent`, a `nixl_agent`, and keeps that alive.

    Host memory is `DRAM` with device 0, and CUDA memory is `VRAM` with its GPU's ordinal. If one
    backend that takes the type refuses, `register` raises and names it; NIXL alone reports success
    if any agrees. NIXL gives one status for every refusal. So idle regions are released and the
    call is repeated; if it fails again, the error is both a `DriverError` and an
    `OutOfMemoryError`, and NIXL's log has the cause.

    Host memory reaches the agent with no CUDA context current; the thread's contexts are put back
    afterwards. Given one, UCX would also pin that memory for CUDA. Such a pin refuses overlapping
    regions, and changes how every library's copies treat the range, so it must not sit idle in a
    cache.

    Each buffer lies in one region, because NIXL cannot transfer across two. Where a small region
    lies inside a larger one, NIXL does not find the larger one's tail; the domain then registers
    that tail as well, for as long as both exist.

    An interrupt undoes a registration and finishes a release. NIXL cannot say whether an
    interrupted registration reached it, so if the very same range was already open, undoing may
    remove that one's entry. Transfers to it then fail until it is closed, flushed and registered
    again.
    """

    name = "nixl"
    # Regions with remote rights may stay idle. NIXL does not revoke a peer's access, so releasing
    # them early would protect nothing.
    cache_remote = True

    def __init__(self, *, agent: Any = None) -> None:
        if agent is None:
            raise ucx_md.NoDeviceError(
                'it wraps an agent of yours: ucx_md.open_domain("nixl", agent=nixl_agent(...))'
            )
        if not all(hasattr(agent, name) for name in _AGENT):
            raise ucx_md.InvalidParamError(f"agent={agent!r}: use a nixl.nixl_agent")
        offered = {segment for each in agent.backend_mems.values() for segment in each}
        self._types = frozenset(t for t, name in _SEGMENTS.items() if f"{name}_SEG" in offered)
        if not self._types:
            raise ucx_md.NoDeviceError(
                "the NIXL agent has no backend that registers memory; create one first, such as UCX"
            )
        self._table = table_of(agent)

    def describe(self) -> ucx_md.MdAttr:
        return ucx_md.MdAttr(
            flags=ucx_md.MdFlag.REG | ucx_md.MdFlag.NEED_MEMH,
            reg_mem_types=self._types,
            cache_mem_types=self._types,
        )

    @property
    def lock(self) -> AbstractContextManager[None]:
        """A lock that keeps this package's calls out of the agent during a `with` block. It nests.

        A region may be released on any thread, so take the lock around your own calls to the agent,
        unless its config has `sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT`. A region that
        another thread releases meanwhile is deregistered when you leave the block.
        """
        return self._own_table()

    def _own_table(self) -> Table:
        if self._table.pid != os.getpid():
            raise ucx_md.UnsupportedError(
                "the NIXL agent is the parent process's; make one in this process, "
                "and open a domain on that"
            )
        return self._table

    def pin(self, span: ucx_md.Span, access: Access) -> Entry:
        return self.pin_many([(span, access)])[0]

    def pin_many(self, requests: Sequence[tuple[ucx_md.Span, Access]]) -> list[Entry]:
        table, entries = self._own_table(), [_entry(span) for span, _ in requests]
        try:
            table.add(entries)
        except Exception as error:
            if not is_refusal(error):
                raise
            segment, _, start, end = entries[0]
            others = f" and {len(entries) - 1} more ranges" if len(entries) > 1 else ""
            raise NixlError(
                f"NIXL cannot register {end - start} bytes of {segment} at {start:#x}{others}: "
                f"{error}; its log has the cause, such as ulimit -l or a UCX without CUDA"
            ) from error
        return entries

    def unpin(self, handle: Entry) -> None:
        # Queue the entry before any other call, so that an interrupt cannot lose it.
        try:
            self._table.released.append(handle)
            self._table.tidy()
        finally:
            self._table.tidy()  # finish what an interrupt has left

    def unpin_many(self, handles: Sequence[Entry]) -> None:
        try:
            self._table.released.extend(handles)
            self._table.tidy()
        finally:
            self._table.tidy()


def _entry(span: ucx_md.Span) -> Entry:
    segment = _SEGMENTS[span.mem_type or MemoryType.HOST]
    return Entry(segment, span.device or 0, span.address, span.address + span.length)
