"""Memory to share, and ways to inspect it, for both a test and its peer processes."""

import ctypes
import os
import pickle
import weakref
from pathlib import Path

import ucx_md
from support.waiting import eventually
from ucx_md import cuda

MIB = 1 << 20
CHUNK = 2 * MIB
FD, FABRIC = 1, 8


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def memfd_mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:ucx_md")


def read(address, length):
    """Read host or GPU memory without the package's copy engine."""
    if cuda.identify(address, length) is None:
        return ctypes.string_at(address, length)
    data = bytearray(length)
    with cuda.context(address=address):
        cuda.call("cuMemcpyDtoH", data, address, length)
    return bytes(data)


def write(address, data):
    if cuda.identify(address, len(data)) is None:
        ctypes.memmove(address, data, len(data))
        return
    with cuda.context(address=address):
        cuda.call("cuMemcpyHtoD", address, data, len(data))
        cuda.call("cuCtxSynchronize")


def contents(buffer):
    return read(buffer.address, buffer.length)


def is_mapped(address):
    return cuda.identify(address, 1) is not None


def new_stream(device=0):
    with cuda.context(device):
        return int(cuda.call("cuStreamCreate", 1))


def _call_in(device, *call):
    with cuda.context(device):
        return cuda.call(*call)


class GpuMemory:
    """Memory from an allocator other than ucx_md's. It is freed when this object is collected."""

    address: int

    def _finally(self, *call):
        weakref.finalize(self, _call_in, self.device, *call).atexit = False

    def span(self, offset=0, length=None):
        length = self.size - offset if length is None else length
        return ucx_md.Span(self.address + offset, length, owner=self)


class Malloc(GpuMemory):
    def __init__(self, size=CHUNK, device=0, call=("cuMemAlloc",)):
        self.size, self.device = size, device
        self.address = int(_call_in(device, call[0], size, *call[1:]))
        _call_in(device, "cuCtxSynchronize")
        self._finally("cuMemFree", self.address)


class Vmm(GpuMemory):
    """A row of chunks in a larger reservation, as in torch's expandable segments."""

    def __init__(self, chunks=1, handle_type=FD, device=0):
        self.size, self.device, self._handle_type = chunks * CHUNK, device, handle_type
        room = self.size + 4 * CHUNK
        base = int(_call_in(device, "cuMemAddressReserve", room, 0, 0, 0))
        self.address = base + CHUNK
        for index in range(chunks):
            self._map(self.address + index * CHUNK)
        weakref.finalize(self, self._free, device, base, chunks).atexit = False

    @staticmethod
    def _free(device, base, chunks):
        for index in range(chunks):
            _call_in(device, "cuMemUnmap", base + (1 + index) * CHUNK, CHUNK)
        _call_in(device, "cuMemAddressFree", base, (chunks + 4) * CHUNK)

    def _map(self, address):
        cu = cuda.driver()
        properties, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = cu.CUmemAllocationHandleType(self._handle_type)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = self.device
        with cuda.context(self.device):
            handle = cuda.call("cuMemCreate", CHUNK, properties, 0)
            cuda.call("cuMemMap", address, CHUNK, 0, handle, 0)
            cuda.call("cuMemRelease", handle)
            cuda.call("cuMemSetAccess", address, CHUNK, [access], 1)

    def replace(self, index):
        """Put new memory at a chunk's address."""
        _call_in(self.device, "cuMemUnmap", self.address + index * CHUNK, CHUNK)
        self._map(self.address + index * CHUNK)


class Shared(GpuMemory):
    def __init__(self, size=CHUNK, mem_type="host"):
        self.buffer = ucx_md.alloc(size, mem_type=mem_type, shared=True, domains=())
        self.address, self.size = self.buffer.address, size


KINDS = {
    "host": Shared,
    "malloc": Malloc,
    "vmm": lambda size=CHUNK: Vmm(size // CHUNK),
    "own-vmm": lambda size=CHUNK: Shared(size, "cuda"),
}


def register(memory, offset=0, length=None):
    """Register with no pin that would count against the locked-memory limit."""
    return ucx_md.register(memory.span(offset, length), domains=())


class FileGroup:
    """A stand-in for an mpi4py communicator, whose ranks exchange files in one folder."""

    def __init__(self, folder, rank, size):
        self._folder, self._rank, self._size, self._turn = Path(folder), rank, size, 0

    def Get_rank(self):
        return self._rank

    def Get_size(self):
        return self._size

    def Is_inter(self):
        return False

    def allgather(self, value):
        self._turn += 1
        paths = [self._folder / f"{self._turn}-{rank}" for rank in range(self._size)]
        partial = self._folder / f"partial-{self._rank}"
        partial.write_bytes(pickle.dumps(value))
        partial.rename(paths[self._rank])
        assert eventually(lambda: all(path.exists() for path in paths), 60), "a rank is missing"
        return [pickle.loads(path.read_bytes()) for path in paths]
