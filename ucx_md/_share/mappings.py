"""The importer's cache of mappings, and the thread that detaches what is no longer viewed."""

import atexit
import collections
import contextlib
import math
import queue
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from ucx_md._base import threads
from ucx_md._base.errors import DriverError, Error, OutOfMemoryError, UnreachableError
from ucx_md._base.per_process import PerProcess
from ucx_md._base.types import CUDA_TYPES, Span
from ucx_md._cuda import cuda
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core
from ucx_md._share import event_loop
from ucx_md._share.keys import Segment
from ucx_md._share.links import ExportLease, Remote

# How long an idle mapping outlives its export, in case the next step exports the same memory.
GRACE = 0.25


class Limits(NamedTuple):
    regions: int
    nbytes: int


class Mapping:
    """A segment that its domain has unpacked."""

    def __init__(
        self, name: object, domain: MemoryDomain, segment: Segment, device: int | None
    ) -> None:
        self.name = name
        self.domain = domain
        self.length = segment.length
        self.mem_type = segment.mem_type
        self.users = 0
        self.exports: set[Remote] = set()  # the open exports that it was attached through
        span = Span(segment.address, segment.length, mem_type=segment.mem_type, device=device)
        with core.UndoStack() as self._undo:
            domain._md_keep_open(self._undo)
            handle = self._undo.call(domain.unpack, segment.data, span, undo=domain.release)
            self.address = domain.pointer(handle, segment.address)
            found = domain.device_of(handle)
            found = device if found is None else found
            self.device = segment.device if found is None else found
            self._id = cuda.buffer_id(self.address) if self.mem_type in CUDA_TYPES else 0

    def has_ended(self) -> bool:
        """Tell whether the driver has dropped the mapping, as it does when its context ends."""
        return bool(self._id) and cuda.buffer_id(self.address) != self._id

    def span(self) -> Span:
        return Span(self.address, self.length, mem_type=self.mem_type, device=self.device)

    def close(self) -> None:
        core.evict(self.address, self.address + self.length)
        self._undo.close()


class Attachment:
    """One attached key. Its lease is released when the last of its parts has been given back."""

    def __init__(self, lease: ExportLease | None, limits: Limits) -> None:
        self.lease = lease
        self.limits = limits
        self.parts = 1  # one for each live Claim, and one for the attach call while it runs


class _Token:
    """An object that dies with its Claim, and whose weak reference then queues a job.

    That callback runs only C code, whereas Ctrl-C could cut a `__del__` method short.
    """


class Claim:
    """One use of a mapping. It is the allocation of the attached Buffers, and dies with them."""

    # Python clears slots in alphabetical order. `registration` must sort before `token`, so that
    # the memory is unpinned before the mapping is given back.
    __slots__ = ("domains", "mapping", "received_by", "registration", "token")

    def __init__(self, mapping: Mapping) -> None:
        self.domains: tuple[str, ...] = ()
        self.mapping = mapping
        self.received_by = b""  # the key, if it came through `multiprocessing`
        self.registration: object = None
        self.token = _Token()


