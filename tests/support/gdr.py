"""What the GDRCopy tests share: GPU memory that owes nothing to ucx_md, and a library to test."""

import pytest
from cuda.bindings import driver as cu

import pygdrcopy
from doubles import sim_cuda, sim_gdrapi

PAGE = pygdrcopy.GPU_PAGE_SIZE
CHUNK = 2 << 20


def ok(result):
    assert not result[0], result[0]
    return result[-1]


class Gpu:
    """Allocations in the first GPU's primary context, which is current meanwhile."""

    def __init__(self):
        ok(cu.cuInit(0))
        ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
        self._undo = {}

    def malloc(self, size):
        address = int(ok(cu.cuMemAlloc(size)))
        self._undo[address] = [(cu.cuMemFree, address)]
        return address

    def cumemalloc(self, size):
        """Return `size` bytes that start a GPU page."""
        base = self.malloc(size + PAGE - 1)
        address = (base + PAGE - 1) & -PAGE
        self._undo[address] = self._undo.pop(base)
        return address

    def vmmalloc(self, size, *, rdma=True):
        """Return a row of 2 MiB chunks."""
        size = -(-size // CHUNK) * CHUNK
        kind, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.allocFlags.gpuDirectRDMACapable = int(rdma)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        address = int(ok(cu.cuMemAddressReserve(size, CHUNK, 0, 0)))
        undo = self._undo[address] = [(cu.cuMemAddressFree, address, size)]
        for start in range(address, address + size, CHUNK):
            handle = ok(cu.cuMemCreate(CHUNK, kind, 0))
            ok(cu.cuMemMap(start, CHUNK, 0, handle, 0))
            ok(cu.cuMemRelease(handle))
            undo.append((cu.cuMemUnmap, start, CHUNK))
        ok(cu.cuMemSetAccess(address, size, [access], 1))
        return address

    def write(self, address, data):
        ok(cu.cuMemcpyHtoD(address, data, len(data)))
        ok(cu.cuCtxSynchronize())

    def read(self, address, size):
        data = bytearray(size)
        ok(cu.cuMemcpyDtoH(data, address, size))
        return bytes(data)

    def free(self, address):
        for function, *args in reversed(self._undo.pop(address)):
            ok(function(*args))

    def close(self):
        for address in list(self._undo):
            self.free(address)
        ok(cu.cuCtxPopCurrent())
        ok(cu.cuDevicePrimaryCtxRelease(0))


class EveryLibrary:
    """Runs its tests on each variant of the double, or on a real GPU's own libgdrapi."""

    @pytest.fixture(params=sim_gdrapi.VARIANTS if sim_cuda.active() else [None], ids=str)
    def variant(self, request):
        return request.param

    @pytest.fixture
    def library(self, variant, monkeypatch):
        if variant:
            return variant.select(monkeypatch)
        try:
            pygdrcopy.Gdr().close()
        except pygdrcopy.UnavailableError as error:
            pytest.skip(str(error))
        return None

    @pytest.fixture
    def gpu(self, library):
        gpu = Gpu()
        yield gpu
        gpu.close()

    @pytest.fixture
    def gdr(self, gpu, library):
        with pygdrcopy.Gdr(library) as gdr:
            yield gdr
