"""Serve overlapping pins from an engine that refuses overlaps.

Mooncake also refuses a transfer that crosses from one of its registrations into the next, so it is
not enough to register the gaps. Pins that overlap share one registration, which covers them all.
"""

import _thread
import bisect
import functools
import logging
import operator
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ucx_md

_log = logging.getLogger("ucx_md.mooncake")
_ADDRESS_OVERLAPPED = -7
_start, _end = operator.attrgetter("start"), operator.attrgetter("end")


@dataclass(frozen=True, eq=False, slots=True)
class Pin:
    """A range that the core asked for. Two pins of the same range are distinct."""

    start: int
    end: int
    domain_id: int = field(repr=False)


class _Range:
    """One registration in the engine, and the pins that it serves."""

    def __init__(self, first: Pin) -> None:
        self.start, self.end, self.pins = first.start, first.end, {first}
        self._undo = ucx_md.UndoStack()
        self._registered = False

    def register(self, engine: Any) -> None:
        start, length = self.start, self.end - self.start

        def unregister(refused: int) -> None:
            if not refused and (status := engine.unregister_memory(start)):
                _log.warning("Mooncake did not unregister %#x: status %d", start, status)

        if status := self._undo.call(engine.register_memory, start, length, undo=unregister):
            raise _refusal(start, length, status)
        self._registered = True

    def unregister(self) -> None:
        self._registered = False
        self._undo.close()

    def serves(self, pin: Pin) -> bool:
        """Tell whether this registration is known to have the pin's present pages.

        Its bounds do not show that, as the memory of a released pin may have been replaced since.
        Other pins of the same domain do, because the core first releases a domain's stale pins.
        """
        near = (each for each in self.pins if each.start < pin.end and pin.start < each.end)
        covered = pin.start
        for each in sorted(near, key=_start):
            if each.domain_id == pin.domain_id and each.start <= covered:
                covered = max(covered, each.end)
        return self._registered and covered >= pin.end


class _Lock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can raise an interrupt right after a plain lock's `__enter__`, and leave it held.

    It raises none after reading an attribute.
    """

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]


class Table:
    """One engine's registrations, which are disjoint and sorted by address."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self._pid = os.getpid()
        self._lock = _Lock()
        self._adding = False
        self._ranges: list[_Range] = []

    def add(self, pin: Pin) -> None:
        """Serve a pin. If that fails, the pins that it overlaps are registered as before."""
        if self._pid != os.getpid():
            raise ucx_md.UnsupportedError(
                "the Mooncake engine is the parent process's; make one in this process, "
                "and open a domain on that"
            )
        with self._lock:
            if self._adding:
                raise ucx_md.UnsupportedError(
                    "mooncake cannot register from a signal handler or finalizer that interrupted "
                    "another of its registrations; register after the handler returns"
                )
            try:
                self._adding = True
                self._add(pin)
            finally:
                self._adding = False

    def _add(self, pin: Pin) -> None:
        old = self._ranges[self._overlapping(pin.start, pin.end)]
        if old and old[0].serves(pin):
            old[0].pins.add(pin)
            return
        others = [each for overlapped in old for each in overlapped.pins]
        bounds = min(map(_start, [pin, *old])), max(map(_end, [pin, *old]))
        try:
            for joined in self._replace(*bounds, [*others, pin]):
                joined.register(self.engine)
        except BaseException:
            for restored in self._replace(*bounds, others):
                try:
                    restored.register(self.engine)
                except ucx_md.Error as error:
                    _log.warning("an open registration lost its place in the engine: %s", error)
            raise

    def remove(self, pin: Pin) -> None:
        """Release a pin, if it is served. A registration ends with its last pin.

        It never shrinks, because that would mean registering it again under a running transfer, at
        a moment that the garbage collector may choose.
        """
        if self._pid != os.getpid():
            return
        with self._lock:
            for each in self._ranges[self._overlapping(pin.start, pin.end)]:
                each.pins.discard(pin)
                if not each.pins:
                    each.unregister()
                    # Look it up again, as a signal handler may have registered meanwhile.
                    place = self._overlapping(each.start, each.end)
                    self._ranges[place] = [kept for kept in self._ranges[place] if kept is not each]

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._ranges, start, key=_end)
        return slice(first, bisect.bisect_left(self._ranges, end, first, key=_start))

    def _replace(self, start: int, end: int, pins: Iterable[Pin]) -> list[_Range]:
        """Unregister the ranges within the bounds, and return new, unregistered ones for `pins`."""
        new: list[_Range] = []
        for pin in sorted(pins, key=_start):
            if new and pin.start < new[-1].end:
                new[-1].end = max(new[-1].end, pin.end)
                new[-1].pins.add(pin)
            else:
                new.append(_Range(pin))
        place = self._overlapping(start, end)
        for each in self._ranges[place]:
            each.unregister()
        self._ranges[place] = new
        return new


def _refusal(start: int, length: int, status: int) -> ucx_md.Error:
    failed = f"Mooncake cannot register {length} bytes at {start:#x}"
    if status == _ADDRESS_OVERLAPPED:
        return ucx_md.InvalidParamError(
            f"{failed}: they overlap memory that was registered in the engine directly; "
            "unregister that, and register it through this domain instead"
        )
    return ucx_md.DriverError(
        f"{failed}: status {status}; its log has the cause, such as ulimit -l", code=status
    )


_tables: dict[int, weakref.ref[Table]] = {}


def table_of(engine: Any) -> Table:
    """Return the one table that all of an engine's domains share."""
    table = Table(engine)
    # The callback is C code. A WeakValueDictionary's would swallow a signal handler's exception.
    reference = weakref.ref(table, functools.partial(_tables.pop, id(engine)))
    return _tables.setdefault(id(engine), reference)() or table
