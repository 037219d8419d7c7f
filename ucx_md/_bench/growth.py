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
from ucx_md._bench.measure import Row, medians, time_row, timed
from ucx_md._bench.registration import NullDomain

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


@case("flush with as many registrations open", 500)
def _flush(count: int) -> float:
    memory = memoryview(mmap.mmap(-1, count * _PAGE, mmap.MAP_PRIVATE))
    with ucx_md.Context(domains=NullDomain()) as context, contextlib.ExitStack() as stack:
        for start in range(0, len(memory), _PAGE):
            stack.enter_context(context.register(memory[start : start + 64]))
        return timed(context.flush, count) * count
