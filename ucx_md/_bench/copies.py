"""Measure registered, pageable and scattered copies, beside the link's rate and torch's."""

import ctypes
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ucx_md
from ucx_md import cuda
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.link import BATCH, LINK, WAYS, and_wait, bare_copy, batch_copy, ends
from ucx_md._bench.measure import Row, Work, check, compare, rate_row
from ucx_md._copy.engine import thread_limit
from ucx_md.limits import format_size

_MIB, _GIB = 1 << 20, 1 << 30
_BLOCKS = 4096
# Each block's bytes, the share of the link that it must reach, and its rows' key.
_BLOCK_SIZES = (
    (4096, 0.7, Key.BLOCKS_SMALL),
    (32 << 10, 0.85, Key.BLOCKS_MEDIUM),
    (256 << 10, 0.9, Key.BLOCKS_LARGE),
)


@dataclass
class _Rig:
    """Device memory, and a pinned and a pageable array of the same size."""

    numpy: Any
    torch: Any
    device: ucx_md.Buffer
    pinned: Any
    pageable: Any

    def on_device(self, size: int) -> Any:
        part = self.device.view((size,), "uint8")
        return self.torch.from_dlpack(part) if self.torch else part

    def link(self, way: str, size: int) -> Work:
        return bare_copy(way, self.device.address, self.pinned.ctypes.data, size)

    def ours(self, way: str, host: Any) -> Work:
        dst, src = ends(way, self.on_device(len(host)), host)
        return lambda: ucx_md.copy(dst, src)

    def by_torch(self, way: str, host: Any) -> Work:
        dst, src = ends(way, self.on_device(len(host)), self.torch.from_numpy(host))

        def work() -> None:
            dst.copy_(src)
            self.torch.cuda.synchronize()

        return work

    def verify(self, host: Any) -> None:
        """Upload new bytes, download them again, and check both by the driver's own copy."""
        host += 1
        self.ours("upload", host)()
        witness = self.numpy.empty_like(host)
        cuda.call("cuMemcpyDtoH", witness.ctypes.data, self.device.address, len(host))
        check(self.numpy.array_equal(witness, host), "an upload")
        host[:] = 0
        self.ours("download", host)()
        check(self.numpy.array_equal(witness, host), "a download")


