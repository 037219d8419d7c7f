"""The base class of every domain: it turns the hooks into UCT's calls."""

import contextlib
import dataclasses
import functools
import mmap
import operator
import struct
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from ucx_md import _core, _envelope, _faults
from ucx_md._errors import InvalidParamError, NoDeviceError, StaleError, UnsupportedError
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

_T = TypeVar("_T")
_RKEY = struct.Struct("<QQB")  # address, length, length of the domain's name

detectors: dict[int, "weakref.ref[MemoryDomain]"] = {}
"""The instances that detect a memory type, by id."""


class _Handle:
    """A range that a domain holds for its user, until released by name or collected."""

    _undo: list[Callable[[], None]]

    def __init__(self, domain: "MemoryDomain", span: Span) -> None:
        self._undo = []
        self._generation = _core.generation()
        self._domain = domain
        self._place(span)
        self.handle: object = None

    def _place(self, span: Span) -> None:
        self._span = span
        self.address = span.address
        self.length = span.length

    def _take(
        self, make: Callable[[], _T], handle_of: Callable[[_T], object], undo: Callable[[Any], None]
    ) -> _T:
        """Call a hook and answer for its handle, whenever an interrupt comes."""
        self._undo.append(_core.Lease(self._domain).close)
        made: list[_T] = []
        try:
            # One step for the interpreter, so nothing can part the hook's return from its record.
            made.extend(map(operator.call, [make]))
            self.handle = handle_of(made[0])
            self._undo.append(functools.partial(undo, self.handle))
        except BaseException:
            if made and len(self._undo) == 1:
                undo(handle_of(made[0]))
            self._close()
            raise
        return made[0]

    def _close(self) -> None:
        if self._generation != _core.generation():
            self._undo.clear()
        while self._undo:
            step = self._undo[-1]
            del self._undo[-1]  # no call, after which an interrupt could drop the step
            try:
                step()
            except BaseException as error:
                if error.__traceback__ and _faults.has_not_begun(error.__traceback__.tb_next):
                    step()
                self._close()
                raise

    def __del__(self, is_finalizing: Callable[[], bool] = _core.is_finalizing) -> None:
        if getattr(self, "_undo", None) and not is_finalizing():  # `__init__` may be interrupted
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
    """A way to pin, allocate or share memory. A plugin subclasses this and defines hooks.

    The base keeps to the prefix `_md_`, so every other private name is the plugin's.
    """

    @property
    def attr(self) -> MdAttr:
        # Not a cached_property, whose lock on Python 3.11 a forked child may inherit taken.
        known = self.__dict__
        attr: MdAttr = known.get("_md_attr") or known.setdefault("_md_attr", self._md_read_attr())
        return attr

    def _md_read_attr(self) -> MdAttr:
        attr = self.describe()
        if not isinstance(attr, MdAttr):
            raise TypeError(f"{type(self).__name__}.describe() must return an MdAttr: {attr!r}")
        registers = attr.reg_mem_types if MdFlag.REG in attr.flags else frozenset()
        self._md_configure(
            self.name,
            sum(1 << TYPE_CODES[each] for each in registers),
            sum(1 << TYPE_CODES[each] for each in attr.cache_mem_types),
            attr.reg_alignment,
            attr.max_reg & -attr.reg_alignment,
            attr.exclusive,
            self.cache_remote,
            self._md_defines("pin_many"),
            self._md_defines("unpin_many"),
        )
        if attr.detect_mem_types:
            key, forget = id(self), detectors.pop
            detectors[key] = weakref.ref(self, lambda _: forget(key, None))
        return attr

    def _md_defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Hooks, hook)

    def close(self) -> None:
        """Refuse new calls and release idle regions. What is open lives until it is closed."""
        self._md_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memory domain {self.name}{' (closed)' if self._md_closed else ''}>"

    def _md_require(self, flag: MdFlag, what: str) -> None:
        if self._md_closed:
            raise InvalidParamError(f"cannot {what}: the {self.name} domain is closed")
        if flag not in self.attr.flags:
            raise self._md_lacks(what)

    def _md_check(self, handle: Any, kind: type[_Handle]) -> None:
        if not isinstance(handle, kind) or handle._domain is not self:
            raise InvalidParamError(f"{handle!r} is no {kind.__name__} of this {self.name} domain")
        if not handle._undo:
            raise InvalidParamError(f"{handle!r} was already released")

    def _md_part(self, memh: MemoryHandle, address: int | None, length: int | None) -> Span:
        self._md_check(memh, MemoryHandle)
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
        held = _context.register_raw(Span(address, length), self, access)
        span = Span(address, length, mem_type=held.mem_type, device=held.device)
        memh = MemoryHandle(self, span)
        memh._adopt(held)
        return memh

    def mem_dereg(self, memh: MemoryHandle) -> None:
        """Undo `mem_reg`."""
        self._md_check(memh, MemoryHandle)
        if memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_alloc; release it with mem_free")
        memh._close()

    def _md_allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> MemoryHandle:
        """Allocate without pinning. The memory is freed when the handle is collected."""
        self._md_require(MdFlag.ALLOC, "allocate memory")
        if mem_type not in self.attr.alloc_mem_types:
            raise self._md_lacks(f"allocate {mem_type} memory")
        if 0 < self.attr.max_alloc < length:
            self._md_refuse_size(length, mem_type, device)
        memh = MemoryHandle(self, Span(0, 0))
        memh._allocated = True
        make = functools.partial(
            _core.with_room, self.allocate, length, mem_type, device, alignment
        )
        try:
            region: Region = memh._take(make, operator.attrgetter("handle"), self.free)
            if device is None and mem_type in self.attr.detect_mem_types:
                info = self.identify(region.address, region.length)
                device = info.device if info else None
            memh._place(Span(region.address, region.length, mem_type=mem_type, device=device))
            if MdFlag.RKEY_PTR in self.attr.flags and mem_type not in self.attr.reg_mem_types:
                _shareable[id(memh)] = memh
        except BaseException:
            memh._close()
            raise
        return memh

    def _md_refuse_size(self, length: int, mem_type: MemoryType, device: int | None) -> NoReturn:
        """Name the machine's limit if the request is over that too: no other domain would help."""
        from ucx_md import cuda, limits

        operation = f"allocating {mem_type} memory in {self.name}"
        if mem_type is MemoryType.HOST:
            limits.check_ram(operation, length)
        elif mem_type is MemoryType.CUDA:
            with contextlib.suppress(NoDeviceError):
                error = cuda.out_of_memory(operation, length, device)
                if length > (error.available or 0):
                    raise error
        raise limits.exceeded(operation, "max_alloc", length, None, self.attr.max_alloc)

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
        memh = self._md_allocate(length, mem_type, device, alignment)
        if MdFlag.REG in self.attr.flags and mem_type in self.attr.reg_mem_types:
            try:
                memh._adopt(_context.register_raw(memh._span, self, None))
            except BaseException:
                memh._close()
                raise
        return memh

    def mem_free(self, memh: MemoryHandle) -> None:
        """Undo `mem_alloc`."""
        self._md_check(memh, MemoryHandle)
        if not memh._allocated:
            raise InvalidParamError(f"{memh!r} came from mem_reg; release it with mem_dereg")
        memh._close()

    def mem_query(self, address: int, length: int, *, dmabuf: bool = False) -> MemInfo:
        """Describe memory that this domain detects. The caller closes a `dmabuf_fd`."""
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
        fd, offset = self.export_dmabuf(info)
        return dataclasses.replace(info, dmabuf_fd=fd, dmabuf_offset=offset)

    def mem_advise(self, memh: MemoryHandle, address: int, length: int) -> None:
        """Say that part of a region will be needed soon. It need not be aligned."""
        span = self._md_part(memh, address, length)
        self._md_require(MdFlag.ADVISE, "take advice")
        for handle, piece in memh._pieces(span):
            self.advise(handle, piece)

    def mkey_pack(
        self, memh: MemoryHandle, address: int | None = None, length: int | None = None
    ) -> bytes:
        """Return a key to all or part of a region, for a peer's `rkey_unpack`."""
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
        return _envelope.seal(_envelope.Kind.RKEY, header + name + self.pack(handle, span))

    def _md_family(self) -> bytes:
        return self.name.partition(":")[0].encode()

    def rkey_unpack(self, key: bytes, *, device: int | None = None) -> RemoteKey:
        """Open a key from `mkey_pack`. `device` is the local GPU that will use it."""
        payload = _envelope.unseal(_envelope.Kind.RKEY, key)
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
        rkey._take(functools.partial(self.unpack, data, span), lambda made: made, self.release)
        return rkey

    def rkey_ptr(self, rkey: RemoteKey, address: int | None = None) -> int:
        """Turn an address of the owner's into a local one, good until `rkey_release`."""
        self._md_check(rkey, RemoteKey)
        self._md_require(MdFlag.RKEY_PTR, "map a peer's memory")
        address = rkey.address if address is None else unsigned("address", address)
        if not rkey.address <= address < rkey.address + rkey.length:
            raise InvalidParamError(f"{address:#x} is outside {rkey!r}")
        if rkey._generation != _core.generation():
            raise StaleError(f"{rkey!r} belongs to the parent process")
        return self.pointer(rkey.handle, address)

    def rkey_compare(self, first: RemoteKey, second: RemoteKey) -> int:
        """Order two keys: -1, 0 or 1. Keys that were unpacked from the same bytes are equal."""
        self._md_check(first, RemoteKey)
        self._md_check(second, RemoteKey)
        return (first._data > second._data) - (first._data < second._data)

    def rkey_release(self, rkey: RemoteKey) -> None:
        """Undo `rkey_unpack`."""
        self._md_check(rkey, RemoteKey)
        rkey._close()
