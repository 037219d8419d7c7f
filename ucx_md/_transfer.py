"""Handing checked copies to the engine in md/, and following them to their end."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

from ucx_md import (
    _constants,
    _core,
    _cuda,
    _discovery,
    _janitor,
    _limits,
    _options,
    _resources,
    _streams,
)
from ucx_md._errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._md import ffi, lib
from ucx_md._types import CUDA_TYPES, MdFlag, MemoryType, Span

Side: TypeAlias = tuple[int, int, Any, bool]
"""An md_side: address, stride, indices or NULL, and whether it is host memory."""
Pair: TypeAlias = tuple[Side, Side, int, int]
"""An md_pair: destination, source, bytes in a block, and blocks."""

_HOST = MemoryType.HOST
_MAX_THREADS = 14  # more do not raise the rate of one link
_PATHS = {
    lib.MD_MEMMOVE: "memmove",
    lib.MD_DIRECT: "direct",
    lib.MD_DRIVER_STAGED: "driver-staged",
    lib.MD_STAGED: "staged",
    lib.MD_KERNEL: "kernel",
}


class Transfer:
    """A copy that is complete, or queued on a stream. It need not be kept or waited for."""

    __slots__ = ("__weakref__", "_generation", "_order", "_path", "_status", "_transit")
    _generation: int

    def __init__(self, path: str) -> None:
        self._path = path
        self._order: Any = None
        self._transit: _core.Transit | None = None
        self._status = 0

    @property
    def path(self) -> str:
        """How the bytes went, such as "direct", "staged" or "kernel"; several join with "+"."""
        return self._path

    def done(self) -> bool:
        """Tell whether the copy has run. Raises if it failed."""
        done = self._poll()
        _cuda.check("a queued copy", self._status)
        return done

    def wait(self) -> None:
        """Return when the copy has run. Raises if it failed."""
        self._poll(wait=True)
        _cuda.check("a queued copy", self._status)

    def _poll(self, wait: bool = False) -> bool:
        order, transit = self._order, self._transit
        if order is None or transit is None:
            return True
        if self._generation != _core.generation():
            raise StaleError("this copy was queued by the parent process")
        status = lib.md_order_poll(order, wait)
        if status == _constants.NOT_READY:
            return False
        self._status = status
        transit.close()
        self._order = None
        return True

    def __repr__(self) -> str:
        return f"<Transfer by {self._path}: {'done' if self._order is None else 'queued'}>"


_queued: "weakref.WeakSet[Transfer]" = weakref.WeakSet()


@atexit.register
def _finish_queued() -> None:
    """The interpreter is about to free buffers that a stream may still use."""
    for transfer in list(_queued):
        with contextlib.suppress(StaleError):
            transfer._poll(wait=True)


@functools.cache
def _configure() -> None:
    threads = _options.resolve("copy_threads", None, _options.parse_count, 0)
    with open(os.path.join(os.path.dirname(__file__), "copy_blocks.ptx"), "rb") as file:
        kernel = file.read()
    lib.md_copy_configure(kernel, min(threads or min(_resources.usable_cpus(), _MAX_THREADS), 1024))


@functools.cache
def _path(bits: int) -> str:
    return "+".join(name for bit, name in _PATHS.items() if bits & bit) or "none"


def _check(operation: str, status: int, staging: int = 0) -> None:
    if status == lib.MD_CAPTURING:
        raise UnsupportedError(
            f"{operation} cannot run while its stream is capturing a graph, which would replay it "
            "after its buffers are gone; copy before or after the capture, or on another stream"
        )
    if status == lib.MD_NO_STAGING:
        raise _limits.ram_exceeded(f"allocating pinned staging for {operation}", staging)
    if status == lib.MD_NO_MEMORY:
        raise _limits.exceeded(f"listing the blocks of {operation}", "ram", None, None, None)
    _cuda.check(operation, status)


def _recover(operation: str, status: int, packed: Any, order: Any) -> None:
    """Raise for a copy's status, unless it only lacked staging for which there is room."""

    def repeat() -> None:
        _limits.check_ram(f"allocating pinned staging for {operation}", order.staging)
        order.may_stage = True
        _check(operation, lib.md_copy(packed, len(packed), order), order.staging)

    if status == lib.MD_NO_STAGING:
        _core.with_room(repeat)
    else:
        _check(operation, status)


def _overlap(operation: str, pairs: Any, on_host: bool) -> bool:
    """Tell whether a host copy reads bytes that it writes. Raise for any other overlap."""
    found = lib.md_find_overlap(pairs, len(pairs))
    if found == lib.MD_WRITES_TWICE:
        raise InvalidParamError(f"{operation}: two destinations overlap")
    if found == lib.MD_READS_WRITTEN and not on_host:
        raise InvalidParamError(
            f"{operation}: a source overlaps a destination, so the result would depend on the "
            "GPU's timing; go through a temporary buffer"
        )
    _check(operation, min(found, 0))
    return bool(found)


