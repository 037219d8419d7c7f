"""Keep track of a NIXL agent's registrations, and change them one thread at a time.

A signal handler can raise as a function starts, after a call of C, or as a loop repeats. So an
entry moves from one list to the next in statements that have none of those between them, and the
next call finishes whatever an interrupt has left.
"""

import _thread
import bisect
import collections
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ucx_md import UndoStack, cuda

_log = logging.getLogger("ucx_md.nixl")


class Entry(NamedTuple):
    """One registration. Entries sort as NIXL sorts them."""

    segment: str
    device: int
    start: int
    end: int


_Place = tuple[str, int, int]  # an entry less its end


def is_refusal(error: BaseException) -> bool:
    """Tell NIXL's own errors, which name a status, from what a signal handler may raise."""
    return "NIXL_ERR_" in str(error)


class _Lock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can raise an interrupt right after a plain lock's `__enter__`, and leave it held.

    It raises none after reading an attribute.
    """

    acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self.acquired  # type: ignore[no-any-return]


class Table:
    """One agent's registrations. A `with` block keeps other threads' calls out, and may nest."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.pid = os.getpid()
        self.released: collections.deque[Entry] = collections.deque()
        """The entries that `tidy` has yet to deregister. Any thread may append."""
        self._lock = _Lock()
        self._changing = False
        self._entries: list[Entry] = []
        self._bridges: dict[_Place, int] = {}
        # The entries that were added or removed since the bridges were last rebuilt.
        self._unbridged: set[Entry] = set()
        # What the agent still has but the table does not: first as entries, then as descriptors.
        self._leaving: list[Entry] = []
        self._described: list[Any] = []
        self._unfinished = False

    def __enter__(self) -> None:
        _ = self._lock.acquired

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self.tidy()

    def add(self, entries: Sequence[Entry]) -> None:
        """Register all of the entries, or none if any is refused or an interrupt comes."""
        added: list[Entry] = []
        try:
            with self._lock:
                try:
                    self._changing = True
                    # Remove the released entries first. Of equal entries NIXL uses the oldest,
                    # which may be stale.
                    self._remove_released()
                    for batch in _batches(entries):
                        self._unbridged.update(batch)
                        insertions = map(functools.partial(bisect.insort, self._entries), batch)
                        self._call_register(batch)
                        added += batch
                        list(insertions)  # one call of C, which an interrupt cannot split
                    self._rebuild_bridges()
                finally:
                    self._changing = False
            self.tidy()
        except BaseException:
            self.released += added
            self.tidy()
            raise

    def tidy(self) -> None:
        """Deregister the released entries, or leave that to the thread that has the lock.

        This never waits for the lock, because finalizers call it.
        """
        while (self.released or self._unfinished) and self.pid == os.getpid():
            held = UndoStack()
            try:
                taken = held.call(self._lock.acquire, False, undo=self._release_if)
                if not taken or self._changing:
                    return
                try:
                    self._changing = True
                    self._remove_released()
                finally:
                    self._changing = False
            finally:
                held.close()

    def _release_if(self, taken: bool) -> None:
        if taken:
            self._lock.release()

    def _remove_released(self) -> None:
        if not (self.released or self._unfinished):
            return
        self._unfinished = True
        while self.released:
            entry = self.released[0]
            self._unbridged.add(entry)
            index = bisect.bisect_left(self._entries, entry)
            del self.released[0]
            if self._entries[index : index + 1] == [entry]:
                del self._entries[index]
                self._leaving += [entry]
        self._deregister_leaving()
        try:
            self._rebuild_bridges()
        except Exception as error:
            # NIXL has logged its refusal, and the next change rebuilds the bridges again.
            if not is_refusal(error):
                raise
        self._unfinished = False

    def _needed_bridges(self) -> dict[_Place, int]:
        """Return the end of the bridge, or 0 for none, at each place that the changes affect.

        NIXL looks for an address only in the entries that start nearest to it, so a small entry
        inside a large one hides the rest of the large one. A bridge is an extra entry, from the
        small one's start to the large one's end, that makes those addresses visible again.
        """
        needed: dict[_Place, int] = {}
        for segment, device, start, end in sorted(self._unbridged):
            first = bisect.bisect_left(self._entries, (segment, device, start))
            last = bisect.bisect_left(self._entries, (segment, device, end), first)
            needed[segment, device, start] = reach = 0
            if first and (before := self._entries[first - 1])[:2] == (segment, device):
                reach = max(before.end, needed.get(before[:3], self._bridges.get(before[:3], 0)))
            for entry in self._entries[first:last]:
                needed[entry[:3]] = reach if reach > entry.end else 0
                reach = max(reach, entry.end)
        return needed

    def _rebuild_bridges(self) -> None:
        changes = {
            place: end
            for place, end in self._needed_bridges().items()
            if end != self._bridges.get(place, 0)
        }
        for place in changes.keys() & self._bridges.keys():
            old = Entry(*place, self._bridges[place])
            del self._bridges[place]
            self._leaving += [old]
        self._deregister_leaving()
        for batch in _batches(Entry(*place, end) for place, end in changes.items() if end):
            new = {entry[:3]: entry.end for entry in batch}
            self._call_register(batch)
            self._bridges |= new
        self._unbridged.clear()

    def _call_register(self, batch: list[Entry]) -> None:
        """Register a batch with every backend that takes its segment, or with none.

        Each backend gets a call of its own, because NIXL reports success if any one of them agrees.
        """
        descriptors, segment = self._describe(batch), batch[0].segment
        offers = self.agent.backend_mems
        backends = [name for name in offers if f"{segment}_SEG" in offers[name]]
        asked: list[str] = []
        try:
            # Register host memory with no CUDA context current. With one, UCX would also pin the
            # memory for CUDA. Such a pin refuses overlaps, and must not stay idle, as it changes
            # every library's copies.
            with cuda.no_context() if segment == "DRAM" else contextlib.nullcontext():
                for backend in backends:
                    asked += [backend]
                    self.agent.register_memory(descriptors, backends=[backend])
        except BaseException as error:
            # After an interrupt, the last backend that was asked may have the batch too. One that
            # refused has nothing, but NIXL may keep an empty segment for it, and peers reject
            # metadata that has one. Deregistering an empty list drops that segment.
            refused = asked.pop() if asked and is_refusal(error) else None
            for backend in asked:
                self._withdraw(descriptors, backend)
            if refused is None:
                raise
            descriptors.clear()
            self._withdraw(descriptors, refused)
            raise RuntimeError(f"its {refused} backend gave {error}") from error

    def _withdraw(self, descriptors: Any, backend: str) -> None:
        """Deregister what a backend may not have."""
        try:
            self.agent.deregister_memory(descriptors, backends=[backend])
        except Exception as error:
            if not is_refusal(error):
                raise

    def _deregister_leaving(self) -> None:
        batches = [self._describe(batch) for batch in _batches(self._leaving)]
        self._leaving = []
        self._described += batches
        while self._described:
            # The stack makes the call exactly once. A second would take an equal, open entry.
            once = UndoStack()
            try:
                try:
                    once.call(self._described.pop, undo=self.agent.deregister_memory)
                finally:
                    once.close()
            except Exception as error:
                if not is_refusal(error):
                    raise
                _log.warning("NIXL did not deregister some regions: %s", error)

    def _describe(self, batch: list[Entry]) -> Any:
        rows = [(start, end - start, device, "") for _, device, start, end in batch]
        return self.agent.get_reg_descs(rows, batch[0].segment)


_tables: dict[int, weakref.ref[Table]] = {}


def table_of(agent: Any) -> Table:
    """Return the one table that all of an agent's domains share."""
    table = Table(agent)
    # The callback is C code. A WeakValueDictionary's would swallow a signal handler's exception.
    reference = weakref.ref(table, functools.partial(_tables.pop, id(agent)))
    return _tables.setdefault(id(agent), reference)() or table


def _batches(entries: Iterable[Entry]) -> Iterable[list[Entry]]:
    """Group entries into batches, each of one segment.

    Equal entries go into different batches, because within one batch NIXL would free the first of
    them twice.
    """
    batches = collections.defaultdict(list)
    seen: dict[Entry, int] = {}
    for entry in entries:
        seen[entry] = seen.get(entry, 0) + 1
        batches[entry.segment, seen[entry]].append(entry)
    return batches.values()
