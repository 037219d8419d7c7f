"""Memory of every kind for the copy tests, filled and read back by the bare driver."""

import ctypes
import mmap

import numpy as np
from cuda.bindings import driver as cu

import ucx_md
from support.driver import ok

KINDS = ("pageable", "registered", "seams", "pinned", "device", "managed", "vmm")
HOST_KINDS = KINDS[:4]


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def array_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Memory:
    """Memory of one kind, filled with random bytes. `expected` is what it should hold."""

    def __init__(self, gpu, kind, size, seed):
        self.expected, self.array = noise(size, seed), None
        if kind == "device":
            self.address = gpu.alloc(size)
        elif kind == "managed":
            self.address = int(gpu.own(cu.cuMemAllocManaged(size, 1), cu.cuMemFree))
        elif kind == "vmm":
            self.address = gpu.map(*(gpu.chunk() for _ in range(-(-size // (2 << 20)))))
        else:
            self._make_host(gpu, kind, size)
        if self.array is None:
            ok(cu.cuMemcpyHtoD(self.address, self.expected.ctypes.data, size))
            ok(cu.cuStreamSynchronize(0))
        else:
            self.array[:] = self.expected

    def _make_host(self, gpu, kind, size):
        if kind == "pinned":
            self.array = array_at(gpu.pinned(size), size)
        else:
            self.array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.address = self.array.ctypes.data
        if kind == "registered":
            gpu.enter_context(ucx_md.register(self.array))
        if kind == "seams":
            # ucx_md pins two parts, the bare driver pins a third, and the rest stays pageable.
            first, second, third = size // 5 + 1, size // 2 + 3, size * 3 // 4 + 5
            gpu.enter_context(ucx_md.register(self.array[:first], extent="exact"))
            gpu.enter_context(ucx_md.register(self.array[first:second], extent="exact"))
            gpu.register(self.address + second, third - second)

    def part(self, offset=0, length=None):
        length = len(self.expected) - offset if length is None else length
        if self.array is None:
            return ucx_md.Span(self.address + offset, length)
        return self.array[offset : offset + length]

    def check(self):
        found = self.array
        if found is None:
            found = np.empty_like(self.expected)
            ok(cu.cuMemcpyDtoH(found.ctypes.data, self.address, len(found)))
        wrong = np.flatnonzero(found != self.expected)
        assert not len(wrong), f"{len(wrong)} wrong bytes, from {wrong[0]} to {wrong[-1]}"


def shuffle(dsts, srcs, count, size, *, strides=None, offsets=(0, 0), seed=0, **options):
    """Copy `count` random blocks between lists of Memory, and update each `expected`."""
    to_stride, of_stride = strides or (size, size)
    random = np.random.default_rng(seed)
    to = random.permutation((len(dsts[0].expected) - offsets[0]) // to_stride)[:count]
    of = random.integers((len(srcs[0].expected) - offsets[1]) // of_stride, size=count)
    for dst, src in zip(dsts, srcs, strict=True):
        for d, s in zip(to * to_stride + offsets[0], of * of_stride + offsets[1], strict=True):
            dst.expected[d : d + size] = src.expected[s : s + size]
    transfer = ucx_md.copy_blocks(
        [dst.part(offsets[0]) for dst in dsts],
        [src.part(offsets[1]) for src in srcs],
        dst_blocks=to,
        src_blocks=of,
        block_bytes=size,
        dst_stride=to_stride,
        src_stride=of_stride,
        **options,
    )
    to[:] = of[:] = -1  # The caller may reuse the index arrays as soon as the call returns.
    return transfer
