"""What the kernel or the driver says of each built-in domain, for the conformance suite.

A witness has the suite's two methods, `live_handles` and `read_back`. It never takes the word of
the domain that it watches.
"""

import ctypes
import errno
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import ucx_md
from doubles import sim_gdrapi
from support.pages import PAGE, libc
from support.paths import ROOT
from ucx_md import MemoryType, cuda

_MS_INVALIDATE = 2


def _pieces(domain, registration):
    """Yield each region of a registration, with the start and length of the part that it serves."""
    start, end = registration.address, registration.address + registration.length
    for region in registration.regions(domain):
        stop = min(region.address + region.length, end)
        yield region, start, stop - start
        start = stop


def _mappings_of(pattern):
    return len(re.findall(pattern, Path("/proc/self/maps").read_text()))


class Witness:
    """Says nothing. `read_back` returns None to leave a registration to the suite's default."""

    def __init__(self, domain):
        self.domain = domain

    def live_handles(self):
        return None

    def read_back(self, registration):
        return None


class Host(Witness):
    def __init__(self, domain):
        super().__init__(domain)
        self._locks = "asan" not in os.environ.get("LD_PRELOAD", "")  # it makes mlock do nothing

    def live_handles(self):
        locked = re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(locked[1]) if locked and self._locks else None

    def read_back(self, registration):
        if not self._locks:
            return None
        start, length = ucx_md.align_ptr_range(registration.address, registration.length, PAGE)
        for page in range(start, start + length, PAGE):
            # The kernel refuses to invalidate a page if and only if it is locked.
            with pytest.raises(OSError, match=os.strerror(errno.EBUSY)):
                libc("msync", page, PAGE, _MS_INVALIDATE)
        return ctypes.string_at(registration.address, registration.length)


class Posix(Witness):
    def live_handles(self):
        return _mappings_of("memfd:ucx_md")


class _Cuda(Witness):
    """The driver has no list of what it holds, so ask it about each address that the domain had."""

    def __init__(self, domain):
        super().__init__(domain)
        self._addresses = addresses = set()
        pin, allocate = domain.pin, domain.allocate

        def noting_pin(span, access):
            if span.mem_type is MemoryType.HOST:
                addresses.add(span.address)
            return pin(span, access)

        def noting_allocate(*request):
            region = allocate(*request)
            addresses.add(region.address)
            return region

        domain.pin, domain.allocate = noting_pin, noting_allocate

    def live_handles(self):
        return sum(bool(cuda.identify(at, 1) or cuda.pinned_range(at)) for at in self._addresses)


class CudaCopy(_Cuda):
    def read_back(self, registration):
        """Send host memory to the GPU, pin by pin, and fetch it from there."""
        if registration.mem_type is not MemoryType.HOST:
            return None
        data = bytearray(registration.length)
        with cuda.context(0):
            scratch = int(cuda.call("cuMemAlloc", len(data)))
            try:
                for _, start, length in _pieces(self.domain, registration):
                    pinned = cuda.pinned_range(start)
                    assert pinned and start + length <= pinned[1], "CUDA has no such pin"
                    cuda.call("cuMemcpyHtoD", scratch + start - registration.address, start, length)
                cuda.call("cuMemcpyDtoH", data, scratch, len(data))
            finally:
                cuda.call("cuMemFree", scratch)
        return bytes(data)


class CudaIpc(_Cuda):
    def read_back(self, registration):
        """Read the allocation that each region's key names, if the driver still has that one."""
        buffer_id = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        parts = []
        with cuda.context(0):
            for region, start, length in _pieces(self.domain, registration):
                span = ucx_md.Span(start, length, mem_type="cuda", device=0)
                key = self.domain.pack(region.handle, span)
                base, size = map(int, cuda.call("cuMemGetAddressRange", start))
                number = int(cuda.call("cuPointerGetAttribute", buffer_id, start))
                assert struct.pack("<QQQ", base, size, number) in key, "the key is stale"
                parts.append(bytearray(length))
                cuda.call("cuMemcpyDtoH", parts[-1], start, length)
        return b"".join(parts)


class GdrCopy(Witness):
    """The suite's default `read_back` already reads through the mapping."""

    def live_handles(self):
        if sim_gdrapi.active():
            return sim_gdrapi.DEFAULT.pinned_bytes()
        return _mappings_of("gdrdrv|dmabuf")


class Ib(Witness):
    def live_handles(self):
        rdma = shutil.which("rdma", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
        if rdma is None:
            return None
        listed = subprocess.check_output([rdma, "resource", "show", "mr"], text=True)
        return len(re.findall(rf"\bpid {os.getpid()}\b", listed))

    def read_back(self, registration):
        """Have the device write each region, by its lkey, into a buffer that verbs registered."""
        if (examples := str(ROOT / "examples")) not in sys.path:
            sys.path.append(examples)
        from queue_pair import QueuePair, fields, ibv

        from ucx_md_ib._verbs import ffi

        # `domain.pd` is refused once the domain is closed, but its open regions must still work.
        pd = int(ffi.cast("uintptr_t", self.domain._current().pointer))
        data = ctypes.create_string_buffer(registration.length)
        target = ibv("reg_mr", pd, data, len(data), 1 | 2)  # local and remote write
        try:
            rkey, shift = fields(target, "4P3I")[-1], ctypes.addressof(data) - registration.address
            with QueuePair(pd) as near, QueuePair(pd) as far:
                near.connect(far.address)
                far.connect(near.address)
                for region, start, length in _pieces(self.domain, registration):
                    near.write(start, length, region.lkey, start + shift, rkey)
        finally:
            ibv("dereg_mr", target)
        return data.raw


_BY_FAMILY = {
    "host": Host,
    "posix": Posix,
    "cuda_copy": CudaCopy,
    "cuda_ipc": CudaIpc,
    "gdr_copy": GdrCopy,
    "ib": Ib,
}


def witness_of(domain):
    """Return a domain's witness. Those of the domains that wrap an agent are with their tests."""
    return _BY_FAMILY.get(domain.name.partition(":")[0], Witness)(domain)
