"""Measure a cache miss, the first pin of a large array, and a large shared allocation."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import ucx_md
from ucx_md import cuda
from ucx_md._base import resources
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, check, compare, medians, time_row, timed
from ucx_md._bench.memory import check_ends, check_round_trip, fitting_size
from ucx_md.limits import format_size

_MIB = 1 << 20
_FULL_SIZE = 4 << 30
_MISS = "register + close 1 MiB: a miss"
_UNTOUCHED = "register an untouched {} array"


def rows(quick: bool) -> Iterator[Row]:
    numpy = importlib.import_module("numpy")
    size = fitting_size(64 * _MIB if quick else _FULL_SIZE)
    if no_gpu := peers.no_gpu():
        size = min(size, 1 << 30)
        yield Row(_MISS, skipped=no_gpu, key=Key.MISS)
        yield Row(_UNTOUCHED.format(format_size(size)), skipped=no_gpu, key=Key.UNTOUCHED)
    else:
        with cuda.context():
            measured = _miss(numpy, quick), _untouched(numpy, size)
        yield from measured
    yield _shared(size, not no_gpu)


def _bare_driver() -> tuple[Callable[..., Any], Callable[..., Any], int]:
    """Return cuda-python's two calls, and the flags that cuda_copy pins with."""
    driver = cuda.driver()
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    return driver.cuMemHostRegister, driver.cuMemHostUnregister, flags


def _miss(numpy: Any, quick: bool) -> Row:
    array = numpy.ones(_MIB, "uint8")
    address, (pin, unpin, flags) = array.ctypes.data, _bare_driver()
    # The rounds are short, because the driver's own time can jump by a third from one to the next.
    calls, rounds = 5, 41 if quick else 601

    def bare() -> None:
        check(not pin(address, _MIB, flags)[0] and not unpin(address)[0], "a bare pin")

    before = ucx_md.stats().misses
    ours, theirs = compare(
        lambda: ucx_md.register(array).close(), bare, calls=calls, rounds=rounds, warmup=1
    )
    check(ucx_md.stats().misses - before == calls * (rounds + 1), "a miss in every call")
    peer = "cuMemHostRegister + cuMemHostUnregister"
    return time_row(_MISS, "µs", ours, peer, theirs, target_ratio=0.95, key=Key.MISS)


def _untouched(numpy: Any, size: int) -> Row:
    pin, unpin, flags = _bare_driver()

    def ours() -> float:
        array, kept = numpy.empty(size, "uint8"), []
        seconds = timed(lambda: kept.append(ucx_md.register(array)))
        with kept[0]:
            check_round_trip(array[:4096], array[-4096:], gpu=True)
        return seconds

    def bare() -> float:
        array = numpy.empty(size, "uint8")
        seconds = timed(lambda: cuda.check("a bare pin", pin(array.ctypes.data, size, flags)[0]))
        unpin(array.ctypes.data)
        return seconds

    value, theirs = medians(ours, bare, rounds=3)
    name, target = _UNTOUCHED.format(format_size(size)), 3 if size == _FULL_SIZE else None
    more = {"target_ratio": target, "threads": resources.usable_cpus(), "key": Key.UNTOUCHED}
    return time_row(name, "s", value, "cuMemHostRegister", theirs, **more)


def _shared(size: int, gpu: bool) -> Row:
    huge: dict[bool, float] = {}

    def trial(shared: bool) -> float:
        kept, domains = [], None if gpu else ()
        seconds = timed(lambda: kept.append(ucx_md.alloc(size, shared=shared, domains=domains)))
        with kept.pop() as buffer:
            huge[shared] = buffer.huge_page_bytes / size
            check_ends(buffer, gpu)
        return seconds

    ours, private = medians(*(functools.partial(trial, each) for each in (True, False)), rounds=3)
    name = f"alloc {format_size(size)} {'pinned' if gpu else 'unpinned'}, shared"
    note = f"{huge[True]:.0%} on huge pages, against {huge[False]:.0%}"
    target = 1 / 1.5 if size == _FULL_SIZE else None
    more = {"target_ratio": target, "threads": resources.usable_cpus(), "note": note}
    return time_row(name, "s", ours, "private", private, **more)
