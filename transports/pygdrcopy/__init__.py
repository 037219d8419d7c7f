"""GDRCopy from Python: map GPU memory, and read and write it with the CPU.

```python
with pygdrcopy.Gdr() as gdr, gdr.pin(address, pygdrcopy.GPU_PAGE_SIZE) as pin:
    pin.map()  # `address` must be a multiple of gdr.page_size
    pin.write(0, b"ping")
```

This is the binding under the `gdr_copy` domain. It imports neither `ucx_md` nor CUDA, and does not
align, cache or set `SYNC_MEMOPS`. `GPU_PAGE_SIZE` is 64 KiB. A range out of bounds, a second `map`
or a closed object is a `ValueError`.

Any thread may make any call. A forked child gets `EACCES` from its parent's objects, and closing
them there does nothing.
"""

import enum
import errno
import mmap
import operator
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pygdrcopy import _dmabuf, _errors
from pygdrcopy._errors import Error, UnavailableError
from pygdrcopy._shim import ffi, lib

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

__all__ = ["GPU_PAGE_SIZE", "Error", "Gdr", "MappingType", "Pin", "PinInfo", "UnavailableError"]

GPU_PAGE_SIZE = 1 << 16

_MISUSES = {
    lib.SHIM_CLOSED: "it is closed",
    lib.SHIM_MAPPED: "it is mapped already",
    lib.SHIM_NOT_MAPPED: "it is not mapped; call map() first",
    lib.SHIM_OUT_OF_BOUNDS: "that is out of bounds",
}
_FAILURES = {
    lib.SHIM_FORKED: (errno.EACCES, "it belongs to the parent process; open a new Gdr"),
    lib.SHIM_REVOKED: (errno.ESTALE, "the GPU memory was freed; close pins before freeing"),
    lib.SHIM_TOO_OLD: (errno.ENOTSUP, "that needs libgdrapi 2.5 or later"),
    lib.SHIM_NO_HANDLES: (
        errno.EOVERFLOW,
        "it has pinned 2**32 host pages in all, and its handles would repeat; open a new Gdr",
    ),
}


def _failure(status: int, operation: str) -> Exception:
    if status in _MISUSES:
        return ValueError(f"cannot {operation}: {_MISUSES[status]}")
    code, cause = _FAILURES.get(status) or (status, f"error {status} ({os.strerror(status)})")
    return Error(code, f"cannot {operation}: {cause}")


def _unsigned(offset: int) -> int:
    """Replace an offset that does not fit 64 bits with one that C will refuse as out of bounds."""
    return offset if 0 <= offset < 2**64 else 2**64 - 1


def _check_closing(status: int, operation: str) -> None:
    if status not in (0, lib.SHIM_CLOSED, lib.SHIM_FORKED):
        raise _failure(status, operation)


class MappingType(enum.IntEnum):
    """How the CPU caches a mapping. Write combining has fast writes and slow reads."""

    WRITE_COMBINING = 1
    CACHING = 2
    DEVICE = 3


@dataclass(frozen=True, slots=True)
class PinInfo:
    """What the driver pinned.

    - `address`, `length`: the range, in whole pages of `page_size`.
    - `mapping_type`: None while it is unmapped.
    - `revoked`: whether the memory was freed. A persistent pin is never revoked.
    """

    address: int
    length: int
    page_size: int
    mapping_type: MappingType | None
    revoked: bool


