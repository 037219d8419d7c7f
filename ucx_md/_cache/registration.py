"""Registrations as users see them. md/py/cache/registration.c has their life cycle."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ucx_md._base.errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._base.log import warn_of_usage
from ucx_md._base.ranges import unsigned
from ucx_md._base.types import MEMORY_TYPES, Access, MemoryType, Region, Span
from ucx_md._domains import discovery
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import callbacks, core
from ucx_md._native.api import ffi

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CPU_TYPES = MemoryType.HOST, MemoryType.CUDA_MANAGED


def warn_of_no_remote_key(registration: "_RegistrationBase") -> None:
    warn_of_usage(
        f"remote rights have no effect in {', '.join(registration.domains)}: no remote key comes "
        'from there. Add a domain that gives one, as in domains=["ib"], or leave the REMOTE '
        "flags out of access"
    )


class _RegistrationBase(core.NativeRegistration):
    __slots__ = ()
    _domains: tuple[MemoryDomain, ...]

    @property
    def domains(self) -> tuple[str, ...]:
        """The names of the domains that it was registered in."""
        return tuple(dict.fromkeys(domain.name for domain in self._domains))

    def _find(self, domain: str | core.Domain) -> MemoryDomain:
        name = discovery.canonical(domain) if isinstance(domain, str) else None
        for each in self._domains:
            if each is domain or name in (each.name, each.name.partition(":")[0]):
                return each
        raise InvalidParamError(
            f"this is not registered in {domain!r}, but in: {', '.join(self.domains) or 'none'}"
        )

    def export(self) -> bytes:
        """Return a key for `attach`, or for a set `attach_many`, in another process.

        It first waits for the work that is queued on the buffers' GPUs. An exported registration is
        not collected: it stays open until `close()` or `ucx_md.unexport(key)`.
        """
        return callbacks.table.export(self)

    def _add(self, domain: MemoryDomain) -> None:
        if not any(each is domain for each in self._domains):
            self._context._add_domains(self, domain)

    def _check(self) -> None:
        if not self.valid:
            self._check_state()

    def _check_state(self) -> None:
        state = self._state
        if state == "closed":
            raise InvalidParamError("the registration is closed")
        if state == "inherited":
            raise StaleError("the registration belongs to the parent process; register again here")
        if state == "stale":
            raise StaleError(
                "the registered memory was unmapped, freed or moved; "
                "close this registration and register the buffer again"
            )


class Registration(_RegistrationBase):
    """One buffer, which `register` pinned. It is kept alive until this is closed or collected."""

    __slots__ = ()

    @property
    def address(self) -> int:
        """The buffer's lowest byte, however the domains have aligned it."""
        return self._address

    @property
    def length(self) -> int:
        """The bytes from the buffer's lowest to its highest."""
        return self._length

    @property
    def mem_type(self) -> MemoryType:
        """The buffer's `MemoryType`."""
        return MEMORY_TYPES[self._type_code]

    @property
    def device(self) -> int | None:
        """The ordinal of the buffer's device; None for host memory."""
        return None if self._device < 0 else self._device

    def read(self, offset: int, nbytes: int) -> bytes:
        """Return `nbytes` from `offset` past `address`, read by the CPU on no stream.

        It reaches host and managed memory, and device memory that `gdr_copy` or a plugin maps.
        """
        nbytes = unsigned("nbytes", nbytes)
        view, address = self._check_range("read", offset, nbytes)
        if view.mem_type in _CPU_TYPES:
            return bytes(ffi.buffer(ffi.cast("char *", address), nbytes))
        data = memoryview(bytearray(nbytes))
        for domain, handle, start, part in self._mappings("read", address, nbytes):
            domain.cpu_read(handle, start, data[part])
        return data.tobytes()

    def write(self, offset: int, data: "ReadableBuffer") -> None:
        """Write `data`, a contiguous host buffer, at `offset`, in the way that `read` reads."""
        source = core.inspect(data)
        if source.mem_type not in _CPU_TYPES or not source.contiguous:
            raise InvalidParamError("write() takes contiguous host memory; use ucx_md.copy()")
        view, address = self._check_range("write", offset, source.length)
        if view.readonly or (self._access and not self._access & Access.WRITE.value):
            raise InvalidParamError("cannot write: the buffer or its registration is read-only")
        view.check_writable("write")
        pointer = ffi.cast("char *", source.address)
        if view.mem_type in _CPU_TYPES:
            ffi.memmove(ffi.cast("char *", address), pointer, source.length)
            return
        whole = memoryview(ffi.buffer(pointer, source.length))
        for domain, handle, start, part in self._mappings("write", address, source.length):
            domain.cpu_write(handle, start, whole[part])

    def _check_range(self, verb: str, offset: int, nbytes: int) -> tuple[core.View, int]:
        """Check a range, and return the buffer's view and the range's address.

        The caller keeps the view, so that the memory stays mapped if another thread closes this.
        """
        offset, views = unsigned("offset", offset), self._views
        self._check()
        if offset + nbytes > self._length:
            raise InvalidParamError(
                f"cannot {verb} {nbytes} bytes at offset {offset}: {self._length} are registered"
            )
        return views[0], self._address + offset

    def _mappings(
        self, verb: str, address: int, nbytes: int
    ) -> Iterator[tuple[MemoryDomain, Any, int, slice]]:
        """Cut a range where its pins meet, for a domain that maps device memory for the CPU.

        Yield the domain, the pin's handle, the piece's address, and the piece's slice of the range.
        """
        if not nbytes:
            return
        domain = next((each for each in self._domains if each._md_defines(f"cpu_{verb}")), None)
        if domain is None:
            raise UnsupportedError(
                f"the CPU cannot {verb} {self.mem_type} memory through "
                f"{', '.join(self.domains) or 'no domain'}; register it in gdr_copy, "
                "or use ucx_md.copy()"
            )
        done = 0
        for start, length, handle in sorted(self._regions(domain), key=lambda each: each[0]):
            until = min(start + length - address, nbytes)
            if start <= address + done and until > done:
                yield domain, handle, address + done, slice(done, until)
                done = until
        if done < nbytes:
            self._check()

    def __repr__(self) -> str:
        return (
            f"<Registration of {self._length} bytes of {self.mem_type} memory at "
            f"{self._address:#x} in {', '.join(self.domains) or 'no domain'}: {self._state}>"
        )


