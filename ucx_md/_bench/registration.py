"""Measure what `register` and `close` cost on a cache hit. The group `first` has the miss."""

import contextlib
import ctypes
import importlib
import itertools
import mmap
import random
import tracemalloc
from collections.abc import Iterator
from typing import Any

import ucx_md
from ucx_md import cuda
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, Work, check, compare, medians, time_row, timed
from ucx_md._cache import watcher

_MIB = 1 << 20
_OPEN = "register + close 1 MiB: a hit under an open registration"
_IDLE = "register + close 1 MiB: a hit on an idle region"
_HANDLE = "register + its region's handle + close 1 MiB: a hit under an open registration"
_TENSOR = "register + close a torch CUDA tensor: a hit"
_MANY = "register + close: a hit among {:,} cached regions"


class NullDomain(ucx_md.MemoryDomain):
    """A domain that pins nothing, so that the cache alone is measured.

    It lets the cache grow to a size that no real locked-memory limit allows.
    """

    name = "null"

    def describe(self) -> ucx_md.MdAttr:
        host = frozenset({ucx_md.MemoryType.HOST})
        return ucx_md.MdAttr(flags=ucx_md.MdFlag.REG, reg_mem_types=host, cache_mem_types=host)

    def pin(self, span: ucx_md.Span, access: ucx_md.Access) -> None:
        """Pin nothing."""

    def unpin(self, handle: None) -> None:
        """Unpin nothing."""


def rows(quick: bool) -> Iterator[Row]:
    numpy = importlib.import_module("numpy")
    calls = 2_000 if quick else 20_000
    yield from _arrays(numpy, calls)
    yield _handle(numpy, calls)
    yield _tensor(calls)
    yield from _many(numpy, 10_000 if quick else 100_000, calls)


def _raw_pin(address: int) -> tuple[str, Work]:
    if peers.no_gpu():
        libc, where = ctypes.CDLL(None), (ctypes.c_void_p(address), ctypes.c_size_t(_MIB))
        return "mlock + munlock", lambda: check(
            not libc.mlock(*where) and not libc.munlock(*where), "mlock"
        )

    def pin() -> None:
        cuda.call("cuMemHostRegister", address, _MIB, 0)
        cuda.call("cuMemHostUnregister", address)

    return "cuMemHostRegister + cuMemHostUnregister", pin


def _arrays(numpy: Any, calls: int) -> Iterator[Row]:
    opened, idle, bare = (numpy.full(_MIB, value, "uint8") for value in (1, 2, 3))
    name, raw = _raw_pin(bare.ctypes.data)
    gpu = not peers.no_gpu()
    keeping = [ucx_md.open_domain("host", keep_idle=True)]

    def raw_trial() -> float:
        with cuda.context() if gpu else contextlib.nullcontext():
            return timed(raw, 50)

    with ucx_md.register(opened) as registration:
        before = ucx_md.stats().misses
        on_open, on_idle, peer = medians(
            lambda: timed(lambda: ucx_md.register(opened).close(), calls),
            lambda: timed(lambda: ucx_md.register(idle, domains=keeping).close(), calls),
            raw_trial,
        )
        misses = ucx_md.stats().misses - before
        check(registration.read(0, _MIB) == opened.tobytes(), "registering")
    note, target = f"in {registration.domains[0]}; the peer pins every time", 100 if gpu else None
    yield time_row(_OPEN, "µs", on_open, name, peer, target_ratio=target, note=note, key=Key.HIT)
    if misses > 1:
        yield Row(_IDLE, skipped=f"nothing stays idle: {watcher.mode()[1]}", key=Key.IDLE_HIT)
        return
    name, note = "under an open registration", "in host with keep_idle, proved by the watcher"
    yield time_row(
        _IDLE, "µs", on_idle, name, on_open, target_difference=1.5, note=note, key=Key.IDLE_HIT
    )


def _handle(numpy: Any, calls: int) -> Row:
    array = numpy.ones(_MIB, "uint8")
    with ucx_md.register(array) as opened:
        (domain,) = opened.domains

        def hit() -> None:
            registration = ucx_md.register(array)
            registration.close()

        def read_handle() -> object:
            registration = ucx_md.register(array)
            handle = registration.regions(domain)[0].handle
            registration.close()
            return handle

        ours, alone = compare(read_handle, hit, calls=calls)
        check(read_handle() is opened.regions(domain)[0].handle, "reading a handle")
    note = f"in {domain}"
    return time_row(_HANDLE, "µs", ours, "the hit alone", alone, target_ratio=1 / 1.5, note=note)


def _tensor(calls: int) -> Row:
    torch = peers.cuda_torch()
    if torch is None:
        return Row(_TENSOR, skipped="no torch that sees a GPU")
    tensor = torch.ones(_MIB, dtype=torch.uint8, device="cuda")
    (seconds,) = compare(lambda: ucx_md.register(tensor).close(), calls=calls)
    note = "no peer, because GPU memory needs no pin for a copy"
    return Row(_TENSOR, seconds * 1e6, "µs", note=note)


def _many(numpy: Any, count: int, calls: int) -> Iterator[Row]:
    if not watcher.mode()[0]:
        yield Row(_MANY.format(count), skipped=f"nothing stays idle: {watcher.mode()[1]}")
        return
    memory = numpy.frombuffer(mmap.mmap(-1, 128 * count, mmap.MAP_PRIVATE), "uint8")
    views = [memory[start : start + 64] for start in range(0, len(memory), 128)]
    # The large and the small cache are both asked for views in a random order, and each is asked
    # only for the views that it has.
    order = random.Random(0).choices(range(count), k=calls)

    def fill(size: int) -> ucx_md.Context:
        context = ucx_md.Context(domains=NullDomain(), max_regions=size)
        for view in views[:size]:
            context.register(view).close()
        return context

    def hit(size: int) -> tuple[ucx_md.Context, Work]:
        context, drawn = fill(size), itertools.cycle([views[index % size][:] for index in order])
        return context, lambda: context.register(next(drawn)).close()

    large, on_large = hit(count)
    small, on_small = hit(100)
    with_many, with_few = compare(on_large, on_small, calls=calls)
    check((large.stats().misses, small.stats().misses) == (count, 100), "hits among many regions")
    small.close()
    name, note = _MANY.format(count), "random order, in a domain that pins nothing"
    yield time_row(name, "µs", with_many, "among 100", with_few, target_ratio=1 / 1.5, note=note)
    large.close()
    # The cache takes its memory from Python's allocator, so that it can be traced.
    tracemalloc.start()
    try:
        with fill(count):
            used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    note = "besides one hash table of 1 MiB"
    yield Row("C memory a cached region", used / count, "B", target_value=512, note=note)
