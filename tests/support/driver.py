"""The bare CUDA driver, real or simulated, for tests. This does not import the package."""

import contextlib
import ctypes
import functools
import mmap

from cuda.bindings import driver as cu

KIB, MIB = 1 << 10, 1 << 20
GPU_PAGE, CHUNK = 64 * KIB, 2 * MIB
HOST, DEVICE = 1, 2
FD = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
NO_HANDLE = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE
DMA_BUF = cu.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
PRIVATE, MAP_FIXED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t] * 2
libc.madvise.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]


def status(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def ok(result):
    assert status(result) == "SUCCESS", status(result)
    return result[1] if len(result) == 2 else result[1:]


def attribute(name):
    return getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")


def ask(address, *names):
    # The wrapper in cuda-bindings 13.3 reads every DEVICE_ORDINAL as 0, and refuses MAPPING_*.
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)
    query = signature(int(ok(cu.cuGetProcAddress(b"cuPointerGetAttribute", 12000, 0))[0]))
    values = {name: ctypes.c_uint64() for name in names}
    for name, value in values.items():
        assert query(ctypes.byref(value), attribute(name), int(address)) == 0, name
    return [value.value for value in values.values()]


def address_range(address):
    return tuple(map(int, ok(cu.cuMemGetAddressRange(address))))


def read(address, size):
    data = bytearray(size)
    ok(cu.cuMemcpyDtoH(data, address, size))
    return bytes(data)


def write(address, data):
    ok(cu.cuMemcpyHtoD(address, data, len(data)))
    ok(cu.cuCtxSynchronize())


def as_bytes(handle):
    return ctypes.string_at(handle.getPtr(), 64)


def from_bytes(kind, data):
    handle = kind()
    ctypes.memmove(handle.getPtr(), data, 64)
    return handle


def vmm_properties(handle_type=FD, device=0):
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    properties.requestedHandleTypes = handle_type
    return properties


class Gpu(contextlib.ExitStack):
    """Makes a device's primary context current, and releases what it hands out."""

    def __init__(self, device=0):
        super().__init__()
        ok(cu.cuInit(0))
        self.device = device
        self._allocations = {}
        self.context = ok(cu.cuDevicePrimaryCtxRetain(device))
        self.callback(cu.cuDevicePrimaryCtxRelease, device)
        ok(cu.cuCtxPushCurrent(self.context))
        self.callback(cu.cuCtxPopCurrent)

    def own(self, result, release):
        self.callback(lambda: ok(release(ok(result))))
        return ok(result)

    def alloc(self, size):
        address = int(ok(cu.cuMemAlloc(size)))
        self._undo_for(address).callback(lambda: ok(cu.cuMemFree(address)))
        return address

    def cumemalloc(self, size):
        """Allocate `size` bytes that start a GPU page. The name is from GDRCopy's tests."""
        base = self.alloc(size + GPU_PAGE - 1)
        address = (base + GPU_PAGE - 1) & -GPU_PAGE
        self._allocations[address] = self._allocations.pop(base)
        return address

    def vmmalloc(self, size, *, rdma=True):
        """Map a row of chunks that holds `size` bytes. The name is from GDRCopy's tests."""
        size = -(-size // CHUNK) * CHUNK
        properties = vmm_properties(NO_HANDLE, self.device)
        properties.allocFlags.gpuDirectRDMACapable = int(rdma)
        address = int(ok(cu.cuMemAddressReserve(size, CHUNK, 0, 0)))
        undo = self._undo_for(address)
        undo.callback(lambda: ok(cu.cuMemAddressFree(address, size)))
        for start in range(address, address + size, CHUNK):
            chunk = ok(cu.cuMemCreate(CHUNK, properties, 0))
            ok(cu.cuMemMap(start, CHUNK, 0, chunk, 0))
            ok(cu.cuMemRelease(chunk))
            undo.callback(lambda start=start: ok(cu.cuMemUnmap(start, CHUNK)))
        self._allow_access(address, size)
        return address

    def free(self, address):
        """Free the result of `alloc`, `cumemalloc` or `vmmalloc` before the test ends."""
        self._allocations.pop(address).close()

    def _undo_for(self, address):
        undo = self._allocations[address] = self.enter_context(contextlib.ExitStack())
        return undo

    def pinned(self, size):
        return int(self.own(cu.cuMemHostAlloc(size, 0), cu.cuMemFreeHost))

    def pages(self, size, protection=READ_WRITE, file=None):
        flags, fd = (mmap.MAP_SHARED, file.fileno()) if file else (PRIVATE, -1)
        address = libc.mmap(0, size, protection, flags, fd, 0)
        assert address != -1
        self.callback(libc.munmap, address, size)
        return address

    def register(self, address, size, flags=0):
        outcome = status(cu.cuMemHostRegister(address, size, flags))
        if outcome == "SUCCESS":
            self.callback(lambda: ok(cu.cuMemHostUnregister(address)))
        return outcome

    def stream(self, flags=cu.CUstream_flags.CU_STREAM_NON_BLOCKING):
        return self.own(cu.cuStreamCreate(flags), cu.cuStreamDestroy)

    def event(self, flags=0):
        return self.own(cu.cuEventCreate(flags), cu.cuEventDestroy)

    def chunk(self, handle_type=FD):
        properties = vmm_properties(handle_type, self.device)
        return self.own(cu.cuMemCreate(CHUNK, properties, 0), cu.cuMemRelease)

    def map(self, *chunks):
        size = len(chunks) * CHUNK
        address = int(ok(cu.cuMemAddressReserve(size, 0, 0, 0)))
        self.callback(lambda: ok(cu.cuMemAddressFree(address, size)))
        for i, chunk in enumerate(chunks):
            ok(cu.cuMemMap(address + i * CHUNK, CHUNK, 0, chunk, 0))
            self.callback(cu.cuMemUnmap, address + i * CHUNK, CHUNK)
        self._allow_access(address, size)
        return address

    def _allow_access(self, address, size):
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.device
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        ok(cu.cuMemSetAccess(address, size, [access], 1))


def with_gpu(function):
    """Give `function` a `Gpu` as its first argument, in a subprocess where no fixture can."""

    @functools.wraps(function)
    def call(*arguments):
        with Gpu() as gpu:
            return function(gpu, *arguments)

    return call


def swap(address, data):
    before = read(address, len(data))
    write(address, data)
    return before
