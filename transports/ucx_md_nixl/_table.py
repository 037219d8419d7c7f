"""Keep track of a NIXL agent's registrations, and change them one thread at a time."""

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
        self.released: list[Entry] = []
        """The entries that `tidy` has yet to deregister. Any thread may append."""
        self._lock = _Lock()
        self._changing = False
        self._entries: list[Entry] = []
        self._bridges: dict[_Place, int] = {}
        # The entries that were added or removed since the bridges were last rebuilt.
        self._unbridged: set[Entry] = set()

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
                        self._call_register(batch)
                        added += batch
                        for entry in batch:
                            bisect.insort(self._entries, entry)
                    self._unbridged.update(added)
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
        while self.released and self.pid == os.getpid():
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
        entries = self.released[:]
        if not entries:
            return
        # Build the descriptors, which is the slow part, before the entries leave the queue. An
        # interrupt here then leaves them for the next call.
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
        # Ignore a failure: NIXL has logged it, and the next change rebuilds the bridges again.
        with contextlib.suppress(Exception):
            self._rebuild_bridges()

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
        old = [Entry(*at, self._bridges.pop(at)) for at in changes if at in self._bridges]
        self._deregister(map(self._describe, _batches(old)))
        for batch in _batches(Entry(*place, end) for place, end in changes.items() if end):
            self._call_register(batch)
            self._bridges.update((entry[:3], entry.end) for entry in batch)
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
            # An interrupt is raised after NIXL's call has returned, so the last backend that was
            # asked has the batch too. One that refused has nothing, but NIXL may keep an empty
            # segment for it, and peers reject metadata that has one. Deregistering an empty list
            # drops that segment.
            refused = asked.pop() if asked and isinstance(error, Exception) else None
            if asked:
                with contextlib.suppress(Exception):
                    self.agent.deregister_memory(descriptors, backends=asked)
            if refused is None:
                raise
            descriptors.clear()
            with contextlib.suppress(Exception):
                self.agent.deregister_memory(descriptors, backends=[refused])
            raise RuntimeError(f"its {refused} backend gave {error}") from error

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
