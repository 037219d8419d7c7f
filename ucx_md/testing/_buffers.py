"""Allocate, read and write memory of each type for the cases.

Host and CUDA memory are handled without the domain under test, so that a fault in the domain cannot
hide itself.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import operator
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator

import pytest

import ucx_md
from ucx_md import Access, MdFlag, MemoryDomain, MemoryHandle, MemoryType, Span, cuda
from ucx_md._base.types import CUDA_TYPES

ALL_RIGHTS = ~Access(0)
_CUDA_ALIGNMENT = 256
_PEER = """
import sys
name, key, output, *sys.path = sys.argv[1:]
import ucx_md
with ucx_md.open_domain(name) as domain, open(output, "wb") as file:
    rkey = domain.rkey_unpack(bytes.fromhex(key))
    data = bytearray(rkey.length)
    ucx_md.copy(data, ucx_md.Span(domain.rkey_ptr(rkey), rkey.length)).wait()
    domain.rkey_release(rkey)
    file.write(data)
"""


def part(span: Span, offset: int, length: int) -> Span:
    return Span(span.address + offset, length, mem_type=span.mem_type, device=span.device)


def span_of(region: ucx_md.Registration | ucx_md.MemoryHandle, mem_type: MemoryType) -> Span:
    """Return the range of a registration or a handle, as memory of `mem_type`."""
    return Span(region.address, region.length, mem_type=mem_type)


def _cuda_free(address: int) -> None:
    with cuda.context(0):
        cuda.call("cuMemFree", address)


def _copy(domain: MemoryDomain, dst: Span, src: Span) -> None:
    types = {dst.mem_type, src.mem_type}
    if types == {MemoryType.HOST}:
        ctypes.memmove(dst.address, src.address, src.length)
    elif types & CUDA_TYPES:
        with cuda.context(0):
            cuda.call("cuMemcpy", dst.address, src.address, src.length)
            cuda.call("cuCtxSynchronize")
    else:
        domain.copy(dst, src)


def _host(buffer: ctypes.Array[ctypes.c_char]) -> Span:
    return Span(ctypes.addressof(buffer), len(buffer), mem_type=MemoryType.HOST)


def read(domain: MemoryDomain, span: Span) -> bytes:
    buffer = ctypes.create_string_buffer(span.length)
    _copy(domain, _host(buffer), span)
    return buffer.raw


def assert_same_bytes(left: bytes, right: bytes) -> None:
    """Compare bytes without `assert`, for which pytest may take minutes to list the differences."""
    if left != right:
        first = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, left, right)))
        raise AssertionError(
            f"{len(left)} and {len(right)} bytes differ from byte {first} on: "
            f"{left[first:][:16].hex()} against {right[first:][:16].hex()}"
        )


def read_as_peer(domain_name: str, key: bytes) -> bytes:
    """Return the bytes that a new process finds when it maps a key."""
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-c", _PEER, domain_name, key.hex(), output.name, *sys.path]
        if status := subprocess.run(command, timeout=120, check=False).returncode:
            pytest.fail(f"a peer that mapped a key of {domain_name} ended with status {status}")
        return output.read()


def write(domain: MemoryDomain, span: Span, data: bytes) -> None:
    buffer = ctypes.create_string_buffer(data, span.length)
    _copy(domain, span, _host(buffer))


class Memory:
    """Allocates at the domain's `reg_alignment`.

    Memory that is neither host nor CUDA memory comes from the domain itself.
    """

    def __init__(self, domain: MemoryDomain) -> None:
        self._domain = domain
        self._undo: dict[int, Callable[[], None]] = {}

    def types(self, wanted: Collection[MemoryType], what: str) -> list[MemoryType]:
        """Return the types among `wanted` that can be had here, or skip the test."""
        own = self._domain.attr.alloc_mem_types | {MemoryType.HOST}
        if CUDA_TYPES.intersection(wanted):
            with contextlib.suppress(ucx_md.NoDeviceError):
                cuda.driver()
                own |= CUDA_TYPES
        found = sorted(own.intersection(wanted))
        if not found:
            pytest.skip(f"no memory here that {self._domain.name} can {what}")
        return found

    def allocate(self, length: int, mem_type: MemoryType = MemoryType.HOST) -> Span:
        """Return at least `length` bytes, with both ends aligned."""
        alignment = self._domain.attr.reg_alignment
        length = ucx_md.align_ptr_range(0, length, alignment)[1]
        undo: Callable[[], None]
        if mem_type is MemoryType.HOST:
            pages = mmap.mmap(-1, length + alignment - 1, flags=mmap.MAP_PRIVATE)
            # Avoid huge pages, because a driver may charge a whole one to the locked-memory limit.
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            base, undo = ctypes.addressof(ctypes.c_char.from_buffer(pages)), pages.close
        elif mem_type in CUDA_TYPES:
            size = length + max(alignment - _CUDA_ALIGNMENT, 0)
            with cuda.context(0):
                if mem_type is MemoryType.CUDA:
                    base = int(cuda.call("cuMemAlloc", size))
                else:
                    flags = cuda.driver().CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
                    base = int(cuda.call("cuMemAllocManaged", size, flags))
            undo = functools.partial(_cuda_free, base)
        else:
            # `mem_alloc` would also pin the memory, which is for the case to do.
            memh = self._domain._md_allocate(length, mem_type, None, max(alignment, mmap.PAGESIZE))
            base, undo = memh.address, memh._undo.close
        address = (base + alignment - 1) & -alignment
        self._undo[address] = undo
        return Span(address, length, mem_type=mem_type)

    def free(self, span: Span) -> None:
        self._undo.pop(span.address)()

    def close(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()


def large(domain: MemoryDomain, limit: int) -> int:
    """Return the size of a large buffer, within one of the domain's limits."""
    return min(4 << 20, limit & -domain.attr.reg_alignment)


def handles(
    domain: MemoryDomain, memory: Memory, length: int
) -> Iterator[tuple[MemoryHandle, MemoryType, Callable[[MemoryHandle], None]]]:
    """Yield a handle of each type and origin, with the call that releases it."""
    attr = domain.attr
    for mem_type in memory.types(attr.reg_mem_types | attr.alloc_mem_types, "register or allocate"):
        if MdFlag.ALLOC in attr.flags and mem_type in attr.alloc_mem_types:
            size = min(length, large(domain, attr.max_alloc))
            yield domain.mem_alloc(size, mem_type=mem_type), mem_type, domain.mem_free
        if MdFlag.REG in attr.flags and mem_type in attr.reg_mem_types:
            span = memory.allocate(min(length, large(domain, attr.max_reg)), mem_type)
            yield domain.mem_reg(span.address, span.length, ALL_RIGHTS), mem_type, domain.mem_dereg
            memory.free(span)
