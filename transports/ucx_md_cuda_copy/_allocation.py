"""Allocate host, device and managed memory from the CUDA driver."""

import ctypes

from ucx_md import MemoryType, OutOfMemoryError, UndoStack, cuda, limits
from ucx_md_cuda_copy._calls import acquire


def allocate(undo: UndoStack, mem_type: MemoryType, length: int, device: int) -> int:
    """Allocate in the current context, and return the address. Closing `undo` frees it."""
    operation = f"allocating {mem_type} memory"
    driver, address = cuda.driver(), ctypes.c_uint64()
    function, flags, free = "cuMemAlloc_v2", [], "cuMemFree_v2"
    if mem_type is MemoryType.HOST:
        limits.check_ram(operation, length)
        function, free = "cuMemHostAlloc", "cuMemFreeHost"
        flags = [driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP]
    elif mem_type is MemoryType.CUDA_MANAGED:
        # The driver grants managed memory of any size, and the process is killed when it touches
        # the pages. So a request that does not fit on the GPU must fit in RAM.
        if length > cuda.call("cuMemGetInfo")[0]:
            limits.check_ram(operation, length)
        function, flags = "cuMemAllocManaged", [driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL]
    words = ctypes.addressof(address), length, *flags
    try:
        cuda.check(operation, acquire(undo, function, *words, inverse=free, address=address))
    except OutOfMemoryError:
        if mem_type is MemoryType.HOST:
            raise limits.ram_exceeded(operation, length) from None
        raise cuda.out_of_memory(operation, length, device) from None
    return address.value
