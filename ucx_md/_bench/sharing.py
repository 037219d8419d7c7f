"""Measure handing many tensors to a running process, against torch.multiprocessing."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ucx_md._bench import sharing_pair
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, time_row
from ucx_md._bench.sharing_pair import OURS, PEER
from ucx_md.limits import format_size

_BOTH_ORDERS = ([OURS, PEER], [PEER, OURS])
_ROOM_FOR_CONTEXTS = 16 << 30  # of sixteen processes


def _model(width: int) -> list[int]:
    """Return the bytes of each tensor of a 16-bit transformer of 32 layers: 384 tensors."""
    norms, biases, weights = [1, 1, 1, 1], [3, 1, 4, 1], [3 * width, width, 4 * width, 4 * width]
    layer = [2 * width * n for each in zip(norms, weights, biases, strict=True) for n in each]
    return layer * 32


def _answer(sender: "subprocess.Popen[str]") -> Any:
    assert sender.stdout is not None
    if line := sender.stdout.readline():
        return json.loads(line)
    raise RuntimeError(f"a sending process ended with status {sender.wait()}")


def _run_pairs(pairs: list[dict[str, Any]], expandable: bool) -> list[Any]:
    """Start a fresh sender and receiver for each item, all at once, and time one pair at a time."""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    environment.pop("PYTORCH_ALLOC_CONF", None)
    with contextlib.ExitStack() as stack:
        senders, results = [], []
        for pair in pairs:
            command = [sys.executable, "-P", "-m", sharing_pair.__name__, json.dumps(pair)]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            senders.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
        for sender in senders:
            assert sender.stdin is not None
            stack.callback(sender.stdin.close)  # so that they all exit at once
            _answer(sender)
        for sender in senders:
            print(file=sender.stdin, flush=True)
            results.append(_answer(sender))
        return results


def _row(name: str, results: list[Any], when: str, target: float | None, key: Key) -> Row:
    samples = [each[when] for each in results if when in each]
    ours, theirs = ([each[way] for each in samples if way in each] for way in (OURS, PEER))
    note = "until the receiver holds torch tensors"
    value, peer = statistics.median(ours), statistics.median(theirs)
    return time_row(name, "ms", value, PEER, peer, target_ratio=target, note=note, key=key)


def _measure(name: str, device: str, sizes: list[int], quick: bool) -> Iterator[Row]:
    gpu, rounds = device == "cuda", 1 if quick else 4

    def pairs(sizes: list[int], orders: Any, count: int, starter: bool) -> list[dict[str, Any]]:
        # A starter is one small tensor, sent first, which leaves imports and threads out.
        common = {"device": device, "sizes": sizes, "starter": starter, "warm_rounds": 0}
        return [common | {"ways": orders[index % 2]} for index in range(count)]

    many = pairs(sizes, _BOTH_ORDERS, rounds, starter=True)
    many[0]["warm_rounds"] = 3 if quick else 9
    results = _run_pairs(many, expandable=False)
    yield _row(f"{name}, warm", results, "warm", 3 if gpu else None, Key.SHARE_WARM)
    yield _row(f"{name}, first time", results, "first", 2 if gpu else None, Key.SHARE_FIRST)
    if not gpu:
        return
    model = _model(256 if quick else 2048)
    name = f"share {len(model)} weights of {format_size(sum(model))} in all"
    # Here each way has processes of its own, or the second would find the driver's IPC started.
    results = _run_pairs(pairs(model, ([OURS], [PEER]), 2 * rounds, False), expandable=False)
    yield _row(f"{name}, from a cold start", results, "first", 1, Key.SHARE_VERY_FIRST)
    results = _run_pairs(pairs(model, _BOTH_ORDERS, rounds, starter=True), expandable=True)
    yield _row(
        f"{name}, expandable segments, first time", results, "first", 1.2, Key.SHARE_EXPANDABLE
    )


def rows(quick: bool) -> Iterator[Row]:
    count, nbytes = (100, 1 << 20) if quick else (1000, 4 << 20)
    name = f"share {count:,} CUDA tensors of {format_size(nbytes)}"
    if importlib.util.find_spec("torch") is None:
        yield Row(name, skipped="torch is not installed")
        return
    import torch

    needed = 2 * count * nbytes + _ROOM_FOR_CONTEXTS // (4 if quick else 1)
    if not torch.cuda.is_available():
        yield Row(name, skipped="torch has no GPU")
        yield from _measure(f"share {count:,} host tensors of 4 KiB", "cpu", [4096] * count, quick)
    elif torch.cuda.mem_get_info()[0] < needed:
        yield Row(name, skipped=f"it needs {format_size(needed)} of free GPU memory")
    else:
        yield from _measure(name, "cuda", [nbytes] * count, quick)
