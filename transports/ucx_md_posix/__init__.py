"""The posix domain: host memory that other processes can map, on sealed memfds."""

import functools
import os
import struct
import weakref
from dataclasses import dataclass

from ucx_md import (
    InvalidParamError,
    MdAttr,
    MdFlag,
    MemoryDomain,
    MemoryType,
    Region,
    Span,
    StaleError,
    cuda,
    peers,
)
from ucx_md_posix._segment import OwnSegment, Segment, import_segment

__all__ = ["PosixDomain"]

_KEY = struct.Struct("<QQ")  # the segment's address and size; the ticket follows
_TICKET_BYTES = 48

# The segments by ticket. It has this process's own as well as the imported ones, so that no segment
# is mapped twice.
_segments: dict[bytes, weakref.ref[Segment]] = {}
os.register_at_fork(after_in_child=_segments.clear)


def _list(ticket: bytes, segment: Segment) -> Segment:
    """List a segment until it dies, unless the ticket has one. Return the one that is listed."""
    # The callback is C code. A WeakValueDictionary's would swallow a signal handler's exception.
    reference = weakref.ref(segment, functools.partial(_segments.pop, ticket))
    return _segments.setdefault(ticket, reference)() or segment


@dataclass(slots=True)
class _Allocation:
    segment: OwnSegment | None


@dataclass(slots=True)
class _Import:
    segment: Segment | None
    shift: int


class PosixDomain(MemoryDomain):
    """Allocates shareable host memory: a memfd, sealed against resizing.

    It has no name in any file system, so none can leak. Each allocation takes a descriptor.
    """

    name = "posix"

    def describe(self) -> MdAttr:
        host = frozenset({MemoryType.HOST})
        return MdAttr(
            flags=MdFlag.ALLOC | MdFlag.NEED_RKEY | MdFlag.RKEY_PTR,
            alloc_mem_types=host,
            access_mem_types=host,
            max_reg=0,
            max_alloc=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            rkey_packed_size=_KEY.size + _TICKET_BYTES,
        )

    def allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> Region:
        segment = OwnSegment(length, alignment)
        return Region(segment.address, segment.size, _Allocation(segment))

    def free(self, handle: _Allocation) -> None:
        segment, handle.segment = handle.segment, None
        if segment is not None:
            _segments.pop(segment.withdraw(), None)

    def pack(self, handle: _Allocation, span: Span) -> bytes:
        segment = handle.segment
        if segment is None:
            raise StaleError(f"the shared memory at {span.address:#x} was freed")
        ticket = segment.offer()
        _list(ticket, segment)
        return _KEY.pack(segment.address, segment.size) + ticket

    def unpack(self, data: bytes, span: Span) -> _Import:
        if len(data) < _KEY.size + _TICKET_BYTES:
            raise InvalidParamError(f"the key is truncated: {len(data)} bytes for posix")
        (base, size), ticket = _KEY.unpack_from(data), data[_KEY.size :]
        reference = _segments.get(ticket)
        segment = reference() if reference else None
        if segment is None:
            segment = _list(ticket, import_segment(peers.fetch(ticket), base))
        if size != segment.size or not base <= span.address <= base + size - span.length:
            raise InvalidParamError("the key was altered: its range is not in its segment")
        return _Import(segment, segment.address - base)

    def pointer(self, handle: _Import, address: int) -> int:
        return address + handle.shift

    def release(self, handle: _Import) -> None:
        handle.segment = None

    def synchronize(self, span: Span) -> None:
        # A GPU copy can still be queued only if the memory is pinned for CUDA.
        if cuda.pinned_range(span.address):
            with cuda.context(address=span.address):
                cuda.call("cuCtxSynchronize")

    def drain(self, span: Span) -> None:
        """Do not wait. This runs in the background, where `synchronize` would break a capture."""
