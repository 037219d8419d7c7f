"""The driver's own host, device and managed memory."""

import ctypes

from ucx_md import MemoryType, OutOfMemoryError, UndoStack, cuda, limits
from ucx_md_cuda_copy._calls import PORTABLE_AND_MAPPED, acquire

_ATTACH_GLOBAL = 1
# The function that allocates, its flags, and the one that frees.
_CALLS: dict[MemoryType, tuple[str, tuple[int, ...], str]] = {
    MemoryType.HOST: ("cuMemHostAlloc", (PORTABLE_AND_MAPPED,), "cuMemFreeHost"),
    MemoryType.CUDA: ("cuMemAlloc_v2", (), "cuMemFree_v2"),
    MemoryType.CUDA_MANAGED: ("cuMemAllocManaged", (_ATTACH_GLOBAL,), "cuMemFree_v2"),
}


def allocate(undo: UndoStack, mem_type: MemoryType, length: int, device: int) -> int:
    """Allocate in the current context, and return the address. Closing `undo` frees it."""
    operation = f"allocating {mem_type} memory"
    if mem_type is MemoryType.HOST:
        limits.check_ram(operation, length)
    elif mem_type is MemoryType.CUDA_MANAGED and length > cuda.call("cuMemGetInfo")[0]:
        # The driver would say yes, and the process die when it touches the pages.
        limits.check_ram(operation, length)
    (function, flags, free), address = _CALLS[mem_type], ctypes.c_uint64()
    words = ctypes.addressof(address), length, *flags
    try:
        cuda.check(operation, acquire(undo, function, *words, inverse=free, address=address))
    except OutOfMemoryError:
        if mem_type is MemoryType.HOST:
            raise limits.ram_exceeded(operation, length) from None
        raise cuda.out_of_memory(operation, length, device) from None
    return address.value
