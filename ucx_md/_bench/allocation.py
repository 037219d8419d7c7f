"""Measure large pinned allocations, the memory that they take, and blocks from a pool."""

import functools
import importlib.util
import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import ucx_md
from ucx_md import cuda
from ucx_md._base import procfs, resources
from ucx_md._bench import peers
from ucx_md._bench.measure import Row, check, compare, medians, time_row, timed
from ucx_md.limits import format_size

_FULL_SIZE = 8 << 30
_BLOCK = 4096
_TORCH_SETTING = "pinned_use_cuda_host_register:True,pinned_num_register_threads:16"


def _just_over_half(size: int) -> int:
    """Return a size just over half of a power of two, such as 4.1 GiB for 8.

    That is the worst case for an allocator that rounds up to a power of two, as torch's does.
    """
    return size * 41 // 80


def _resident() -> int:
    return procfs.table("/proc/self/status").get("VmRSS", 0) * 1024


def _percent_over(size: int, allocate: Callable[[int], Any]) -> float:
    before = _resident()
    _kept = allocate(size)
    return (_resident() - before - size) / size * 100


def _seconds_to(allocate: Callable[[], Any]) -> float:
    """Time an allocation without its release."""
    kept: list[Any] = []
    return timed(lambda: kept.append(allocate()))


def _measure_torch(size: int, calls: int) -> dict[str, float] | str:
    """Measure torch's pinned allocator.

    This runs in a process of its own, because torch reads its allocator's setting only once.
    """
    import torch

    if not torch.cuda.is_available():
        return "torch finds no GPU"

    def pinned(nbytes: int) -> Any:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    torch.zeros(1, device="cuda")
    empty, uint8 = torch.empty, torch.uint8
    (block,) = compare(lambda: empty(_BLOCK, dtype=uint8, pin_memory=True), calls=calls)
    empty_cache = getattr(torch._C, "_host_emptyCache", None)

    def trial() -> float:
        seconds = _seconds_to(lambda: pinned(size))
        if empty_cache:
            empty_cache()
        return seconds

    # If torch's cache cannot be emptied, only the first allocation is a real one.
    (seconds,) = medians(trial, rounds=3 if empty_cache else 1, warmup=0)
    figures = {"block": block, "seconds": seconds}
    if empty_cache:
        figures["over"] = _percent_over(_just_over_half(size), pinned)
    return figures