class Cache:
    """Every mapping of this process. `_lock` is never held during a call to a domain.

    Fields that must agree are changed with no function call in between, because Python can raise
    KeyboardInterrupt at any call.
    """

    def __init__(self) -> None:
        # An attach that has returned, a claim that has died, or an export that has ended.
        self.jobs: queue.SimpleQueue[Attachment | weakref.ref[_Token] | Remote]
        self.jobs = queue.SimpleQueue()
        self.mappings: dict[object, Mapping] = {}
        self.idle: dict[Mapping, None] = {}  # longest idle first
        self.nbytes = 0
        self._orphans: dict[Mapping, float] = {}  # idle with no open export; when each expires
        self._by_export: dict[Remote, set[Mapping]] = collections.defaultdict(set)
        self._claims: dict[weakref.ref[_Token], tuple[Attachment, Mapping]] = {}
        self._lock = threads.RLock()
        self._closing = threads.RLock()  # held until removed mappings are unmapped
        self._working = threads.RLock()
        event_loop.start_thread("ucx_md-detach", self._run)
        atexit.register(self._stop)

    def claim(
        self,
        attachment: Attachment,
        origin: bytes,
        wanted: Sequence[tuple[MemoryDomain, Segment, int | None]],
    ) -> list[Claim]:
        """Return a Claim for each wanted segment, mapping it for its device unless it is mapped."""
        names = [(origin, segment, device) for _, segment, device in wanted]
        with self._lock:
            found = [self._find(name) for name in names]
            claims = [mapping and self._use(attachment, mapping) for mapping in found]
        try:
            if None in found and self._orphans:
                # Close the mappings whose exports have ended before making new ones. The exporter
                # may have freed their memory, and reused its addresses for the new segments.
                with self._closing:
                    self._drop(self._orphans)
            for index, (domain, segment, device) in enumerate(wanted):
                if claims[index] is None:
                    opened = self._open(names[index], domain, segment, device)
                    claims[index] = self._add(attachment, opened)
            if None in found:
                self._trim(attachment.limits)
        except BaseException:
            claims.clear()  # otherwise the traceback would keep the mappings in use
            raise
        return [claim for claim in claims if claim]

    def _find(self, name: object) -> Mapping | None:
        mapping = self.mappings.get(name)
        if mapping is None or not mapping.has_ended():
            return mapping
        # Keep it under a name that nobody asks for, until it is closed like any other.
        unused = object()
        del self.mappings[name]
        self.mappings[unused], mapping.name = mapping, unused
        return None

    def _open(
        self, name: object, domain: MemoryDomain, segment: Segment, device: int | None
    ) -> Mapping:
        try:
            return Mapping(name, domain, segment, device)
        except (DriverError, OutOfMemoryError, UnreachableError) as error:
            if isinstance(error, UnreachableError) and error.__cause__ is None:
                raise  # the exporter refused, not the driver, so a retry cannot help
        # Close the idle mappings and try once more. A driver may refuse to map an address while an
        # idle mapping of freed memory still has that address.
        with self._closing:
            self.flush()
        return Mapping(name, domain, segment, device)

    def _add(self, attachment: Attachment, opened: Mapping) -> Claim:
        with self._lock:
            if opened.name not in self.mappings:
                self.mappings[opened.name] = opened
                self.nbytes += opened.length
                self.idle[opened], self._orphans[opened] = None, 0.0
            mapping = self.mappings[opened.name]
            claim = self._use(attachment, mapping)
        if mapping is not opened:
            opened.close()
        return claim

    def _use(self, attachment: Attachment, mapping: Mapping) -> Claim:
        if attachment.lease and (export := attachment.lease.remote).open:
            self._by_export[export].add(mapping)
            mapping.exports.add(export)
        claim = Claim(mapping)
        self._claims[weakref.ref(claim.token, self.jobs.put)] = attachment, mapping
        mapping.users += 1
        attachment.parts += 1
        if mapping in self.idle:
            del self.idle[mapping]
        if mapping in self._orphans:
            del self._orphans[mapping]
        return claim

    def flush(self) -> None:
        """Close every idle mapping."""
        self._drop(self.idle)

    def _drop(self, among: "dict[Mapping, None] | dict[Mapping, float]") -> None:
        with self._lock:
            removed = [self._remove(mapping) for mapping in list(among)]
        _close(removed)

    def _exceeds(self, limits: Limits) -> bool:
        too_much = len(self.mappings) > limits.regions or self.nbytes > limits.nbytes
        return too_much and bool(self.idle)

    def _trim(self, limits: Limits) -> None:
        if self._exceeds(limits):
            with self._closing:
                removed = []
                with self._lock:
                    while self._exceeds(limits):
                        removed.append(self._remove(next(iter(self.idle))))
                _close(removed)

    def _remove(self, mapping: Mapping) -> Mapping:
        del self.mappings[mapping.name], self.idle[mapping]
        self.nbytes -= mapping.length
        self._orphans.pop(mapping, None)
        for export in mapping.exports:
            self._by_export[export].discard(mapping)
        return mapping

    def _run(self) -> None:
        while True:
            event_loop.guarded(self._work)

    def _work(self) -> None:
        with self._lock:
            wait = next(iter(self._orphans.values()), math.inf) - time.monotonic()
        jobs = []
        with contextlib.suppress(queue.Empty):
            jobs.append(self.jobs.get(timeout=None if wait == math.inf else max(wait, 0)))
            while True:
                jobs.append(self.jobs.get_nowait())
        with self._working:
            parts: list[tuple[Attachment, Mapping | None]]
            parts = [self._claims.pop(job) for job in jobs if isinstance(job, weakref.ref)]
            self._give_back(parts + [(job, None) for job in jobs if isinstance(job, Attachment)])
            self._expire([job for job in jobs if isinstance(job, Remote)])

    def _expire(self, ended: list[Remote]) -> None:
        with self._closing:
            now = time.monotonic()
            with self._lock:
                for export in ended:
                    for mapping in self._by_export.pop(export, ()):
                        mapping.exports.discard(export)
                        self._note_if_orphan(mapping)
                late = [self._remove(m) for m, end in list(self._orphans.items()) if end <= now]
            _close(late)

    def _give_back(self, parts: list[tuple[Attachment, Mapping | None]]) -> None:
        # Kernels that read a view may still be queued when it dies, and the exporter must not
        # reuse the memory under them.
        for last in {(m.domain, m.device): m for _, m in parts if m}.values():
            with contextlib.suppress(Error):  # after a GPU fault, no kernel is left running
                last.domain.drain(last.span())
        ended = []
        with self._lock:
            for attachment, mapping in parts:
                attachment.parts -= 1
                if not attachment.parts and attachment.lease:
                    ended.append(attachment.lease)
                if mapping:
                    mapping.users -= 1
                    if not mapping.users:
                        self.idle[mapping] = None
                        self._note_if_orphan(mapping)
        for limits in {attachment.limits for attachment, _ in parts}:
            self._trim(limits)
        for lease in ended:
            lease.release()

    def _note_if_orphan(self, mapping: Mapping) -> None:
        if mapping in self.idle and not mapping.exports:
            self._orphans[mapping] = time.monotonic() + GRACE

    def _stop(self) -> None:
        # At exit, wait for the detach thread's current job and keep it from starting another, so
        # that the thread is not inside a driver that is being torn down.
        if self is current.existing:
            self._working.acquire(timeout=5)


def _close(mappings: list[Mapping]) -> None:
    for mapping in mappings:
        event_loop.guarded(mapping.close)


current = PerProcess(Cache)
