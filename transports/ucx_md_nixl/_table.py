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


_Place = tuple[str, int, int]  # an entry less its end


class Table:
    """Use `with` to keep other threads' calls out. It nests."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.pid = os.getpid()
        self.released: list[Entry] = []
        """What `tidy` is to deregister. Any thread may append."""
        self._lock = threading.RLock()
        self._changing = False
        self._entries: list[Entry] = []
        self._bridges: dict[_Place, int] = {}
        self._unbridged: set[Entry] = set()  # came or went since the bridges were last right

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self.tidy()

    def add(self, entries: Sequence[Entry]) -> None:
        """Register all or none."""
        added: list[Entry] = []
        try:
            with self._lock:
                self._add(entries, added)
            self.tidy()
        except BaseException:
            self.released += added
            self.tidy()
            raise

    def _add(self, entries: Sequence[Entry], added: list[Entry]) -> None:
        try:
            self._changing = True
            # NIXL prefers the oldest of equal entries, and that one may be stale.
            self._remove_released()
            for batch in _batches(entries):
                self._call_register(batch)
                added += batch
                for entry in batch:
                    bisect.insort(self._entries, entry)
            self._unbridged.update(added)
            self._rebuild_bridges()
        finally:
            self._changing = False

    def tidy(self) -> None:
        """Deregister now, or leave that to the thread that holds the lock: finalizers call this."""
        while self.released and self.pid == os.getpid() and self._lock.acquire(blocking=False):
            if self._changing:
                self._lock.release()
                return
            try:
                self._changing = True
                self._remove_released()
            finally:
                self._changing = False
                self._lock.release()

    def _remove_released(self) -> None:
        entries = self.released[:]
        if not entries:
            return
        # An interrupt during this, the slow part, leaves them for the next call.
        batches = list(map(self._describe, _batches(entries)))
        self._unbridged.update(entries)
        del self.released[: len(entries)]
        try:
            self._deregister(batches)
        finally:
            for entry in entries:
                index = bisect.bisect_left(self._entries, entry)
                if self._entries[index : index + 1] == [entry]:
                    del self._entries[index]
        with contextlib.suppress(Exception):  # NIXL has logged it; the next change tries again
            self._rebuild_bridges()

    def _needed_bridges(self) -> dict[_Place, int]:
        """Give the end of the bridge, or 0, for each place that the changes bear on.

        NIXL looks for an address only in the entries that start nearest to it, so a small entry
        inside a large one hides the rest of that. A bridge is an extra entry from the small one's
        start to the large one's end.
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
        old = [Entry(*at, self._bridges.pop(at)) for at in changes if at in self._bridges]
        self._deregister(map(self._describe, _batches(old)))
        for batch in _batches(Entry(*place, end) for place, end in changes.items() if end):
            self._call_register(batch)
            self._bridges.update((entry[:3], entry.end) for entry in batch)
        self._unbridged.clear()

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

    def _deregister(self, batches: Iterable[Any]) -> None:
        for descriptors in batches:
            try:
                self.agent.deregister_memory(descriptors)
            except Exception as error:
                _log.warning(
                    "NIXL did not deregister %d regions: %s", descriptors.descCount(), error
                )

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
