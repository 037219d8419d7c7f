"""The class that plugins subclass. It turns their hooks into UCT's calls."""

import dataclasses
import mmap
import struct
from typing import Any

from ucx_md._base.errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._base.options import parse_size
from ucx_md._base.ranges import align_ptr_range, byte_range, power_of_two, unsigned
from ucx_md._base.types import Access, MdFlag, MemInfo, MemoryType, Span, device_index
from ucx_md._domains import envelope
from ucx_md._domains.base import DomainBase
from ucx_md._domains.handles import Handle, MemoryHandle, RemoteKey
from ucx_md._native import core

_RKEY = struct.Struct("<QQB")  # address, length, length of the domain's name


class MemoryDomain(DomainBase):
    """A way to pin, allocate or share memory. `open_domain` returns one.

    Users call `attr`, `close` and UCT's calls, whose names start with `mem_`, `mkey_` or `rkey_`.
    Those check their arguments and keep nothing idle, and the caller keeps the memory alive.

    The methods from `instances` on are hooks, which a plugin's subclass defines and only the core
    calls. The subclass may also set these:

    - `name`: the entry point's name. An instance for one device may extend it: "ib:mlx5_0".
    - `cache_remote`: whether the cache may share, merge and keep regions that have remote rights.
      By default each is private, and is unpinned at `close()`. A domain with neither this nor
      `NEED_RKEY` is taken to give no remote key.
    - `crosses_machines`: whether `unpack` may be given another machine's key. It must then refuse
      one that it cannot map.

    The base class's private names all start with `_md_`, so a plugin may use any other.
    """

    def _md_check(self, handle: Any, kind: type[Handle]) -> None:
        if not isinstance(handle, kind) or handle._domain is not self:
            raise InvalidParamError(f"{handle!r} is no {kind.__name__} of this {self.name} domain")
        if not handle._undo:
            raise InvalidParamError(f"{handle!r} was already released")

    def _md_part(self, memh: MemoryHandle, address: int | None, length: int | None) -> Span:
        """Check that a handle is usable, and return a part of its range; by default all of it."""
        self._md_check(memh, MemoryHandle)
        if memh._generation != core.generation():
            raise StaleError(f"{memh!r} belongs to the parent process")
        if memh._registration is not None and not memh._registration.valid:
            raise StaleError(f"the memory of {memh!r} was unmapped or freed")
        end = memh.address + memh.length
        address = memh.address if address is None else unsigned("address", address)
        length = max(end - address, 0) if length is None else unsigned("length", length)
        if not memh.address <= address < address + length <= end:
            raise InvalidParamError(f"{length} bytes at {address:#x} are no part of {memh!r}")
        return dataclasses.replace(memh._span, address=address, length=length)

    def mem_reg(self, address: int, length: int, access: Access | None = None) -> MemoryHandle:
        """Pin `length` bytes at `address`, with `access` as for `register`.

        The caller has aligned the range to `reg_alignment`. It may be `max_reg` long at most.
        """
        address, length = byte_range(address, length)
        if not address or not length:
            raise InvalidParamError(f"cannot register {length} bytes at {address:#x}")
        self._md_require(MdFlag.REG, "register memory")
        aligned = align_ptr_range(address, length, self.attr.reg_alignment)
        if aligned != (address, length):
            raise InvalidParamError(
                f"{self.name} cannot register {length} bytes at {address:#x}: both must be "
                f"multiples of {self.attr.reg_alignment}; use align_ptr_range(), or register()"
            )
        if length > self.attr.max_reg:
            raise InvalidParamError(
                f"{self.name} cannot register {length} bytes at once: max_reg is "
                f"{self.attr.max_reg}; register() splits such a range"
            )
        memh = MemoryHandle(self, Span(address, length))
        with memh._undo:
            memh._pin(access)
        return memh

    def mem_dereg(self, memh: MemoryHandle) -> None:
        """Release `memh`, which `mem_reg` returned."""
        self._md_check(memh, MemoryHandle)
        if memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_alloc; release it with mem_free")
        memh._undo.close()

    def mem_alloc(
        self,
        length: int | str,
        *,
        mem_type: MemoryType | str = MemoryType.HOST,
        device: int | None = None,
        alignment: int | None = None,
    ) -> MemoryHandle:
        """Allocate at least `length` bytes of `mem_type`, and return a handle that can be packed.

        `device` is by default the one in use, and `alignment` a page.
        """
        length, mem_type = parse_size("length", length), MemoryType(mem_type)
        if not 0 < length < 2**63:
            raise InvalidParamError(f"cannot allocate {length} bytes")
        device = None if device is None else device_index(device)
        alignment = max(
            mmap.PAGESIZE if alignment is None else power_of_two("alignment", alignment),
            self.attr.reg_alignment,
        )
        length = align_ptr_range(0, length, self.attr.reg_alignment)[1]
        memh = self._md_allocate(length, mem_type, device, alignment)
        if MdFlag.REG in self.attr.flags and mem_type in self.attr.reg_mem_types:
            with memh._undo:
                memh._pin(None)
        return memh

    def mem_free(self, memh: MemoryHandle) -> None:
        """Free `memh`, which `mem_alloc` returned."""
        self._md_check(memh, MemoryHandle)
        if not memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_reg; release it with mem_dereg")
        memh._undo.close()

    def mem_query(self, address: int, length: int, *, dmabuf: bool = False) -> MemInfo:
        """Return a `MemInfo` for `length` bytes at `address`, of a type that this domain detects.

        With `dmabuf` it has a new `dmabuf_fd`, which the caller closes.
        """
        address, length = byte_range(address, length)
        self._md_require(MdFlag(0), "query memory")
        info = self.identify(address, length)
        if info is None:
            error = InvalidParamError(f"{self.name} does not know the memory at {address:#x}")
            error.status = "UCS_ERR_INVALID_ADDR"
            raise error
        if not dmabuf:
            return info
        if info.mem_type not in self.attr.dmabuf_mem_types:
            raise self._md_lacks(f"export {info.mem_type} memory as a dma-buf on this machine")
        core.fill_standard_descriptors()
        fd, offset = self.export_dmabuf(info)
        return dataclasses.replace(info, dmabuf_fd=fd, dmabuf_offset=offset)

    def mem_advise(self, memh: MemoryHandle, address: int, length: int) -> None:
        """Say that `length` bytes at `address`, any part of `memh`, will be needed soon."""
        span = self._md_part(memh, address, length)
        self._md_require(MdFlag.ADVISE, "take advice")
        for handle, piece in memh._pieces(span):
            self.advise(handle, piece)

    def mkey_pack(
        self, memh: MemoryHandle, address: int | None = None, length: int | None = None
    ) -> bytes:
        """Return a key for a peer's `rkey_unpack`: to `memh`, or to `length` bytes at `address`."""
        span = self._md_part(memh, address, length)
        self._md_require(MdFlag(0), "pack keys")
        (handle, first), *rest = memh._pieces(span)
        if rest:
            raise InvalidParamError(
                f"{self.name} cannot pack {span.length} bytes at {span.address:#x} as one key: "
                f"they lie in {1 + len(rest)} pins, of which the first holds {first.length}; "
                "pack each part by itself"
            )
        name = self._md_family()
        header = _RKEY.pack(span.address, span.length, len(name))
        return envelope.seal(envelope.Kind.RKEY, header + name + self.pack(handle, span))

    def _md_family(self) -> bytes:
        return self.name.partition(":")[0].encode()

    def rkey_unpack(self, key: bytes, *, device: int | None = None) -> RemoteKey:
        """Open a `key` from `mkey_pack`. `device` is the local GPU that will use it."""
        payload = envelope.unseal(envelope.Kind.RKEY, key)
        self._md_require(MdFlag(0), "unpack keys")
        if len(payload) < _RKEY.size:
            raise InvalidParamError(f"the key is truncated: a payload of {len(payload)} bytes")
        address, length, size = _RKEY.unpack_from(payload)
        name, data = payload[_RKEY.size :][:size], payload[_RKEY.size + size :]
        if name != self._md_family():
            raise UnsupportedError(
                f"{self.name} cannot unpack a key of the {name.decode(errors='replace')} domain"
            )
        span = Span(address, length, device=device)
        rkey = RemoteKey(self, span)
        rkey._data = payload
        with rkey._undo as undo:
            self._md_keep_open(undo)
            rkey.handle = undo.call(self.unpack, data, span, undo=self.release)
        return rkey

    def rkey_ptr(self, rkey: RemoteKey, address: int | None = None) -> int:
        """Turn the owner's `address`, by default the first of `rkey`, into a local one.

        The result is good until `rkey_release`.
        """
        self._md_check(rkey, RemoteKey)
        self._md_require(MdFlag.RKEY_PTR, "map a peer's memory")
        address = rkey.address if address is None else unsigned("address", address)
        if not rkey.address <= address < rkey.address + rkey.length:
            raise InvalidParamError(f"{address:#x} is outside {rkey!r}")
        if rkey._generation != core.generation():
            raise StaleError(f"{rkey!r} belongs to the parent process")
        return self.pointer(rkey.handle, address)

    def rkey_compare(self, first: RemoteKey, second: RemoteKey) -> int:
        """Order the keys `first` and `second`: -1, 0 or 1. Keys from the same bytes are equal."""
        self._md_check(first, RemoteKey)
        self._md_check(second, RemoteKey)
        return (first._data > second._data) - (first._data < second._data)

    def rkey_release(self, rkey: RemoteKey) -> None:
        """Release `rkey`, which `rkey_unpack` returned."""
        self._md_check(rkey, RemoteKey)
        rkey._undo.close()
