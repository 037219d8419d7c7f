"""Define a benchmark's row, and the timing that all groups share."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

Work = Callable[[], object]
Trial = Callable[[], float]

_PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}


@dataclass(frozen=True)
class Row:
    """One figure, beside a peer's from the same run, or the reason why there is none.

    At most one target is given. `target_ratio` is the least `ratio` that passes.
    `target_value` is the worst `value` that passes. `target_difference` is by how many units
    `value` may be worse than `peer_value`. Rows with a `series` and a `size` in bytes are the
    points of a chart. `threads` is the most that our side uses, where that can be more than one.
    The rows that the manual shows have a `key`.
    """

    name: str
    value: float | None = None
    unit: str = ""
    _: KW_ONLY
    peer: str | None = None
    peer_value: float | None = None
    higher_is_better: bool = False
    target_ratio: float | None = None
    target_value: float | None = None
    target_difference: float | None = None
    note: str | None = None
    skipped: str | None = None
    series: str | None = None
    size: int | None = None
    threads: int | None = None
    key: str | None = None

    @property
    def ratio(self) -> float | None:
        """How many times better than the peer: above 1 is a win, whatever the unit."""
        if not self.value or not self.peer_value:
            return None
        ratio = self.value / self.peer_value
        return ratio if self.higher_is_better else 1 / ratio

    @property
    def met(self) -> bool | None:
        """Whether the target holds; None without a target, or without a figure that it needs."""
        if self.value is None:
            return None
        sign = 1 if self.higher_is_better else -1
        if self.target_value is not None:
            return sign * (self.value - self.target_value) >= 0
        if self.target_difference is not None and self.peer_value is not None:
            return sign * (self.peer_value - self.value) <= self.target_difference
        if self.target_ratio is not None and self.ratio is not None:
            return self.ratio >= self.target_ratio
        return None


def time_row(name: str, unit: str, ours: float, peer: str, theirs: float, **more: Any) -> Row:
    """Return a row that gives our seconds and the peer's in `unit`."""
    scale = _PER_SECOND[unit]
    return Row(name, ours * scale, unit, peer=peer, peer_value=theirs * scale, **more)


def rate_row(name: str, size: int, ours: float, peer: str, theirs: float, /, **more: Any) -> Row:
    """Return a row that gives, as rates, our seconds and the peer's for `size` bytes."""
    return Row(
        name,
        gb_per_s(size, ours),
        "GB/s",
        peer=peer,
        peer_value=gb_per_s(size, theirs),
        higher_is_better=True,
        **more,
    )


def timed(work: Work, calls: int = 1) -> float:
    """Return the seconds that one of `calls` calls took. The collector is off, as in `timeit`."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            work()
        return (time.perf_counter() - start) / calls
    finally:
        if collecting:
            gc.enable()


def medians(*trials: Trial, rounds: int = 7, warmup: int = 1) -> list[float]:
    """Return the median of what each trial reports. Use this for work that needs untimed set-up.

    The trials take turns, and each round starts with the next one, so that neither drift in the
    machine's speed nor going first favours any.
    """
    samples: list[list[float]] = [[] for _ in trials]
    for turn in range(-warmup, rounds):
        for step in range(len(trials)):
            index = (turn + step) % len(trials)
            sample = trials[index]()
            if turn >= 0:
                samples[index].append(sample)
    return [statistics.median(each) for each in samples]


def compare(*works: Work, calls: int = 1, rounds: int = 7, warmup: int = 1) -> list[float]:
    """Return each work's median seconds a call, from interleaved rounds of `calls` calls."""
    trials = (functools.partial(timed, work, calls) for work in works)
    return medians(*trials, rounds=rounds, warmup=warmup)


def gb_per_s(nbytes: int, seconds: float) -> float:
    return nbytes / seconds / 1e9


def check(correct: object, what: str) -> None:
    """Fail the group unless the bytes were right. Unlike `assert`, this survives `python -O`."""
    if not correct:
        raise RuntimeError(f"wrong bytes after {what}")
