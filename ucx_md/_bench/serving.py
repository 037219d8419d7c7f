"""Measure what moving a KV cache's blocks costs a model that runs beside it, and their rate there.

The model and the copies are queued on two streams behind one sleeping kernel, so that they start
together and neither waits for Python. Both are timed only for as long as the other is running.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.kv_caches import OURS, Cache, Paged, Scattered
from ucx_md._bench.link import LINK, WAYS, Link, and_wait
from ucx_md._bench.measure import Row, Work, compare, medians, rate_row, time_row, timed

_OVERLAP = 0.03  # seconds for which the two run side by side, at least
_TIME_TO_QUEUE = 0.02
# The keys of each model's step, and of the copy's rate beside it.
_KEYS = {
    "decode": (Key.DECODE_STEP, Key.DECODE_RATE),
    "prefill": (Key.PREFILL_STEP, Key.PREFILL_RATE),
}
ALONE = "alone"


class _Model:
    """A graph of bfloat16 products: `tokens` rows against `count` weights of one shape."""

    def __init__(self, torch: Any, name: str, tokens: int, count: int, *shape: int) -> None:
        self.torch, self.name, self.stream = torch, name, torch.cuda.Stream()
        options = {"dtype": torch.bfloat16, "device": "cuda"}
        self._input = torch.randn(tokens, shape[0], **options)
        self._weights = [torch.randn(shape, **options) for _ in range(count)]
        self._output = self._input @ self._weights[0]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for weight in self._weights:
                torch.mm(self._input, weight, out=self._output)
        self._step = timed(lambda: (self._graph.replay(), torch.cuda.synchronize()), 5)

    def _queue(self, work: Work, count: int, stream: Any, start: Any) -> list[Any]:
        """Queue `work` again and again once `start` has happened, with an event after each."""
        stream.wait_event(start)
        events = [self.torch.cuda.Event(enable_timing=True) for _ in range(count)]
        with self.torch.cuda.stream(stream):
            for event in events:
                work()
                event.record()
        return events

    def run(self, mover: Work | None, stream: Any, idle: float) -> list[float]:
        """Return the seconds for a step, and then for a move that takes `idle` seconds alone."""
        moves = max(math.ceil(_OVERLAP / idle), 2)
        peers.sleep_on_gpu(self.torch, _TIME_TO_QUEUE)
        start = self.torch.cuda.Event(enable_timing=True)
        start.record()
        steps = max(math.ceil(1.2 * moves * idle / self._step), 4)
        queued = [self._queue(self._graph.replay, steps, self.stream, start)]
        if mover:
            queued.append(self._queue(mover, moves, stream, start))
        self.torch.cuda.synchronize()
        times = [[start.elapsed_time(event) / 1000 for event in events] for events in queued]
        end = min(each[-1] for each in times)
        inside = [[time for time in each if time <= end] or each[:1] for each in times]
        return [each[-1] / len(each) for each in inside]


def rows(quick: bool) -> Iterator[Row]:
    if not (torch := peers.cuda_torch()):
        yield Row("copies beside a model", skipped="no torch that sees a GPU")
        return
    link, stream = Link(torch), torch.cuda.Stream()
    models = (
        _Model(torch, "decode", 16, 5, 5120, 13824),
        _Model(torch, "prefill", 8192, 4, 8192, 8192),
    )
    for layout in (Scattered, Paged):
        cache = layout(torch, link.size // (8 if quick else 1), stream)
        for way in WAYS:
            yield from _rows_of(cache, way, link, models, 1 if quick else 5)


def _rows_of(
    cache: Cache, way: str, link: Link, models: tuple[_Model, ...], rounds: int
) -> Iterator[Row]:
    movers, work = cache.movers(way), f"{cache.name}, {way}"
    with cache.torch.cuda.stream(cache.stream):
        waited = (and_wait(mover, cache.stream.cuda_stream) for mover in movers.values())
        bare, *seconds = compare(link.copy(way), *waited, rounds=rounds)
    idle, bare = dict(zip(movers, seconds, strict=True)), bare * cache.size / link.size
    others = [name for name in movers if name != OURS]
    name = f"{work}, on an idle GPU"
    for peer, theirs in ((LINK, bare), *((other, idle[other]) for other in others)):
        yield rate_row(name, cache.size, idle[OURS], peer, theirs, key=Key.IDLE_RATE)
    for model in models:
        step, move = _side_by_side(model, cache, movers, idle, rounds)
        step_key, rate_key = _KEYS[model.name]
        name, judged = f"a {model.name} step beside {work}", model.name == "decode"
        slowest = 1 / 1.15 if judged else None
        yield time_row(
            name, "ms", step[OURS], ALONE, step[ALONE], target_ratio=slowest, key=step_key
        )
        for peer in others:
            yield time_row(name, "ms", step[OURS], beside(peer), step[peer], key=step_key)
        name, least = f"{work}, beside a {model.name}", cache.target if judged else None
        yield rate_row(name, cache.size, move[OURS], LINK, bare, target_ratio=least, key=rate_key)
        for peer in others:
            yield rate_row(name, cache.size, move[OURS], peer, move[peer], key=rate_key)


def beside(mover: str) -> str:
    """Return the name of the peer that is a model's step beside another way to move blocks."""
    return f"beside {mover}"


def _side_by_side(
    model: _Model, cache: Cache, movers: dict[str, Work], idle: dict[str, float], rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the median seconds of a step, and of a move, by the mover's name."""
    moves: dict[str, list[float]] = {name: [] for name in (ALONE, *movers)}

    def trial(name: str) -> float:
        step, *move = model.run(movers.get(name), cache.stream, idle.get(name, idle[OURS]))
        moves[name] += move
        return step

    steps = medians(*(functools.partial(trial, name) for name in moves), rounds=rounds)
    return (
        dict(zip(moves, steps, strict=True)),
        {name: statistics.median(moves[name][-rounds:]) for name in movers},
    )