def rows(quick: bool) -> Iterator[Row]:
    numpy = importlib.import_module("numpy")
    size = 16 * _MIB if quick else _GIB
    pageable = numpy.random.default_rng(0).integers(2**63, size=size // 8).view("uint8")
    yield _on_host(numpy, pageable[: 256 * _MIB])
    if reason := peers.no_gpu():
        yield Row("copies to and from a GPU", skipped=reason)
        return
    with cuda.context(), ucx_md.alloc(size, mem_type="cuda") as device:
        address = cuda.call("cuMemHostAlloc", size, 0)
        try:
            pinned = numpy.frombuffer((ctypes.c_char * size).from_address(address), "uint8")
            pinned[:] = pageable
            rig = _Rig(numpy, peers.cuda_torch(), device, pinned, pageable)
            yield from _registered(rig, min(size, 256 * _MIB), quick)
            yield from _pageable(rig, size, None if quick else 0.75, Key.PAGEABLE_LARGE)
            yield from _pageable(rig, size // 16, None if quick else 0.6, Key.PAGEABLE_SMALL)
            for block, target, key in _BLOCK_SIZES:
                if block * _BLOCKS <= size:
                    yield from _scattered(rig, block, target, key)
            yield from _sizes(rig)
        finally:
            cuda.call("cuMemFreeHost", address)


def _on_host(numpy: Any, source: Any) -> Row:
    into = numpy.zeros_like(source)
    ucx_md.copy(into, source)
    check(numpy.array_equal(into, source), "a host copy")
    ours, theirs = compare(lambda: ucx_md.copy(into, source), lambda: numpy.copyto(into, source))
    name = f"host to host {format_size(len(into))}"
    return rate_row(name, len(into), ours, "NumPy", theirs, threads=thread_limit(), key=Key.ON_HOST)


def _registered(rig: _Rig, size: int, quick: bool) -> Iterator[Row]:
    array, target = rig.pageable[:size].copy(), None if quick else 0.97
    with ucx_md.register(array):
        rig.verify(array)
        for way in WAYS:
            name = f"registered {format_size(size)} {way}"
            ours, link = compare(rig.ours(way, array), rig.link(way, size), rounds=61)
            yield rate_row(name, size, ours, LINK, link, target_ratio=target, key=Key.REGISTERED)
            if rig.torch:
                ours, theirs = compare(rig.ours(way, array), rig.by_torch(way, rig.pinned[:size]))
                yield rate_row(name, size, ours, "torch, pinned", theirs, key=Key.REGISTERED)


def _pageable(rig: _Rig, size: int, target: float | None, key: Key) -> Iterator[Row]:
    host, more = rig.pageable[:size], {"threads": thread_limit(), "key": key}
    rig.verify(host)
    for way in WAYS:
        name = f"pageable {format_size(size)} {way}"
        ours, link = compare(rig.ours(way, host), rig.link(way, size), rounds=15)
        yield rate_row(name, size, ours, LINK, link, target_ratio=target, **more)
        if rig.torch:
            least = 4 if size == _GIB and way == "upload" else None
            ours, theirs = compare(rig.ours(way, host), rig.by_torch(way, host), rounds=5)
            yield rate_row(name, size, ours, "torch", theirs, target_ratio=least, **more)


def _scattered(rig: _Rig, block: int, target: float, key: Key) -> Iterator[Row]:
    numpy, size = rig.numpy, block * _BLOCKS
    random, room = numpy.random.default_rng(block), min(len(rig.pinned) // block, 4 * _BLOCKS)
    on_device, on_host = (random.permutation(room)[:_BLOCKS] for _ in range(2))
    host_rows = rig.pinned[: room * block].reshape(room, block)
    stream = cuda.call("cuStreamCreate", cuda.driver().CUstream_flags.CU_STREAM_NON_BLOCKING)

    def ours(way: str) -> Work:
        dst, src = ends(way, rig.device, rig.pinned)
        dst_blocks, src_blocks = ends(way, on_device, on_host)
        return lambda: ucx_md.copy_blocks(
            dst, src, dst_blocks=dst_blocks, src_blocks=src_blocks, block_bytes=block
        )

    host_rows += 1
    sent, witness = host_rows[on_host], numpy.empty_like(host_rows)
    ours("upload")()
    cuda.call("cuMemcpyDtoH", witness.ctypes.data, rig.device.address, witness.nbytes)
    check(numpy.array_equal(witness[on_device], sent), "a scattered upload")
    host_rows[:] = 0
    ours("download")()
    check(numpy.array_equal(host_rows[on_host], sent), "a scattered download")
    addresses = rig.device.address + on_device * block, rig.pinned.ctypes.data + on_host * block
    for way in WAYS:
        name = f"{_BLOCKS:,} scattered blocks of {format_size(block)} {way}"
        queue = batch_copy(*ends(way, *addresses), numpy.full(_BLOCKS, block), int(stream))
        batch = queue and and_wait(queue, int(stream))
        # Take the link's rate from a long copy, whose start-up cost is negligible.
        long = max(size, min(len(rig.pinned), 256 * _MIB))
        calls = max(64 * _MIB // size, 2)
        times = compare(ours(way), rig.link(way, long), *filter(None, [batch]), calls=calls)
        link = times[1] * size / long
        yield rate_row(name, size, times[0], LINK, link, target_ratio=target, key=key)
        if batch:
            yield rate_row(name, size, times[0], BATCH, times[2], target_ratio=1, key=key)
    cuda.call("cuStreamDestroy", stream)


def _sizes(rig: _Rig) -> Iterator[Row]:
    if not rig.torch:
        yield Row("every size against torch", skipped="no torch that sees a GPU", key=Key.SIZES)
        return
    sizes = [8, 512, *(1 << n for n in (13, 16, 18, 19, 20, 21, 22, 23, 24, 26, 28, 30))]
    for kind, memory in (("pageable", rig.pageable), ("pinned", rig.pinned)):
        for size in (each for each in sizes if each <= len(memory)):
            host = memory[:size]
            if size <= 16 * _MIB:  # the rows above have checked the larger sizes
                rig.verify(host)
            calls, rounds = max(min(32 * _MIB // size, 200), 1), 7 if size < _GIB else 3
            for way in WAYS:
                works = rig.ours(way, host), rig.by_torch(way, host)
                ours, theirs = compare(*works, calls=calls, rounds=rounds)
                yield rate_row(
                    f"{kind} {format_size(size)} {way}",
                    size,
                    ours,
                    "torch copy_ + synchronize",
                    theirs,
                    target_ratio=1 / 1.15,
                    note=f"{ours * 1e6:.1f} µs against {theirs * 1e6:.1f}",
                    series=f"{kind} {way}",
                    size=size,
                    threads=thread_limit() if kind == "pageable" and size >= _MIB else None,
                    key=Key.SIZES,
                )
