"""Measure what a program does only once, and which no cache can help with."""

from collections.abc import Iterator

from ucx_md._bench import first_pins
from ucx_md._bench.measure import Row


def rows(quick: bool) -> Iterator[Row]:
    yield from first_pins.rows(quick)
