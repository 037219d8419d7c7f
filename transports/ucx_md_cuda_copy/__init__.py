"""The `cuda_copy` domain: memory that the GPU's copy engines can reach."""

import errno
import mmap
import os

from ucx_md import (
    Access,
    InvalidParamError,
    MdAttr,
    MdFlag,
    MemInfo,
    MemoryDomain,
    MemoryType,
    NoDeviceError,
    Region,
    Span,
    UndoStack,
    align_ptr_range,
    cuda,
    limits,
)
from ucx_md_cuda_copy import _allocation, _pins

__all__ = ["CudaCopyDomain"]

# Looking up an enum's member, or testing a flag, runs Python code, which shows in a small pin.
_HOST, _READ_WRITE = MemoryType.HOST, Access.READ | Access.WRITE


class CudaCopyDomain(MemoryDomain):
    """Pins host memory for every GPU, and allocates and detects CUDA memory.

    It detects `cuMemAlloc`, VMM, stream-ordered and managed memory. It pins nothing for those, so
    their regions may overlap. Calls use the context that owns the memory, else the thread's, else
    the primary context of the first GPU in use. They leave the thread's context and its flags as
    they were.

    A host pin is never kept idle: it changes how every library's copies treat its range. It goes at
    its last `close()`, or when the last copy that is queued on it has run. Releasing it waits for
    the work that is queued on the GPU; do not rely on that for order, as another registration may
    share the pin.

    Read-only mappings are pinned read-only. The driver refuses a writable shared mapping of a disk
    file. The kernel copies the pinned pages of a private file mapping into anonymous memory,
    whatever the rights. So registering 1 MiB or more of one with `Access.READ` gives a
    `UsageWarning`: `copy` needs no registration.
    """

    name = "cuda_copy"
    _md_host_pin = "cuda"  # tells the core what its host pins do
    identify = staticmethod(cuda.identify)

    def __init__(self) -> None:
        if not cuda.device_count():
            raise NoDeviceError("the NVIDIA driver finds no GPU")

    def describe(self) -> MdAttr:
        gpu = frozenset({MemoryType.CUDA, MemoryType.CUDA_MANAGED})
        every = gpu | {MemoryType.HOST}
        dmabuf = all(cuda.attribute("DMA_BUF_SUPPORTED", n) for n in range(cuda.device_count()))
        return MdAttr(
            flags=MdFlag.REG | MdFlag.ALLOC,
            reg_mem_types=every,
            alloc_mem_types=every,
            access_mem_types=every,
            detect_mem_types=gpu,
            cache_mem_types=gpu,
            dmabuf_mem_types=frozenset({MemoryType.CUDA} if dmabuf else ()),
            max_alloc=2**64 - 1,
            exclusive=True,
        )

    def pin(self, span: Span, access: Access) -> UndoStack | None:
        if span.mem_type is not _HOST:
            cuda.driver()
            # GPU memory needs no pin, so only check that the range is allocated.
            info = cuda.identify(span.address, span.length)
            if info is None or span.address + span.length > info.base_address + info.alloc_length:
                raise InvalidParamError(
                    f"cuda_copy cannot register {span.length} bytes at {span.address:#x}: "
                    "they do not lie within one live CUDA allocation"
                )
            return None
        return _pins.pin(span.address, span.length, access is _READ_WRITE or Access.WRITE in access)

    def _md_needs_pin(self, mem_type: MemoryType) -> bool:
        return mem_type is _HOST

    def _md_check_device_pin(self, span: Span, room: int) -> None:
        self.pin(span, Access.READ)  # for GPU memory, that is only a check

    def unpin(self, handle: UndoStack | None) -> None:
        if handle is not None:
            handle.close()

    def allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> Region:
        with UndoStack() as undo, cuda.context(device) as ordinal:
            address = _allocation.allocate(undo, mem_type, length, ordinal)
            if address % alignment:
                undo.close()
                address = _allocation.allocate(undo, mem_type, length + alignment, ordinal)
        return Region(-(-address // alignment) * alignment, length, undo)

    def free(self, handle: UndoStack) -> None:
        handle.close()

    def export_dmabuf(self, info: MemInfo) -> tuple[int, int]:
        start, length = align_ptr_range(info.base_address, info.alloc_length, mmap.PAGESIZE)
        kind = cuda.driver().CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        try:
            # The driver has no status for a lack of descriptors, so try to open one first.
            os.close(os.open("/", os.O_PATH))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise limits.descriptors_exceeded("exporting a dma-buf") from None
            raise
        with cuda.context(address=info.address):
            fd = cuda.call("cuMemGetHandleForAddressRange", start, length, kind, 0)
        return int(fd), info.address - start
