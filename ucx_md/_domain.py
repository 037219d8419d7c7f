"""The base class of every domain: it turns the hooks into UCT's calls."""

import dataclasses
import functools
import mmap
import struct
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from ucx_md import _core, _envelope
from ucx_md._errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._hooks import Hooks
from ucx_md._ranges import align_ptr_range, byte_range, power_of_two, unsigned
from ucx_md._types import (
    TYPE_CODES,
    Access,
    MdAttr,
    MdFlag,
    MemInfo,
    MemoryType,
    Region,
    Span,
    device_index,
)
from ucx_md.options import parse_size

if TYPE_CHECKING:
    from ucx_md._registration import Registration

_RKEY = struct.Struct("<QQB")  # address, length, length of the domain's name

detectors: dict[int, "weakref.ref[MemoryDomain]"] = {}
"""The instances that detect a memory type, by id."""


class _Handle:
    """A range that a domain holds for its user, until released by name or collected."""

    _undo: list[Callable[[], None]]

    def __init__(self, domain: "MemoryDomain", span: Span, handle: object) -> None:
        self._undo = []
        self._generation = _core.generation()
        self._domain = domain
        self._span = span
        self.address = span.address
        self.length = span.length
        self.handle = handle

    def _close(self) -> None:
        while self._undo:
            step = self._undo.pop()
            if self._generation == _core.generation():
                step()

    def __del__(self, is_finalizing: Callable[[], bool] = _core.is_finalizing) -> None:
        if not is_finalizing():
            self._close()

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {self._domain.name}: {self.length} B at {self.address:#x}>"
        )


class MemoryHandle(_Handle):
    """UCT's memh, from `mem_reg` or `mem_alloc`: `address`, `length`, the domain's `handle`.

    If several pins make up the range, `handle` is that of the first.
    """

    _allocated = False
    _registration: "Registration | None" = None

    def _adopt(self, held: "Registration") -> None:
        self._undo.append(held.close)
        self._registration = held
        self.handle = held.regions(self._domain)[0].handle

    def _pieces(self, span: Span) -> list[tuple[object, Span]]:
        """Cut a part of the range where its pins meet, and give each piece its pin's handle."""
        if self._registration is None:
            return [(self.handle, span)]
        pieces = []
        start, end = span.address, span.address + span.length
        for region in self._registration.regions(self._domain):
            stop = min(region.address + region.length, end)
            if start < stop:
                piece = dataclasses.replace(span, address=start, length=stop - start)
                pieces.append((region.handle, piece))
                start = stop
        return pieces


# Shareable memory of domains that cannot register it, which `export` finds by its address.
_shareable: "weakref.WeakValueDictionary[int, MemoryHandle]" = weakref.WeakValueDictionary()


def shared_allocations(mem_type: MemoryType) -> list[MemoryHandle]:
    """List this process's live allocations of that kind, by address."""
    alive = (reference() for reference in _shareable.valuerefs())
    ours = (each for each in alive if each and each._generation == _core.generation())
    found = (each for each in ours if each._undo and each._span.mem_type is mem_type)
    return sorted(found, key=lambda each: each.address)


class RemoteKey(_Handle):
    """UCT's rkey: the owner's `address` and `length`, and the domain's `handle`."""

    _data = b""


