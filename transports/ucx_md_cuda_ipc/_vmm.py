"""Allocate, map and export memory through CUDA's virtual memory management (VMM)."""

import contextlib
import ctypes
import functools
from typing import Any

from ucx_md import (
    DriverError,
    Error,
    OutOfMemoryError,
    StaleError,
    UndoStack,
    UnsupportedError,
    cuda,
    limits,
)
from ucx_md_cuda_ipc import _driver
from ucx_md_cuda_ipc._driver import Owned
from ucx_md_cuda_ipc._key import Chunk

IMEX = (
    "fabric handles need an IMEX channel: a device in /dev/nvidia-caps-imex-channels that this "
    "user can open, and across machines the nvidia-imex service"
)

_HANDLE_TYPES_OFFSET = 4  # of requestedHandleTypes in CUmemAllocationProp

_refuses_fabric: set[int] = set()


@functools.cache
def handle_types() -> tuple[Any, Any]:
    """Return the two types of shareable handle, descriptor and fabric. Each is one bit."""
    types = cuda.driver().CUmemAllocationHandleType
    return types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, types.CU_MEM_HANDLE_TYPE_FABRIC


def take_handle(held: UndoStack, function: str, *args: object) -> Any:
    """Call a function that returns a handle to memory, which is released when `held` is closed."""
    return _driver.create(held, function, *args, undo=cuda.driver().cuMemRelease)


class Reservation(Owned):
    def __init__(self, size: int, alignment: int, device: int) -> None:
        super().__init__(device)
        undo = cuda.driver().cuMemAddressFree
        request = "cuMemAddressReserve", size, alignment, 0, 0
        self.address = int(self.create(*request, undo=lambda at: undo(at, size)))
        self.size, self.device = size, device


def _locate(location: Any, device: int) -> None:
    location.type = cuda.driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device


def _properties(device: int, mask: int) -> Any:
    driver = cuda.driver()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    _locate(properties.location, device)
    # Write `requestedHandleTypes` directly. The driver takes a mask of types there, but the
    # bindings accept only one member of the enumeration.
    ctypes.c_int.from_address(properties.getPtr() + _HANDLE_TYPES_OFFSET).value = mask
    properties.allocFlags.gpuDirectRDMACapable = cuda.attribute(
        "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", device
    )
    return properties


def _create(held: UndoStack, length: int, device: int, mask: int) -> tuple[Any, int, int]:
    """Return the handle, the size and the granularity."""
    properties = _properties(device, mask)
    minimum = cuda.driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granularity = cuda.call("cuMemGetAllocationGranularity", properties, minimum)
    size = length + -length % granularity
    if size > cuda.call("cuDeviceTotalMem", device):
        raise OutOfMemoryError
    return take_handle(held, "cuMemCreate", size, properties, 0), size, granularity


def _create_shareable(
    held: UndoStack, length: int, device: int, fabric: bool | None
) -> tuple[Any, int, int]:
    by_fd, by_fabric = handle_types()
    # Only an attempt tells whether fabric handles work. The device attribute says that they do even
    # where there is no IMEX channel.
    if fabric or (fabric is None and device not in _refuses_fabric):
        try:
            return _create(held, length, device, by_fd | by_fabric)
        except (DriverError, UnsupportedError) as error:
            if fabric:
                raise UnsupportedError(
                    f"cuda_ipc cannot allocate with fabric=yes ({error}); {IMEX}"
                ) from error
            _refuses_fabric.add(device)
    return _create(held, length, device, by_fd)


def map_chunk(mapping: Owned, address: int, size: int, handle: object) -> None:
    """Map memory until `mapping` is closed. The handle may be released before that."""
    # Record the undo first. cuMemMap returns only a status, so an interrupt can be raised inside
    # the bindings after it has worked. Unmapping nothing only fails, and `mapping.undo` ignores
    # that.
    mapping.steps.push(functools.partial(cuda.call, "cuMemUnmap", address, size))
    cuda.call("cuMemMap", address, size, 0, handle, 0)


def grant_access(address: int, size: int, device: int) -> None:
    """Let a GPU read and write a row of mapped chunks."""
    cuda.call("cuMemSetAccess", address, size, _access(device), 1)


@functools.cache
def _access(device: int) -> list[Any]:
    access = cuda.driver().CUmemAccessDesc()
    _locate(access.location, device)
    access.flags = cuda.driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return [access]


def allocate(length: int, device: int | None, alignment: int, fabric: bool | None) -> Reservation:
    """Return a reservation in which new shareable memory is mapped."""
    with cuda.context(device) as device, contextlib.closing(UndoStack()) as held:
        try:
            handle, size, granularity = _create_shareable(held, length, device, fabric)
        except OutOfMemoryError:
            raise cuda.out_of_memory("a shared allocation", length, device) from None
        room = Reservation(size, max(alignment, granularity), device)
        with room.undo:
            map_chunk(room, room.address, size, handle)
            grant_access(room.address, size, device)
    return room


def free(room: Reservation) -> None:
    """Free what `allocate` returned. Unlike `room.close()`, this reports a failure to unmap."""
    # Wait first: unlike cuMemFree, cuMemUnmap does not wait for the kernels that use the memory.
    with contextlib.suppress(Error):
        _driver.drain(room.device, room.address)
    with cuda.context(room.device):
        room.steps.close()


def export(chunk: Chunk, device: int, kind: Any) -> Any:
    """Return a new descriptor, or the fabric handle, of a chunk that is still mapped."""
    with cuda.context(device):
        if _driver.buffer_id(chunk.address) != chunk.buffer_id:
            raise StaleError(f"the GPU memory at {chunk.address:#x} was freed")
        held = UndoStack()
        try:
            handle = take_handle(held, "cuMemRetainAllocationHandle", chunk.address)
            return cuda.call("cuMemExportToShareableHandle", handle, kind, 0)
        except DriverError as error:
            refused = error.code == cuda.driver().CUresult.CUDA_ERROR_OPERATING_SYSTEM
            if refused and kind == handle_types()[0]:
                raise limits.descriptors_exceeded("exporting GPU memory") from error
            raise
        finally:
            held.close()
