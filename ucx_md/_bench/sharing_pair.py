"""A sender and its receiver, both fresh processes, which `sharing` starts and times in turn.

Run as a program, this is the sender. It reports that both are ready, waits for a line, and prints
its timings. Nothing here may use a name of `ucx_md` earlier, because the first use loads the
package, and that belongs to the very first share.
"""

import functools
import gc
import itertools
import json
import multiprocessing
import sys
import time
from typing import Any

import ucx_md
from ucx_md._bench.measure import check, medians, timed

OURS, PEER = "ucx_md", "torch.multiprocessing"


def _start_torch(device: str) -> Any:
    """Import torch and make its context. The collector then stays off, as in `timeit`."""
    import torch.multiprocessing

    torch.zeros(1, device=device).item()
    gc.disable()
    return torch


def _receive(pipe: Any, device: str) -> None:
    """Receive sets of keys or tensors, and check their values.

    Like a consumer of model weights, it keeps each set until the next has arrived.
    """
    torch = _start_torch(device)
    pipe.send("ready")
    kept: dict[str, list[Any]] = {}
    while (message := pipe.recv()) is not None:
        way, tensors = message
        if way == OURS:
            tensors = [torch.from_dlpack(each.__dlpack__()) for each in ucx_md.attach_many(tensors)]
        pipe.send(len(tensors))
        first = pipe.recv()
        right = torch.stack([(each == first + i).all() for i, each in enumerate(tensors)]).all()
        kept[way] = tensors
        del message, tensors
        pipe.send(bool(right))
    kept.clear()
    pipe.send("released")
    pipe.recv()


class _Sender:
    def __init__(self, pipe: Any, device: str) -> None:
        self._pipe, self._device = pipe, device
        self._torch = _start_torch(device)
        self._values = itertools.count(1, 10_000)

    def tensors(self, way: str, sizes: list[int]) -> list[Any]:
        torch, words = self._torch, [size // 4 for size in sizes]
        if self._device == "cuda":
            return [torch.empty(each, dtype=torch.int32, device="cuda") for each in words]
        # The tensors are slices of one block, because torch needs a descriptor for each shared
        # storage.
        if way == PEER:
            block = torch.empty(sum(words), dtype=torch.int32).share_memory_()
        else:
            block = torch.from_dlpack(
                ucx_md.alloc(sum(sizes), shared=True, domains=()).view(-1, "int32")
            )
        return list(block.split(words))

    def _hand_over(self, way: str, tensors: list[Any]) -> None:
        if way == PEER:
            self._pipe.send((way, tensors))
            count = self._pipe.recv()
        else:
            with ucx_md.register_many(tensors, domains=()) as registrations:
                self._pipe.send((way, registrations.export()))
                count = self._pipe.recv()
        check(count == len(tensors), way)

    def trial(self, way: str, tensors: list[Any]) -> float:
        first = next(self._values)
        for index, tensor in enumerate(tensors):
            tensor.fill_(first + index)
        if self._device == "cuda":
            self._torch.cuda.synchronize()
        seconds = timed(lambda: self._hand_over(way, tensors))
        self._pipe.send(first)
        check(self._pipe.recv(), way)
        # Both ways release the previous set in the background or lazily. Let that finish before the
        # next trial.
        time.sleep(0.03)
        return seconds

    def measure(
        self, ways: list[str], sizes: list[int], starter: bool, warm_rounds: int
    ) -> dict[str, dict[str, float]]:
        """Return each way's seconds for the first share of `sizes`, and for later ones."""
        starters = [self.tensors(way, [4096]) for way in ways if starter]
        for way, tensors in zip(ways, starters, strict=False):
            self.trial(way, tensors)
        trials = [functools.partial(self.trial, way, self.tensors(way, sizes)) for way in ways]
        seconds = {"first": {way: trial() for way, trial in zip(ways, trials, strict=True)}}
        if warm_rounds:
            seconds["warm"] = dict(zip(ways, medians(*trials, rounds=warm_rounds), strict=True))
        return seconds

    def release(self) -> None:
        """Give the GPU's memory back, for the next pair."""
        self._pipe.send(None)
        self._pipe.recv()
        if self._device == "cuda":
            self._torch.cuda.ipc_collect()
            self._torch.cuda.empty_cache()


def _send(device: str, **work: Any) -> None:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    receiver = processes.Process(target=_receive, args=(theirs, device), daemon=True)
    receiver.start()
    theirs.close()
    sender = _Sender(ours, device)
    print(json.dumps(ours.recv()), flush=True)
    if sys.stdin.readline():
        seconds = sender.measure(**work)
        sender.release()
        print(json.dumps(seconds), flush=True)
        # Exiting takes a while, and would disturb the pair that is timed next.
        sys.stdin.read()
        ours.send(None)
        receiver.join()


if __name__ == "__main__":
    _send(**json.loads(sys.argv[1]))
