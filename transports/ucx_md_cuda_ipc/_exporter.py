"""Turn a range of GPU memory, from whatever allocator, into a key."""

from ucx_md import DriverError, InvalidParamError, Span, StaleError, UnsupportedError, cuda, peers
from ucx_md_cuda_ipc import _driver, _importer, _key, _vmm
from ucx_md_cuda_ipc._key import Chunk, Key
from ucx_md_cuda_ipc._shim import ffi, lib

_INVALID_VALUE = 1  # CUDA_ERROR_INVALID_VALUE
_HANDLE = ffi.typeof(f"char[{_driver.HANDLE_BYTES}]")
_REMEDY = "copy it into ucx_md.alloc(mem_type='cuda', shared=True)"
_FOREIGN = (
    "is not this process's own from cudaMalloc (torch.multiprocessing, for one, may have mapped "
    f"it from another); export it in the process that allocated it, or {_REMEDY}"
)


class Pin:
    """A region's handle. It caches what its keys are made of.

    That stays valid for the region's life, as the core drops a region whose memory was freed.
    """

    def __init__(self) -> None:
        self._legacy: tuple[int, int, bytes] = (0, 0, b"")
        self._offers: dict[tuple[Chunk, ...], peers.Offer] = {}

    def close(self) -> None:
        while self._offers:
            self._offers.popitem()[1].close()

    def pack(self, span: Span, fabric: bool | None) -> bytes:
        start, end, data = self._legacy
        if start <= span.address and span.address + span.length <= end:
            return data
        with cuda.context(span.device, address=span.address) as current:
            device = current if span.device is None else span.device
            chunks, legacy = _chunks(span)
            if _importer.is_imported(span.address):
                raise _refusal(span, "was attached from another process; pass on that one's key")
            if not legacy and _driver.attributes(span.address, "MEMPOOL_HANDLE")[0]:
                raise _refusal(
                    span,
                    "comes from a stream-ordered pool (cudaMallocAsync); use an allocator built "
                    f"on cudaMalloc, such as torch's backend:native, or {_REMEDY}",
                )
            if not legacy:
                return _key.pack(self._vmm_key(span, chunks, device, fabric))
            if fabric:
                raise _no_fabric(span)
            if len(chunks) > 1:
                raise InvalidParamError(
                    f"cuda_ipc cannot share {span.length} bytes at {span.address:#x}: they lie "
                    f"in {len(chunks)} cudaMalloc allocations; share each by itself"
                )
            (chunk,), handle = chunks, ffi.new(_HANDLE)
            if status := lib.md_ipc_get_handle(chunk.address, handle):
                if status == _INVALID_VALUE:
                    raise _refusal(span, _FOREIGN)
                cuda.check("cuIpcGetMemHandle", status)
        handles = (ffi.unpack(handle, _driver.HANDLE_BYTES),)
        data = _key.pack(Key(_key.LEGACY, peers.origin(), _driver.uuids()[device], chunks, handles))
        self._legacy = chunk.address, chunk.address + chunk.size, data
        return data

    def _vmm_key(
        self, span: Span, chunks: tuple[Chunk, ...], device: int, fabric: bool | None
    ) -> Key:
        by_fd, by_fabric = _vmm.handle_types()
        allowed = int(by_fd if fabric is False else by_fd | by_fabric)
        for chunk in chunks:
            allowed &= _driver.attributes(chunk.address, "ALLOWED_HANDLE_TYPES")[0]
        if fabric and not allowed & by_fabric:
            raise _no_fabric(span)
        if not allowed and _driver.attributes(span.address, "CONTEXT")[0]:
            # VMM memory has no context, so this is a legacy mapping of another process's memory.
            raise _refusal(span, _FOREIGN)
        if not allowed:
            raise _refusal(
                span,
                "comes from cuMemCreate without a handle type to share it by; request a POSIX "
                "descriptor there (for torch's expandable segments, set "
                f"TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1), or {_REMEDY}",
            )
        handles: tuple[bytes, ...] = ()
        if allowed & by_fabric:
            handles = tuple(_driver.to_bytes(_vmm.export(c, device, by_fabric)) for c in chunks)
        ticket = self._ticket(chunks, device) if allowed & by_fd else b""
        base, size = _driver.attributes(span.address, "RANGE_START_ADDR", "RANGE_SIZE")
        if not base <= chunks[0].address < chunks[-1].end <= base + size:
            base, size = chunks[0].address, chunks[-1].end - chunks[0].address
        gpu = _driver.uuids()[device]
        return Key(_key.VMM, peers.origin(), gpu, chunks, handles, (base, size), ticket)

    def _ticket(self, chunks: tuple[Chunk, ...], device: int) -> bytes:
        kind = _vmm.handle_types()[0]
        # Make a new descriptor for each request, and keep none. An open descriptor keeps its
        # chunk's memory allocated, and a large model has more chunks than a process may have
        # descriptors.
        offer = self._offers.get(chunks) or self._offers.setdefault(
            chunks, peers.Offer(lambda index: int(_vmm.export(chunks[index], device, kind)))
        )
        return offer.ticket


def _chunks(span: Span) -> tuple[tuple[Chunk, ...], bool]:
    """Return the allocations under a span, and whether the first can have a legacy handle."""
    chunks: list[Chunk] = []
    address, end, legacy = span.address, span.address + span.length, False
    while address < end:
        found = lib.md_ipc_find(address)
        if found.status:
            try:
                cuda.check("cuMemGetAddressRange", found.status)
            except DriverError as error:
                raise StaleError(f"there is no GPU memory at {address:#x} ({error})") from error
        legacy = legacy if chunks else found.legacy
        chunks.append(Chunk(found.address, found.size, found.id))
        address = found.address + found.size
    return tuple(chunks), legacy


def _refusal(span: Span, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"cuda_ipc cannot share {span.length} bytes at {span.address:#x}: the memory {why}"
    )


def _no_fabric(span: Span) -> UnsupportedError:
    return _refusal(
        span, f"has no fabric handle, which fabric=yes asks for; {_REMEDY}; {_vmm.IMEX}"
    )
