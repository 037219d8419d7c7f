"""Measure handing many tensors to a running process, against torch.multiprocessing."""

import functools
import gc
import importlib.util
import itertools
import time
from collections.abc import Iterator
from typing import Any

import ucx_md
from ucx_md._bench.measure import Row, check, medians, time_row, timed
from ucx_md.limits import format_size

_PEER = "torch.multiprocessing"


def _receive(pipe: Any) -> None:
    """Receive sets of keys or tensors, and check their values.

    Like a consumer of model weights, it keeps each set until the next has arrived.
    """
    import torch

    kept: dict[str, list[Any]] = {}
    while (message := pipe.recv()) is not None:
        way, tensors = message
        if way == "ucx_md":
            tensors = [torch.from_dlpack(each.__dlpack__()) for each in ucx_md.attach_many(tensors)]
        pipe.send(len(tensors))
        first = pipe.recv()
        right = torch.stack([(each == first + i).all() for i, each in enumerate(tensors)]).all()
        kept[way] = tensors
        if len(tensors) == 1:
            # Collect during the warm-up. A full collection is due after the imports, and would
            # otherwise land in a timed trial.
            gc.collect()
        del message, tensors
        pipe.send(bool(right))


class _Sender:
    def __init__(self, pipe: Any, device: str) -> None:
        self._pipe, self._device = pipe, device
        self._values = itertools.count(1, 10_000)

    def tensors(self, way: str, count: int, nbytes: int) -> list[Any]:
        import torch

        words = nbytes // 4
        if self._device == "cuda":
            return [torch.empty(words, dtype=torch.int32, device="cuda") for _ in range(count)]
        # The tensors are slices of one block, because torch needs a descriptor for each shared
        # storage.
        if way == _PEER:
            block = torch.empty((count, words), dtype=torch.int32).share_memory_()
        else:
            memory = ucx_md.alloc(count * nbytes, shared=True, domains=())
            block = torch.from_dlpack(memory.view((count, -1), "int32"))
        return list(block)

    def _hand_over(self, way: str, tensors: list[Any]) -> None:
        if way == _PEER:
            self._pipe.send((way, tensors))
            count = self._pipe.recv()
        else:
            with ucx_md.register_many(tensors, domains=()) as registrations:
                self._pipe.send((way, registrations.export()))
                count = self._pipe.recv()
        check(count == len(tensors), way)

    def trial(self, way: str, tensors: list[Any]) -> float:
        import torch

        first = next(self._values)
        for index, tensor in enumerate(tensors):
            tensor.fill_(first + index)
        if self._device == "cuda":
            torch.cuda.synchronize()
        seconds = timed(lambda: self._hand_over(way, tensors))
        self._pipe.send(first)
        check(self._pipe.recv(), way)
        # Both ways release the previous set in the background or lazily. Let that finish before the
        # next trial.
        time.sleep(0.03)
        return seconds


def _measure(name: str, device: str, count: int, nbytes: int, rounds: int) -> Iterator[Row]:
    import torch.multiprocessing

    processes = torch.multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    receiver = processes.Process(target=_receive, args=(theirs,), daemon=True)
    receiver.start()
    theirs.close()
    sender, ways = _Sender(ours, device), ("ucx_md", _PEER)
    try:
        # Send one small tensor each way first, so that "first time" leaves out imports and context
        # creation.
        starters = [sender.tensors(way, 1, 4096) for way in ways]
        for way, tensors in zip(ways, starters, strict=True):
            sender.trial(way, tensors)
        trials = [
            functools.partial(sender.trial, way, sender.tensors(way, count, nbytes)) for way in ways
        ]
        cold = medians(*trials, rounds=1, warmup=0)
        warm = medians(*trials, rounds=rounds)
        ours.send(None)
        receiver.join(30)
    finally:
        receiver.kill()
    note = "until the receiver holds torch tensors"
    for when, (value, peer), least in ("warm", warm, 3), ("first time", cold, 1):
        target = least if device == "cuda" else None
        yield time_row(f"{name}, {when}", "ms", value, _PEER, peer, target_ratio=target, note=note)


def rows(quick: bool) -> Iterator[Row]:
    count, nbytes, rounds = (100, 1 << 20, 3) if quick else (1000, 4 << 20, 9)
    name = f"share {count:,} CUDA tensors of {format_size(nbytes)}"
    if importlib.util.find_spec("torch") is None:
        yield Row(name, skipped="torch is not installed")
        return
    import torch

    if not torch.cuda.is_available():
        yield Row(name, skipped="torch has no GPU")
        yield from _measure(f"share {count:,} host tensors of 4 KiB", "cpu", count, 4096, rounds)
    elif torch.cuda.mem_get_info()[0] < 2 * count * nbytes + (2 << 30):
        yield Row(name, skipped=f"it needs {format_size(2 * count * nbytes)} of free GPU memory")
    else:
        yield from _measure(name, "cuda", count, nbytes, rounds)
