"""`Pool`: one registered region, handed out in blocks by the C core's buddy allocator."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ucx_md._base import limits
from ucx_md._base.errors import InvalidParamError, OutOfMemoryError, StaleError
from ucx_md._base.types import MemoryType
from ucx_md._cache import progress
from ucx_md._cache.context import ContextBase, default
from ucx_md._domains.selection import Domains
from ucx_md._memory.allocation import (
    AllocOptions,
    Progress,
    Request,
    checked_alignment,
    checked_size,
    round_up,
)
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core


@dataclass(frozen=True, slots=True)
class PoolStats:
    """What `Pool.stats` returns.

    - `capacity`, `free`, `largest_free`: the pool's bytes, those that are free, and the most of
      those in one piece.
    - `requested`, `used`: the bytes that the live blocks asked for, and what they take with
      rounding.
    - `blocks`: how many blocks are live.
    """

    capacity: int
    requested: int
    used: int
    free: int
    largest_free: int
    blocks: int


class _RegionExports:
    """The exports of `Pool.buffer`.

    Each use of that property makes a new Buffer, so `pool.buffer.export()` leaves the user nothing
    to close but the Pool.
    """

    def __init__(self) -> None:
        # Plain references with callbacks in C, because Python code there may swallow an interrupt.
        self._buffers: set[weakref.ref[Buffer]] = set()
        self._sources: dict[weakref.ref[Callable[[], object]], weakref.ref[Buffer]] = {}

    def add(self, buffer: Buffer) -> None:
        self._buffers.add(weakref.ref(buffer, self._buffers.discard))

    def note(self, buffer: Buffer) -> None:
        if weakref.ref(buffer) in self._buffers and (end := buffer._on_close) is not None:
            self._sources[weakref.ref(end, self._sources.pop)] = weakref.ref(buffer)

    def end_those_of_dropped_buffers(self) -> None:
        for reference, source in self._sources.copy().items():
            if source() is None and (end := reference()) is not None:
                end()


class Pool(core.PoolBase):
    """Memory that is allocated and registered once, and handed out in blocks.

    `nbytes`, `mem_type`, `device`, `alignment`, `shared`, `domains`, `huge_pages`, `numa_node`,
    `inherit`, `chunk_size` and `progress` are as for `ucx_md.alloc`. `context` is the `Context` to
    register in, by default that of the module-level calls.

    Each block's address and footprint are multiples of `alignment`, and none crosses a seam. The
    allocator is a buddy tree, kept outside the memory. A request takes the lowest row of free
    neighbours that fits, so it is not rounded to a power of two, and equal blocks of any size fill
    the pool. Freed buddies merge. The work grows with the logarithm of the pool's size, whatever
    the alignment.

    A full pool first takes back the blocks whose copies have finished. If that is held up behind
    other memory's release, it gives up within a quarter of a second.
    """

    __slots__ = ("__weakref__", "_alignment", "_exports", "_generation", "_region")

    if TYPE_CHECKING:  # the native base has this method

        def alloc(self, nbytes: int | str, *, alignment: int | None = None) -> Buffer: ...

    def __init__(
        self,
        nbytes: int | str,
        *,
        mem_type: MemoryType | str = MemoryType.HOST,
        device: int | None = None,
        alignment: int | str | None = None,
        shared: bool = False,
        domains: Domains | None = None,
        huge_pages: bool | None = None,
        numa_node: int | None = None,
        inherit: bool = True,
        chunk_size: int | str | None = None,
        progress: Progress | None = None,
        context: ContextBase | None = None,
    ) -> None:
        if not isinstance(context, ContextBase | None):
            raise InvalidParamError(f"context must be a ucx_md.Context, not {context!r}")
        size = checked_size("nbytes", nbytes)
        if not size:
            raise InvalidParamError("a Pool needs at least one byte")
        options = AllocOptions.among(locals())
        request = Request(default() if context is None else context, options)
        unit = request.alignment
        with request.fulfil("Pool", round_up(size, unit)) as region:
            edges = [region.address + offset for offset in (0, *region.seams, region.length)]
            pieces = [(-(-start // unit), end // unit) for start, end in itertools.pairwise(edges)]
            pieces = [(start, end) for start, end in pieces if start < end]
            self._open(region, unit.bit_length() - 1, pieces)
            self._region = region.view(-1, "uint8")
            self._exports = _RegionExports()
            region._allocation.on_export = self._exports.note
        self._alignment = unit
        self._generation = core.generation()

    @property
    def alignment(self) -> int:
        """The largest of the `alignment` asked for, the domains' `reg_alignment`, and 256."""
        return self._alignment

    @property
    def buffer(self) -> Buffer:
        """A new view of the whole region: to export or register it, or to see what it got."""
        self._check("reach the memory of")
        view = self._region.view(-1, "uint8")
        self._exports.add(view)
        return view

    def _check(self, verb: str) -> None:
        if self._region._closed:
            raise InvalidParamError(f"cannot {verb} a closed Pool")
        if self._generation != core.generation():
            raise StaleError(
                f"cannot {verb} a Pool that belongs to the parent process; make one in this "
                "process, or allocate its blocks before the fork"
            )

    def _alloc(self, nbytes: int | str, *, alignment: int | str | None = None) -> Buffer:
        """The slow path of the native `alloc`: parse the arguments, retry, or raise the reason."""
        size, multiple = checked_size("nbytes", nbytes), checked_alignment(alignment)
        block: Buffer | None = self._take(size, multiple)
        if block is None:
            self._check("allocate from")
            progress.poll_without_waiting()  # free the blocks whose copies have finished unnoticed
            block = self._take(size, multiple)
        if block is None:
            self._check("allocate from")
            raise self._no_room(size, multiple)
        return block

    def _no_room(self, nbytes: int, alignment: int) -> OutOfMemoryError:
        stats = self.stats()
        operation, limit = "Pool.alloc", "pool"
        if nbytes <= stats.free:
            aligned = f", aligned to {alignment}," if alignment > self._alignment else ""
            largest = limits.format_size(stats.largest_free)
            operation = f"Pool.alloc{aligned} with a largest free block of {largest}"
            limit = "fragmentation"
            if not stats.used and self._region.seams:
                operation += " (no block crosses a seam: raise the Pool's chunk_size)"
        return limits.exceeded(operation, limit, nbytes, stats.free, stats.capacity)

    def stats(self) -> PoolStats:
        """Return the counts now. A block is used until its views and its copies are done."""
        return PoolStats(*self._counts())

    def close(self) -> None:
        """Refuse new blocks. The memory is released when the last live block is.

        This also ends an export of `buffer`, unless the caller has kept that Buffer to close it.
        """
        self._close()
        self._exports.end_those_of_dropped_buffers()
        self._region.close()

    def __enter__(self) -> Self:
        self._check("enter")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stats, size = self.stats(), limits.format_size
        return (
            f"<Pool of {self._region.mem_type} memory: {size(stats.used)} of "
            f"{size(stats.capacity)} used{' (closed)' * self._region._closed}>"
        )