class Gdr:
    """A libgdrapi context. It closes when it and all of its pins have been collected.

    `library` is a path, for a libgdrapi.so.2 that the dynamic loader does not find itself. These
    attributes tell what the back end offers:

    - `version`, `driver_version`: the major and minor numbers of the library and of gdrdrv. The
      latter is None on dma-buf.
    - `page_size`: the multiple at which a pin must start in order to be mapped.
    - `persistent`: whether a pin outlives the memory's release. It is None where that cannot be
      known: with a library before 2.5, or gdrdrv 2.4.
    - `supports_force_pcie`: whether `pin` takes `force_pcie`.
    """

    version: tuple[int, int]
    """The version of libgdrapi."""
    driver_version: tuple[int, int] | None
    """The version of the gdrdrv module, or None on the dma-buf back end."""
    page_size: int
    """A pin can be mapped if it starts at a multiple of this."""
    persistent: bool | None
    """Whether pins keep their pages after a free. None if libgdrapi or gdrdrv cannot tell."""
    supports_force_pcie: bool

    def __init__(self, library: str | os.PathLike[str] | None = None) -> None:
        self._context = ffi.gc(lib.shim_context_new(), lib.shim_context_free)
        if not self._context:
            raise MemoryError("cannot allocate a GDRCopy context")
        found = ffi.new("shim_features *")
        status = lib.shim_open(self._context, os.fsencode(library or "libgdrapi.so.2"), found)
        if status == lib.SHIM_NO_LIBRARY:
            raise _errors.no_library(os.fsdecode(ffi.string(found.problem)))
        self.version = (found.major, found.minor)
        if status:
            raise _errors.no_backend(self.version)
        if found.dmabuf and not _dmabuf.any_gpu_maps():
            self.close()
            raise _errors.no_backend(self.version, _dmabuf.CANNOT_MAP)
        self.driver_version = None if found.dmabuf else (found.driver_major, found.driver_minor)
        self.page_size = mmap.PAGESIZE if found.dmabuf else GPU_PAGE_SIZE
        self.persistent = None if found.persistent < 0 else bool(found.persistent)
        self.supports_force_pcie = bool(found.force_pcie)

    def pin(self, address: int, length: int, *, force_pcie: bool = False) -> "Pin":
        """Pin `length` bytes at `address`, which lie in one GPU allocation.

        `force_pcie` takes the PCIe path on a machine that also has a coherent link.

        Close the pin before freeing its memory. Otherwise a persistent pin goes on reaching the old
        pages, and any other raises `ESTALE`, unless the free comes during the copy itself.

        On gdrdrv, a context that has pinned 2**32 host pages in all refuses with `EOVERFLOW`, as a
        handle would then name another pin. Open a new `Gdr`; the old pins stay good.
        """
        return Pin(self, address, length, force_pcie=force_pcie)

    def close(self) -> None:
        """Close every pin, after any copy in progress, and then the context. Idempotent."""
        _check_closing(lib.shim_close(self._context), "close a GDRCopy context")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pin:
    """Pinned GPU memory, which closes when it is collected. Offsets count from `address`.

    `gdr` is the context, and `address`, `length` and `force_pcie` are as for `Gdr.pin`.
    """

    def __init__(self, gdr: Gdr, address: int, length: int, *, force_pcie: bool = False) -> None:
        self.address = address = operator.index(address)
        self.length = length = operator.index(length)
        operation = f"pin {length} bytes at {address:#x}"
        if not 0 < address < address + length <= 2**64 - GPU_PAGE_SIZE:
            raise ValueError(f"cannot {operation}: that is no range of addresses")
        self._gdr = gdr
        self._pin = ffi.gc(lib.shim_pin_new(), lib.shim_pin_free)
        if not self._pin:
            raise MemoryError(f"cannot {operation}: out of host memory")
        if status := lib.shim_pin_buffer(self._pin, gdr._context, address, length, force_pcie):
            if status > 0 and gdr.driver_version is None:
                raise Error(status, f"cannot {operation}: errno or CUresult {status}")
            raise _failure(status, f"{operation} in this GDRCopy context")

    def info(self) -> PinInfo:
        """Return the driver's `PinInfo`."""
        info = ffi.new("shim_info *")
        if status := lib.shim_get_info(self._pin, info):
            raise _failure(status, f"describe {self}")
        mapping_type = MappingType(info.mapping_type) if info.mapping_type else None
        return PinInfo(info.address, info.length, info.page_size, mapping_type, bool(info.revoked))

    def map(self, mapping_type: MappingType | None = None) -> int:
        """Map the pin, and return the CPU's address for it, which is good until `unmap`.

        Choosing a `mapping_type` needs GDRCopy 2.5. Accesses through the address get no check and
        no fence: prefer `read` and `write`.
        """
        if self.address % self._gdr.page_size:
            raise ValueError(
                f"cannot map {self}: round the address down to a multiple of "
                f"{self._gdr.page_size} before pinning"
            )
        mapping = ffi.new("uintptr_t *")
        wanted = 0 if mapping_type is None else MappingType(mapping_type)
        if status := lib.shim_map(self._pin, wanted, mapping):
            raise _failure(status, f"map {self}")
        return int(mapping[0])

    def unmap(self) -> None:
        """Undo `map`, after any copy in progress. Idempotent."""
        _check_closing(lib.shim_unmap(self._pin), f"unmap {self}")

    def read(self, offset: int, nbytes: int) -> bytes:
        """Return `nbytes` from `offset`, through the mapping, without waiting for any GPU work."""
        if not 0 <= nbytes <= self.length:
            raise _failure(lib.SHIM_OUT_OF_BOUNDS, f"read {nbytes} bytes of {self}")
        data = bytearray(nbytes)
        self.read_into(offset, data)
        return bytes(data)

    def read_into(self, offset: int, buffer: "WriteableBuffer") -> None:
        """Fill a contiguous host `buffer` from `offset`. An aligned 4 or 8 bytes are one load."""
        with ffi.from_buffer(buffer, require_writable=True) as into:
            size = len(into)
            status = lib.shim_read(self._pin, _unsigned(offset), into, size)
        if status:
            raise _failure(status, f"read {size} bytes at offset {offset} of {self}")

    def write(self, offset: int, data: "ReadableBuffer") -> None:
        """Write contiguous host `data` at `offset`, between fences.

        An aligned 4 or 8 bytes are one store.
        """
        with ffi.from_buffer(data) as source:
            size = len(source)
            status = lib.shim_write(self._pin, _unsigned(offset), source, size)
        if status:
            raise _failure(status, f"write {size} bytes at offset {offset} of {self}")

    def close(self) -> None:
        """Unmap and unpin, after any copy in progress. Idempotent."""
        _check_closing(lib.shim_unpin(self._pin), f"close {self}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pin of {self.length} bytes at {self.address:#x}>"