class RegistrationSet(_RegistrationBase):
    """The buffers that `register_many` pinned, with as few regions as will do.

    `len()` counts the buffers.
    """

    __slots__ = ()

    def regions(self, domain: str | core.Domain, buffer: object = None) -> tuple[Region, ...]:
        """Return each `Region` that `domain`, a name or an instance, pinned, in address order.

        With `buffer`, a member of the set or a part of one, return only those that cover it, and so
        its remote key. That checks the one member alone, so its cost does not grow with the set.
        Other bytes raise `InvalidParamError`.
        """
        if buffer is None:
            return super().regions(domain)
        view = core.inspect(buffer)
        found = self._member_regions(domain, view)
        if found is None:
            raise InvalidParamError(
                f"cannot list the regions of {view.length} bytes at {view.address:#x}: they are "
                f"not among this set's buffers in {self._find(domain).name}; pass a buffer that "
                "register_many was given, or a part of one"
            )
        return found

    @property
    def ranges(self) -> tuple[Span, ...]:
        """The buffers' own bytes as Spans in address order, merged where they touch or overlap."""
        merged: list[tuple[MemoryType, int | None, int, int]] = []
        for view in sorted(self._views, key=lambda each: (each.mem_type, each.address)):
            start, end = view.address, view.address + view.length
            if merged and merged[-1][:2] == (view.mem_type, view.device) and start <= merged[-1][3]:
                *_, start, last_end = merged.pop()
                end = max(end, last_end)
            if end > start:
                merged.append((view.mem_type, view.device, start, end))
        return tuple(
            Span(start, end - start, mem_type=mem_type, device=device)
            for mem_type, device, start, end in merged
        )

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        where = ", ".join(self.domains) or "no domain"
        return f"<RegistrationSet of {len(self)} buffers in {where}: {self._state}>"
