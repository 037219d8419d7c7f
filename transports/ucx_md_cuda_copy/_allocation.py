"""The driver's own host, device and managed memory."""

import ctypes
import os
import sys
from collections.abc import Callable

from ucx_md import MemoryType, OutOfMemoryError, cuda, limits
from ucx_md_cuda_copy._calls import record

_PORTABLE_AND_MAPPED = 1 | 2
_ATTACH_GLOBAL = 1
# The function that allocates, its flags, and the one that frees.
_CALLS: dict[MemoryType, tuple[str, tuple[int, ...], str]] = {
    MemoryType.HOST: ("cuMemHostAlloc", (_PORTABLE_AND_MAPPED,), "cuMemFreeHost"),
    MemoryType.CUDA: ("cuMemAlloc_v2", (), "cuMemFree_v2"),
    MemoryType.CUDA_MANAGED: ("cuMemAllocManaged", (_ATTACH_GLOBAL,), "cuMemFree_v2"),
}


class Allocation:
    """One allocation at a time. Collecting it frees that, should an interrupt have dropped it."""

    _statuses: list[int] | None = None  # of the call that allocated, then of the free

    def __init__(self, mem_type: MemoryType) -> None:
        self._mem_type = mem_type
        self._pid = os.getpid()
        self._address = ctypes.c_uint64()

    def take(self, length: int, device: int) -> int:
        """Allocate in the current context, and return the address."""
        mem_type, operation = self._mem_type, f"allocating {self._mem_type} memory"
        if mem_type is MemoryType.HOST:
            limits.check_ram(operation, length)
        elif mem_type is MemoryType.CUDA_MANAGED and length > cuda.call("cuMemGetInfo")[0]:
            # The driver would say yes, and the process die when it touches the pages.
            limits.check_ram(operation, length)
        function, flags, _ = _CALLS[mem_type]
        self._statuses = []
        status = record(self._statuses, function, ctypes.addressof(self._address), length, *flags)
        try:
            cuda.check(operation, status)
        except OutOfMemoryError:
            if mem_type is MemoryType.HOST:
                raise limits.ram_exceeded(operation, length) from None
            raise cuda.out_of_memory(operation, length, device) from None
        return self._address.value

    def release(self) -> None:
        """Free the memory. Releasing twice is harmless."""
        if self._statuses == [0]:
            function, address = _CALLS[self._mem_type][2], self._address.value
            with cuda.context(address=address):
                cuda.check(function, record(self._statuses, function, address))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._statuses == [0] and not is_finalizing() and self._pid == os.getpid():
            self.release()