class MemoryDomain(Hooks, _core.Domain):
    """A way to pin, allocate or share memory. A plugin subclasses this and defines hooks."""

    @property
    def attr(self) -> MdAttr:
        # Not a cached_property, whose lock on Python 3.11 a forked child may inherit taken.
        known = self.__dict__
        attr: MdAttr = known.get("_attr") or known.setdefault("_attr", self._read_attr())
        return attr

    def _read_attr(self) -> MdAttr:
        attr = self.describe()
        if not isinstance(attr, MdAttr):
            raise TypeError(f"{type(self).__name__}.describe() must return an MdAttr: {attr!r}")
        registers = attr.reg_mem_types if MdFlag.REG in attr.flags else frozenset()
        self._configure(
            self.name,
            sum(1 << TYPE_CODES[each] for each in registers),
            sum(1 << TYPE_CODES[each] for each in attr.cache_mem_types),
            attr.reg_alignment,
            attr.max_reg & -attr.reg_alignment,
            attr.exclusive,
            self.cache_remote,
            self._defines("pin_many"),
            self._defines("unpin_many"),
        )
        if attr.detect_mem_types:
            key, forget = id(self), detectors.pop
            detectors[key] = weakref.ref(self, lambda _: forget(key, None))
        return attr

    def _defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Hooks, hook)

    def close(self) -> None:
        """Refuse new calls and release idle regions. What is open lives until it is closed."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memory domain {self.name}{' (closed)' if self._closed else ''}>"

    def _require(self, flag: MdFlag, what: str) -> None:
        if self._closed:
            raise InvalidParamError(f"cannot {what}: the {self.name} domain is closed")
        if flag not in self.attr.flags:
            raise self._lacks(what)

    def _check(self, handle: Any, kind: type[_Handle]) -> None:
        if not isinstance(handle, kind) or handle._domain is not self:
            raise InvalidParamError(f"{handle!r} is no {kind.__name__} of this {self.name} domain")
        if not handle._undo:
            raise InvalidParamError(f"{handle!r} was already released")

    def _part(self, memh: MemoryHandle, address: int | None, length: int | None) -> Span:
        self._check(memh, MemoryHandle)
        if memh._generation != _core.generation():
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
        """Pin a range that the caller has aligned to `reg_alignment`, and keeps alive."""
        from ucx_md import _context

        address, length = byte_range(address, length)
        if not address or not length:
            raise InvalidParamError(f"cannot register {length} bytes at {address:#x}")
        self._require(MdFlag.REG, "register memory")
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
        held = _context.register_raw(Span(address, length), self, access)
        span = Span(address, length, mem_type=held.mem_type, device=held.device)
        memh = MemoryHandle(self, span, None)
        memh._adopt(held)
        return memh

    def mem_dereg(self, memh: MemoryHandle) -> None:
        """Undo `mem_reg`."""
        self._check(memh, MemoryHandle)
        if memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_alloc; release it with mem_free")
        memh._close()

    def _allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> MemoryHandle:
        """Allocate without pinning. The memory is freed when the handle is collected."""
        self._require(MdFlag.ALLOC, "allocate memory")
        if mem_type not in self.attr.alloc_mem_types:
            raise self._lacks(f"allocate {mem_type} memory")
        lease = _core.Lease(self)
        region: Region = _core.with_room(self.allocate, length, mem_type, device, alignment)
        span = Span(region.address, region.length, mem_type=mem_type, device=device)
        memh = MemoryHandle(self, span, region.handle)
        memh._undo += lease.close, functools.partial(self.free, region.handle)
        memh._allocated = True
        if MdFlag.RKEY_PTR in self.attr.flags and mem_type not in self.attr.reg_mem_types:
            _shareable[id(memh)] = memh
        if device is None and mem_type in self.attr.detect_mem_types:
            info = self.identify(region.address, region.length)
            memh._span = dataclasses.replace(span, device=info.device if info else None)
        return memh

    def mem_alloc(
        self,
        length: int | str,
        *,
        mem_type: MemoryType | str = MemoryType.HOST,
        device: int | None = None,
        alignment: int | None = None,
    ) -> MemoryHandle:
        """Allocate at least `length` bytes. The handle can be packed."""
        from ucx_md import _context

        length, mem_type = parse_size("length", length), MemoryType(mem_type)
        if not 0 < length < 2**63:
            raise InvalidParamError(f"cannot allocate {length} bytes")
        device = None if device is None else device_index(device)
        alignment = max(
            mmap.PAGESIZE if alignment is None else power_of_two("alignment", alignment),
            self.attr.reg_alignment,
        )
        length = align_ptr_range(0, length, self.attr.reg_alignment)[1]
        memh = self._allocate(length, mem_type, device, alignment)
        if MdFlag.REG in self.attr.flags and mem_type in self.attr.reg_mem_types:
            try:
                memh._adopt(_context.register_raw(memh._span, self, None))
            except BaseException:
                memh._close()
                raise
        return memh

    def mem_free(self, memh: MemoryHandle) -> None:
        """Undo `mem_alloc`."""
        self._check(memh, MemoryHandle)
        if not memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_reg; release it with mem_dereg")
        memh._close()

    def mem_query(self, address: int, length: int, *, dmabuf: bool = False) -> MemInfo:
        """Describe memory that this domain detects. The caller closes a `dmabuf_fd`."""
        address, length = byte_range(address, length)
        self._require(MdFlag(0), "query memory")
        info = self.identify(address, length)
        if info is None:
            error = InvalidParamError(f"{self.name} does not know the memory at {address:#x}")
            error.status = "UCS_ERR_INVALID_ADDR"
            raise error
        if not dmabuf:
            return info
        if info.mem_type not in self.attr.dmabuf_mem_types:
            raise self._lacks(f"export {info.mem_type} memory as a dma-buf on this machine")
        fd, offset = self.export_dmabuf(info)
        return dataclasses.replace(info, dmabuf_fd=fd, dmabuf_offset=offset)

    def mem_advise(self, memh: MemoryHandle, address: int, length: int) -> None:
        """Say that part of a region will be needed soon. It need not be aligned."""
        span = self._part(memh, address, length)
        self._require(MdFlag.ADVISE, "take advice")
        for handle, piece in memh._pieces(span):
            self.advise(handle, piece)

    def mkey_pack(
        self, memh: MemoryHandle, address: int | None = None, length: int | None = None
    ) -> bytes:
        """Return a key to all or part of a region, for a peer's `rkey_unpack`."""
        span = self._part(memh, address, length)
        self._require(MdFlag(0), "pack keys")
        (handle, first), *rest = memh._pieces(span)
        if rest:
            raise InvalidParamError(
                f"{self.name} cannot pack {span.length} bytes at {span.address:#x} as one key: "
                f"they lie in {1 + len(rest)} pins, of which the first holds {first.length}; "
                "pack each part by itself"
            )
        name = self._family()
        header = _RKEY.pack(span.address, span.length, len(name))
        return _envelope.seal(_envelope.Kind.RKEY, header + name + self.pack(handle, span))

    def _family(self) -> bytes:
        return self.name.partition(":")[0].encode()

    def rkey_unpack(self, key: bytes, *, device: int | None = None) -> RemoteKey:
        """Open a key from `mkey_pack`. `device` is the local GPU that will use it."""
        payload = _envelope.unseal(_envelope.Kind.RKEY, key)
        self._require(MdFlag(0), "unpack keys")
        if len(payload) < _RKEY.size:
            raise InvalidParamError(f"the key is truncated: a payload of {len(payload)} bytes")
        address, length, size = _RKEY.unpack_from(payload)
        name, data = payload[_RKEY.size :][:size], payload[_RKEY.size + size :]
        if name != self._family():
            raise UnsupportedError(
                f"{self.name} cannot unpack a key of the {name.decode(errors='replace')} domain"
            )
        span = Span(address, length, device=device)
        lease = _core.Lease(self)
        rkey = RemoteKey(self, span, self.unpack(data, span))
        rkey._undo += lease.close, functools.partial(self.release, rkey.handle)
        rkey._data = payload
        return rkey

    def rkey_ptr(self, rkey: RemoteKey, address: int | None = None) -> int:
        """Turn an address of the owner's into a local one, good until `rkey_release`."""
        self._check(rkey, RemoteKey)
        self._require(MdFlag.RKEY_PTR, "map a peer's memory")
        address = rkey.address if address is None else unsigned("address", address)
        if not rkey.address <= address < rkey.address + rkey.length:
            raise InvalidParamError(f"{address:#x} is outside {rkey!r}")
        if rkey._generation != _core.generation():
            raise StaleError(f"{rkey!r} belongs to the parent process")
        return self.pointer(rkey.handle, address)

    def rkey_compare(self, first: RemoteKey, second: RemoteKey) -> int:
        """Order two keys: -1, 0 or 1. Keys that were unpacked from the same bytes are equal."""
        self._check(first, RemoteKey)
        self._check(second, RemoteKey)
        return (first._data > second._data) - (first._data < second._data)

    def rkey_release(self, rkey: RemoteKey) -> None:
        """Undo `rkey_unpack`."""
        self._check(rkey, RemoteKey)
        rkey._close()