def _torch(size: int, calls: int) -> dict[str, float] | str:
    """Return torch's figures, or why there are none."""
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": _TORCH_SETTING}
    environment.pop("PYTORCH_ALLOC_CONF", None)
    command = [sys.executable, "-P", "-m", __name__, str(size), str(calls)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode:
        return f"torch failed: {child.stderr.strip().rpartition(os.linesep)[2] or child.returncode}"
    figures: dict[str, float] | str = json.loads(child.stdout.splitlines()[-1])
    return figures


def _check_ends(buffer: ucx_md.Buffer, gpu: bool) -> None:
    """Send new bytes from the first page to the last, through the GPU if there is one."""
    data = os.urandom(_BLOCK)
    first, last = (buffer.view(_BLOCK, "uint8", at) for at in (0, buffer.length - _BLOCK))
    memoryview(first)[:] = data
    with ucx_md.alloc(_BLOCK, mem_type="cuda" if gpu else "host", domains=()) as between:
        ucx_md.copy(between, first)
        ucx_md.copy(last, between)
    check(bytes(last) == data, "a copy within a new allocation")


def _time_alloc(size: int, gpu: bool) -> tuple[float, str]:
    """Return the seconds for `alloc`, and a note on where they went."""
    allocate = functools.partial(ucx_md.alloc, size, domains=None if gpu else ())
    # This first allocation is not timed, because a virtual machine's first touch of RAM is slow.
    with allocate() as buffer:
        huge = buffer.huge_page_bytes / size
        _check_ends(buffer, gpu)
    start = time.perf_counter()
    with ucx_md.alloc(size, domains=()) as plain:
        faulted = time.perf_counter()
        phases = f"faulting {faulted - start:.3f} s"
        if gpu:
            with ucx_md.register(plain, extent="exact"):
                phases += f", pinning {time.perf_counter() - faulted:.3f} s"
    (seconds,) = medians(lambda: _seconds_to(allocate), rounds=3, warmup=0)
    return seconds, f"{phases}; {resources.usable_cpus()} threads, {huge:.0%} on huge pages"


def _time_driver(size: int) -> float:
    with cuda.context():
        start = time.perf_counter()
        pointer = cuda.call("cuMemHostAlloc", size, 0)
        seconds = time.perf_counter() - start
        cuda.call("cuMemFreeHost", pointer)
    return seconds


def _time_pool(live: int, calls: int, gpu: bool) -> float:
    with ucx_md.Pool((live + 1) * _BLOCK * 2, domains=None if gpu else ()) as pool:
        # Keep every other block, so that the pool has live blocks of many sizes, with holes between
        # them that are too small to use.
        blocks = [pool.alloc(256 * (1 + n % 13)) for n in range(2 * live)][::2]
        alloc = pool.alloc
        (seconds,) = compare(lambda: alloc(_BLOCK).close(), calls=calls)
        for number, block in enumerate(blocks):
            memoryview(block)[:4] = number.to_bytes(4)
        memoryview(alloc(_BLOCK))[:] = bytes(_BLOCK)
        intact = all(int.from_bytes(memoryview(b)[:4]) == n for n, b in enumerate(blocks))
        check(intact and pool.stats().blocks == live, "taking blocks from a pool")
    return seconds


def _size(quick: bool) -> int:
    """Return the full size, or the power of two that leaves this machine room to spare."""
    rooms = [room.available for room in (resources.ram_room(), resources.cgroup_room()) if room]
    fitting = 1 << (min(rooms, default=_FULL_SIZE) * 2 // 3).bit_length() - 1
    return min(64 << 20 if quick else _FULL_SIZE, fitting)


def rows(quick: bool) -> Iterator[Row]:
    size, calls = _size(quick), 2000 if quick else 20000
    if no_gpu := peers.no_gpu():
        size = min(size, 1 << 30)
    gpu, full = not no_gpu, size == _FULL_SIZE
    seconds, note = _time_alloc(size, gpu)
    torch = no_gpu or _torch(size, calls)
    peer, no_peer = ({}, torch) if isinstance(torch, str) else (torch, None)

    name = f"alloc {format_size(size)} pinned"
    if gpu:
        theirs, target = _time_driver(size), 7 if full else None
        yield time_row(name, "s", seconds, "cuMemHostAlloc", theirs, target_ratio=target, note=note)
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        theirs = _seconds_to(lambda: mmap.mmap(-1, size, flags))
        unpinned = f"alloc {format_size(size)} unpinned"
        yield time_row(unpinned, "s", seconds, "mmap with MAP_POPULATE", theirs, note=note)
    name += ", against torch"
    if no_peer:
        yield Row(name, skipped=no_peer)
    else:
        tuned, least = "torch, host register, 16 threads", 1.5 if full else None
        yield time_row(name, "s", seconds, tuned, peer["seconds"], target_ratio=least)

    allocate = functools.partial(ucx_md.alloc, domains=None if gpu else ())
    yield Row(
        f"resident memory for {format_size(_just_over_half(size))}",
        abs(_percent_over(_just_over_half(size), allocate)),
        "% off",
        target_value=None if quick else 1,
        note=f"torch takes {peer['over']:.0f}% more than asked" if "over" in peer else None,
    )

    for live in (10, 1000 if quick else 100_000):
        name, seconds = f"pool.alloc + close, {live:,} blocks live", _time_pool(live, calls, gpu)
        if no_peer:
            yield Row(name, seconds * 1e6, "µs", note=f"no peer: {no_peer}")
        else:
            cached = "torch, cached pinned block"
            yield time_row(name, "µs", seconds, cached, peer["block"], target_ratio=1)


if __name__ == "__main__":
    print(json.dumps(_measure_torch(*map(int, sys.argv[1:]))))
