"""The cuda_ipc domain: GPU memory that other processes map, by legacy IPC or VMM handles."""

from ucx_md import (
    Access,
    InvalidParamError,
    MdAttr,
    MdFlag,
    MemoryDomain,
    MemoryType,
    Region,
    Span,
    cuda,
    options,
)
from ucx_md_cuda_ipc import _driver, _exporter, _importer, _key, _vmm
from ucx_md_cuda_ipc._shim import lib

__all__ = ["CudaIpcDomain"]


def _parse_fabric(name: str, value: object) -> bool | None:
    if str(value).strip().lower() in ("auto", "try"):
        return None
    try:
        return options.parse_bool(name, value)
    except InvalidParamError:
        raise InvalidParamError(f"{name}={value!r}: use yes, no or auto") from None


class CudaIpcDomain(MemoryDomain):
    """Packs keys to GPU memory of any allocator, maps them, and allocates shareable memory.

    `fabric` says whether to use fabric handles, which reach other machines. "auto", the default,
    allocates with them if a try succeeds, and still uses descriptors within a machine. True uses
    them, or raises an error that says why not. False never allocates or exports with them.

    An allocation is rounded up to the GPU's granularity, which is 2 MiB.
    """

    name = "cuda_ipc"

    def __init__(self, fabric: bool | str | None = None) -> None:
        self._fabric = options.resolve("fabric", fabric, _parse_fabric, None, domain=self.name)
        self.crosses_machines = self._fabric is not False
        cuda.device_count()

    def describe(self) -> MdAttr:
        gpu = frozenset({MemoryType.CUDA})
        flags = MdFlag.REG | MdFlag.NEED_RKEY | MdFlag.RKEY_PTR
        sizes = [each.memory for each in _driver.gpus() if each.shares_by_descriptor]
        return MdAttr(
            flags=flags | MdFlag.ALLOC if sizes else flags,
            reg_mem_types=gpu,
            alloc_mem_types=gpu if sizes else frozenset(),
            access_mem_types=gpu,
            cache_mem_types=gpu,
            max_alloc=max(sizes, default=0),
            rkey_packed_size=_key.LEGACY_BYTES,
        )

    def pin(self, span: Span, access: Access) -> _exporter.Pin:
        return _exporter.Pin()

    def unpin(self, handle: _exporter.Pin) -> None:
        handle.close()

    def allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> Region:
        room = _vmm.allocate(length, device, alignment, self._fabric)
        return Region(room.address, room.size, room)

    def free(self, handle: _vmm.Reservation) -> None:
        _vmm.free(handle)

    def pack(self, handle: _exporter.Pin, span: Span) -> bytes:
        return handle.pack(span, self._fabric)

    def unpack(self, data: bytes, span: Span) -> _importer.Import:
        return _importer.open_key(_key.unpack(data, span), span.device, self._fabric)

    def pointer(self, handle: _importer.Import, address: int) -> int:
        return address + handle.shift

    def device_of(self, handle: _importer.Import) -> int:
        return handle.device

    def release(self, handle: _importer.Import) -> None:
        handle.mappings = ()

    def synchronize(self, span: Span) -> None:
        with cuda.context(span.device, address=span.address):
            cuda.check("cuCtxSynchronize", lib.md_ipc_synchronize())

    def drain(self, span: Span) -> None:
        _driver.drain(span.device, span.address)
