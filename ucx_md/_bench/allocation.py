"""Measure large pinned allocations, the memory that they take, and blocks from a pool."""

import functools
import importlib.util
import json
import mmap
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ucx_md
from ucx_md import cuda
from ucx_md._base import procfs, resources
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, check, compare, medians, time_row, timed
from ucx_md._bench.memory import check_ends, fitting_size
from ucx_md.limits import format_size

_GIB = 1 << 30
_FULL_SIZE = 8 * _GIB
_BLOCK = 4096
_TUNED_TORCH = "tuned torch"
_TORCH_SETTING = "pinned_use_cuda_host_register:True,pinned_num_register_threads:16"


def _just_over_half(size: int) -> int:
    """Return a size just over half of a power of two, such as 4.1 GiB for 8.

    That is the worst case for an allocator that rounds up to a power of two, as torch's does.
    """
    return size * 41 // 80


def _resident() -> int:
    return procfs.table("/proc/self/status").get("VmRSS", 0) * 1024


def _bytes_to(allocate: Callable[[], Any]) -> float:
    """Return by how much an allocation grows this process's resident memory."""
    before = _resident()
    _kept = allocate()
    return _resident() - before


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
    if empty_cache is None:
        return "this torch cannot empty its cache of pinned memory"

    def uncached(measure: Callable[[Callable[[], Any]], float], nbytes: int) -> float:
        figure = measure(lambda: pinned(nbytes))
        empty_cache()
        return figure

    seconds, resident = medians(
        lambda: uncached(_seconds_to, size),
        lambda: uncached(_bytes_to, _just_over_half(size)),
        rounds=3,
        warmup=0,
    )
    return {"block": block, "seconds": seconds, "resident": resident}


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


def _time_driver(size: int) -> float:
    pointers: list[int] = []
    with cuda.context():
        seconds = timed(lambda: pointers.append(cuda.call("cuMemHostAlloc", size, 0)))
        cuda.call("cuMemFreeHost", *pointers)
    return seconds


def _time_mmap(size: int) -> float:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    return _seconds_to(lambda: mmap.mmap(-1, size, flags))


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


def rows(quick: bool) -> Iterator[Row]:
    size, calls = fitting_size(64 << 20 if quick else _FULL_SIZE), 2000 if quick else 20000
    if no_gpu := peers.no_gpu():
        size = min(size, _GIB)
    gpu, full = not no_gpu, size == _FULL_SIZE
    allocate = functools.partial(ucx_md.alloc, domains=None if gpu else ())
    # This first allocation is not timed, because a virtual machine's first touch of RAM is slow.
    with allocate(size) as buffer:
        note = f"{buffer.huge_page_bytes / size:.0%} on huge pages"
        check_ends(buffer, gpu)
    seconds, theirs = medians(
        lambda: _seconds_to(lambda: allocate(size)),
        lambda: _time_driver(size) if gpu else _time_mmap(size),
        rounds=3,
        warmup=0,
    )
    name = f"alloc {format_size(size)} {'pinned' if gpu else 'unpinned'}"
    plain, threads = "cuMemHostAlloc" if gpu else "mmap with MAP_POPULATE", resources.usable_cpus()
    more = {"threads": threads, "note": note, "key": Key.ALLOC}
    yield time_row(name, "s", seconds, plain, theirs, target_ratio=7 if full else None, **more)

    torch = no_gpu or _torch(size, calls)
    peer, no_peer = ({}, torch) if isinstance(torch, str) else (torch, None)
    if no_peer:
        name = f"alloc {format_size(size)} pinned, against torch"
        yield Row(name, skipped=no_peer, key=Key.ALLOC_TORCH)
    else:
        more = {"threads": threads, "note": f"torch has {_TORCH_SETTING}", "key": Key.ALLOC_TORCH}
        least = 1.5 if full else None
        yield time_row(
            name, "s", seconds, _TUNED_TORCH, peer["seconds"], target_ratio=least, **more
        )

    asked = _just_over_half(size)
    (resident,) = medians(lambda: _bytes_to(lambda: allocate(asked)), rounds=3, warmup=0)
    yield Row(
        f"resident memory for {format_size(asked)}, torch's worst case",
        resident / _GIB,
        "GiB",
        peer=_TUNED_TORCH if peer else None,
        peer_value=peer["resident"] / _GIB if peer else None,
        target_value=None if quick else 1.01 * asked / _GIB,
        note="by default, torch rounds a size up to a power of two",
        key=Key.RESIDENT,
    )

    for live, key in ((10, None), (1000 if quick else 100_000, Key.POOL)):
        name, seconds = f"pool.alloc + close, {live:,} blocks live", _time_pool(live, calls, gpu)
        if no_peer:
            yield Row(name, seconds * 1e6, "µs", note=f"no peer: {no_peer}", key=key)
        else:
            cached = "torch, cached pinned block"
            yield time_row(name, "µs", seconds, cached, peer["block"], target_ratio=1, key=key)


if __name__ == "__main__":
    print(json.dumps(_measure_torch(*map(int, sys.argv[1:]))))