def submit(
    operation: str, views: Sequence[_core.View], pairs: Sequence[Pair], stream: object
) -> Transfer:
    """Copy `pairs`, which lie in `views`: each destination's, then its source's."""
    handle = None if stream is None else _streams.handle(stream)
    producers: dict[tuple[int | None, int], int] = {}
    for view in views:
        mem_type = view.mem_type
        if mem_type is not _HOST and view.length:
            if mem_type not in CUDA_TYPES:
                return _by_plugin(operation, views, pairs, handle)
            producers[view.device, 0 if handle is not None else view.stream or 0] = view.address
    if not pairs:
        return Transfer("none")
    if (producers or handle is not None) and not lib.md_cuda_running():
        _cuda.driver()
    _configure()
    packed = ffi.new("md_pair[]", pairs)
    # The ranges of one plain pair need no search, and on the host memmove serves them.
    (dst, *_), (src, *_), length, count = pairs[0]
    plain = len(pairs) == count == 1 and (not producers or abs(dst - src) >= length)
    if not plain and _overlap(operation, packed, not producers):
        return _through_temporary(operation, views, pairs, stream)
    if handle is not None:
        places = {device: address for (device, _), address in producers.items()}
        named = _streams.device(stream) if handle <= _constants.PER_THREAD_STREAM else None
        if named is None or places.keys() == {named}:
            place = next(iter(places.values())) if len(places) == 1 else 0
            return _queue(operation, views, packed, handle, place, len(places) > 1)
        with _cuda.context(named):
            return _queue(operation, views, packed, handle, 0, len(places) > 1)
    (device, own), place = producers.popitem() if producers else ((None, 0), 0)
    order = ffi.new("md_order *", (own, False, place))
    for (other_device, other), address in producers.items():
        order.several_gpus |= other_device != device
        _check(operation, lib.md_stream_finish(other, address))
    transit = _core.Transit(*views)
    try:
        if status := lib.md_copy(packed, len(pairs), order):
            _recover(operation, status, packed, order)
    finally:
        transit.close()
    return Transfer(_path(order.paths))


def _queue(
    operation: str,
    views: Sequence[_core.View],
    packed: Any,
    handle: int,
    place: int,
    several_gpus: bool,
) -> Transfer:
    order = ffi.gc(ffi.new("md_order *", (handle, True, place, several_gpus)), lib.md_order_free)
    transit = _core.Transit(*views)
    try:
        if status := lib.md_copy(packed, len(packed), order):
            _recover(operation, status, packed, order)
        transfer = Transfer(_path(order.paths))
        transfer._generation = _core.generation()
        transfer._order, transfer._transit = order, transit
        _queued.add(transfer)
        _janitor.later(transfer._poll)
    except BaseException:
        if order.event:
            lib.md_order_poll(order, True)
        transit.close()
        raise
    return transfer


def _through_temporary(
    operation: str, views: Sequence[_core.View], pairs: Sequence[Pair], stream: object
) -> Transfer:
    """Read every source before writing any destination."""
    total = sum(length * count for _, _, length, count in pairs)
    _limits.check_ram(f"{operation} between overlapping blocks", total)
    temporary = _core.inspect(bytearray(total))
    gather: list[Pair] = []
    scatter: list[Pair] = []
    address = temporary.address
    for dst, src, length, count in pairs:
        gather.append(((address, length, ffi.NULL, True), src, length, count))
        scatter.append((dst, (address, length, ffi.NULL, True), length, count))
        address += length * count
    submit(operation, (*views, temporary), gather, stream)
    return submit(operation, (*views, temporary), scatter, stream)


def _by_plugin(
    operation: str, views: Sequence[_core.View], pairs: Sequence[Pair], handle: int | None
) -> Transfer:
    types = {view.mem_type for view in views}
    named = " and ".join(sorted(types))
    domain = _discovery.first(
        lambda attr: MdFlag.MEMTYPE_COPY in attr.flags and types <= attr.access_mem_types
    )
    if domain is None:
        raise UnsupportedError(f"{operation}: no installed domain copies {named} memory")
    if handle is not None:
        raise UnsupportedError(f"{operation}: {named} memory takes no CUDA stream; leave it out")
    _overlap(operation, ffi.new("md_pair[]", pairs), on_host=False)

    def block(side: Side, index: int, length: int) -> Span:
        base, stride, indices, _ = side
        view = next(each for each in views if 0 <= base - each.address < each.length)
        address = base + stride * (indices[index] if indices else index)
        return Span(address, length, mem_type=view.mem_type, device=view.device)

    for dst, src, length, count in pairs:
        for index in range(count):
            domain.copy(block(dst, index, length), block(src, index, length))
    return Transfer(domain.name)
