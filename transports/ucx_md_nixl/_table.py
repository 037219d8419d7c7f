"""An agent's table of registrations, changed by one thread at a time."""

import bisect
import collections
import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ucx_md import cuda

_log = logging.getLogger("ucx_md.nixl")


class Entry(NamedTuple):
    """One registration. Entries sort as NIXL sorts them."""

    segment: str
    device: int
    start: int
    end: int


class Table:
    """Use `with` to keep other threads' calls out. It nests."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._changing = False
        self._entries: list[Entry] = []
        self._bridges: set[Entry] = set()
        self._released: collections.deque[Entry] = collections.deque()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self._tidy()

    def add(self, entries: Sequence[Entry]) -> None:
        """Register all or none."""
        try:
            with self._lock:
                self._add(entries)
        finally:
            self._tidy()

    def _add(self, entries: Sequence[Entry]) -> None:
        added: list[Entry] = []
        try:
            self._changing = True
            # NIXL prefers the oldest of equal entries, and that one may be stale.
            self._remove_released()
            self._register(entries, added)
            if self._bridges or any(map(self._nests, entries)):
                self._rebuild_bridges()
        except BaseException:
            self._released.extend(added)
            raise
        finally:
            self._changing = False

    def remove(self, entries: Iterable[Entry]) -> None:
        """Deregister now, or leave that to the thread that holds the lock: finalizers call this."""
        self._released.extend(entries)
        self._tidy()

    def _tidy(self) -> None:
        while self._released and self.pid == os.getpid() and self._lock.acquire(blocking=False):
            if self._changing:
                self._lock.release()
                return
            try:
                self._changing = True
                self._remove_released()
            finally:
                self._changing = False
                self._lock.release()

    def _register(self, entries: Iterable[Entry], added: list[Entry]) -> None:
        for batch in _batches(entries):
            self._call_register(batch)
            added += batch
            for entry in batch:
                bisect.insort(self._entries, entry)

    def _remove_released(self) -> None:
        entries = [self._released.popleft() for _ in range(len(self._released))]
        for entry in entries:
            del self._entries[bisect.bisect_left(self._entries, entry)]
        self._deregister(entries)
        if entries and self._bridges:
            with contextlib.suppress(Exception):  # NIXL has logged it; the next add tries again
                self._rebuild_bridges()

    def _nests(self, entry: Entry) -> bool:
        """Tell whether an entry and a neighbour lie one inside the other."""
        first = bisect.bisect_left(self._entries, entry)
        last = bisect.bisect_right(self._entries, entry)
        return bool(_bridges(self._entries[max(first - 1, 0) : last + 1]))

    def _rebuild_bridges(self) -> None:
        needed = _bridges(self._entries)
        self._deregister(self._bridges - needed)
        self._bridges &= needed
        for batch in _batches(needed - self._bridges):
            self._call_register(batch)
            self._bridges.update(batch)

    def _call_register(self, batch: list[Entry]) -> None:
        descriptors = self._describe(batch)
        try:
            # Given a context, UCX would also pin host memory for CUDA. Such a pin refuses
            # overlaps, and must not stay idle, as it changes every library's copies.
            with cuda.no_context() if batch[0].segment == "DRAM" else contextlib.nullcontext():
                self.agent.register_memory(descriptors)
        except BaseException as error:
            # An interrupt is raised once the call has returned, so the batch is in. A refusal can
            # leave an empty segment, and peers reject such metadata: removing nothing drops it.
            if isinstance(error, Exception):
                descriptors.clear()
            with contextlib.suppress(Exception):
                self.agent.deregister_memory(descriptors)
            raise

    def _deregister(self, entries: Iterable[Entry]) -> None:
        for batch in _batches(entries):
            try:
                self.agent.deregister_memory(self._describe(batch))
            except Exception as error:
                _log.warning("NIXL did not deregister %d regions: %s", len(batch), error)

    def _describe(self, batch: list[Entry]) -> Any:
        rows = [(start, end - start, device, "") for _, device, start, end in batch]
        return self.agent.get_reg_descs(rows, batch[0].segment)


_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def table_of(agent: Any) -> Table:
    """Return the one table that all of an agent's domains share."""
    return _tables.setdefault(id(agent), Table(agent))


def _batches(entries: Iterable[Entry]) -> Iterable[list[Entry]]:
    """Group by segment. Equal entries go apart: in one batch, NIXL would free the first twice."""
    batches = collections.defaultdict(list)
    seen: dict[Entry, int] = {}
    for entry in entries:
        seen[entry] = seen.get(entry, 0) + 1
        batches[entry.segment, seen[entry]].append(entry)
    return batches.values()


def _bridges(entries: Iterable[Entry]) -> set[Entry]:
    """Return the extra entries that make every one of these sorted entries reachable.

    NIXL looks for an address only in the entries that start nearest to it, so a small entry
    inside a large one hides the rest of that. A bridge runs from the small one's start to the
    large one's end.
    """
    bridges = set()
    reach = None
    for entry in entries:
        if reach is None or reach[:2] != entry[:2] or reach.end <= entry.end:
            reach = entry
        else:
            bridges.add(entry._replace(end=reach.end))
    return bridges
