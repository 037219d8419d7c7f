"""Measure how the cost of one item grows with the number of items.

A case is a function that handles `count` items and returns the seconds that this took. Its row
gives the time per item at 10 n, beside that at n. Work of order n log n stays near a ratio of 1,
and quadratic work falls towards 0.1. To add a row, write such a function under `@case`.
"""

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator

import ucx_md
from ucx_md._bench import growth_cache
from ucx_md._bench.measure import Row, check, medians, time_row, timed

Case = Callable[[int], float]

_PAGE = mmap.PAGESIZE
_cases: list[tuple[str, int, Case]] = []


def case(name: str, n: int) -> Callable[[Case], Case]:
    """Add a row that is measured at `n` and `10 * n` items, or a fifth of those with `--quick`.

    The row is skipped if its function raises `NoDeviceError` or `OutOfMemoryError`.
    """

    def add(function: Case) -> Case:
        _cases.append((name, n, function))
        return function

    return add


def rows(quick: bool) -> Iterator[Row]:
    for name, n, function in _cases:
        yield _measure(name, n // 5 if quick else n, function)


def _measure(name: str, n: int, function: Case) -> Row:
    name = f"{name}, each of {10 * n:,}"
    try:
        many, few = medians(*(functools.partial(function, size) for size in (10 * n, n)), rounds=3)
    except (ucx_md.NoDeviceError, ucx_md.OutOfMemoryError) as error:
        return Row(name, skipped=str(error))
    return time_row(name, "µs", many / (10 * n), f"each of {n:,}", few / n, target_ratio=0.5)


case("growing prefixes of an array in host", 150)(growth_cache.host_prefixes)
case("growing prefixes of GPU memory in cuda_copy", 300)(growth_cache.cuda_device_prefixes)
case("growing exact prefixes of an array in cuda_copy", 150)(growth_cache.cuda_host_prefixes)
case("slices of a registered file", 1000)(growth_cache.file_slices)
case("rows that the program has locked", 150)(growth_cache.locked_rows)
case("one buffer with remote rights", 1000)(growth_cache.remote_rights)
case("hits on a set's members with no watcher", 1000)(growth_cache.unwatched_set_members)
case("the regions of a set's member", 1000)(growth_cache.member_regions)
case("flush with as many registrations open", 500)(growth_cache.flushes)


@case("exporting shared allocations", 80)
def _export_allocations(count: int) -> float:
    with contextlib.ExitStack() as stack:
        buffers = [
            stack.enter_context(ucx_md.alloc(_PAGE, shared=True, domains=())) for _ in range(count)
        ]
        return timed(lambda: [each.export() for each in buffers], 1)


@case("aligned blocks from a fragmented Pool", 2000)
def _aligned_blocks(count: int) -> float:
    unit = 256
    with ucx_md.Pool(8 * unit * count, domains=()) as pool:
        # Leave holes that are long enough for the request, but not from an aligned start.
        blocks = [pool.alloc(size * unit) for _ in range(count) for size in (1, 2, 1)]
        del blocks[1::3]
        return timed(lambda: [pool.alloc(2 * unit, alignment=2 * unit) for _ in range(count)], 1)


@case("one source copied to a list", 2000)
def _one_source(count: int) -> float:
    source = bytes(range(64))
    destinations = [bytearray(len(source)) for _ in range(count)]
    seconds = timed(lambda: ucx_md.copy(destinations, [source] * count))
    check(all(each == source for each in destinations), "a copy to a list")
    return seconds
