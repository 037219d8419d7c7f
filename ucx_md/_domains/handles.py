"""UCT's handles: `MemoryHandle` and `RemoteKey`."""

import bisect
import dataclasses
import functools
import weakref
from typing import Any

from ucx_md._base import threads
from ucx_md._base.errors import StaleError
from ucx_md._base.per_process import PerProcess
from ucx_md._base.types import MemoryType, Span
from ucx_md._native import core


class Handle:
    """A range that a domain keeps for its user, until the handle is released or collected."""

    def __init__(self, domain: Any, span: Span) -> None:
        self._undo = core.UndoStack()
        self._generation = core.generation()
        self._domain = domain
        self._place(span)
        self.handle: object = None

    def _place(self, span: Span) -> None:
        self._span = span
        self.address = span.address
        self.length = span.length

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {self._domain.name}: {self.length} B at {self.address:#x}>"
        )


class MemoryHandle(Handle):
    """UCT's memh, which `mem_reg` or `mem_alloc` of a `domain` makes for a `span` of memory.

    It has that range's `address` and `length`, and the domain's own `handle`. If several pins make
    up the range, `handle` is that of the first.
    """

    _allocated = False
    _registration: core.NativeRegistration | None = None

    def _pin(self, access: Any) -> None:
        """Pin the range in a region that never stays idle, and is shared only if exclusive."""
        registration = _uncached()._register_private(self._span, self._domain, access, "exact")
        self._undo.push(registration.close)
        self._registration, (view,) = registration, registration._views
        self._span = dataclasses.replace(self._span, mem_type=view.mem_type, device=view.device)
        self.handle = self._pieces(self._span)[0][0]

    def _pieces(self, span: Span) -> list[tuple[object, Span]]:
        """Cut a part of the range where its pins meet, and give each piece its pin's handle."""
        if self._registration is None:
            return [(self.handle, span)]
        pieces = []
        start, end = span.address, span.address + span.length
        regions = self._registration._regions(self._domain)
        for address, length, handle in sorted(regions, key=lambda each: each[0]):
            stop = min(address + length, end)
            if start < stop:
                piece = dataclasses.replace(span, address=start, length=stop - start)
                pieces.append((handle, piece))
                start = stop
        if start < end:
            raise StaleError(f"the memory of {self!r} was unmapped or freed")
        return pieces


class RemoteKey(Handle):
    """UCT's rkey, which `rkey_unpack` of a `domain` makes for a `span` of a peer's memory.

    It has the owner's `address` and `length`, and the domain's own `handle`.
    """

    _data = b""


class _UncachedContext(core.Context):
    def __init__(self) -> None:
        self._set_up(False, 0, 0)


_uncached = PerProcess(_UncachedContext)


class _Shareable:
    """Shareable memory of domains that cannot register it, which `export` finds by its address.

    Freeing takes no lock, so a freed allocation stays listed until a later call meets it.
    """

    def __init__(self) -> None:
        self._lock = threads.RLock()
        self._starts: list[tuple[MemoryType, int]] = []  # in order
        # Not a WeakValueDictionary, whose callback is Python code and may swallow an interrupt.
        self._handles: dict[tuple[MemoryType, int], weakref.ref[MemoryHandle]] = {}

    def add(self, memh: MemoryHandle) -> None:
        assert memh._span.mem_type is not None
        start = memh._span.mem_type, memh.address
        with self._lock:
            if len(self._starts) > 2 * len(self._handles):
                self._starts = sorted(self._handles.copy())
            self._handles[start] = weakref.ref(memh, functools.partial(self._handles.pop, start))
            index = bisect.bisect_left(self._starts, start)
            if self._starts[index : index + 1] != [start]:
                self._starts.insert(index, start)

    def around(self, mem_type: MemoryType, address: int, length: int) -> MemoryHandle | None:
        """Return the live allocation that contains a range, if there is one."""
        with self._lock:
            while index := bisect.bisect_right(self._starts, (mem_type, address)):
                start = self._starts[index - 1]
                reference = self._handles.get(start)
                if reference and (memh := reference()) is not None and memh._undo:
                    inside = start[0] is mem_type and address + length <= memh.address + memh.length
                    return memh if inside else None
                del self._starts[index - 1]
        return None


shareable = PerProcess(_Shareable)
