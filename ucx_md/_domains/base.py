"""The base of every domain: its attributes, its lifetime, and allocating in it."""

import contextlib
import functools
import operator
import weakref
from typing import NoReturn, Self

from ucx_md._base import limits
from ucx_md._base.errors import InvalidParamError, NoDeviceError
from ucx_md._base.per_process import PerProcess
from ucx_md._base.types import TYPE_CODES, MdAttr, MdFlag, MemoryType, Span
from ucx_md._cuda import cuda
from ucx_md._domains.handles import MemoryHandle, shareable
from ucx_md._domains.hooks import Hooks
from ucx_md._native import core

detectors: PerProcess[dict[int, "weakref.ref[DomainBase]"]] = PerProcess(dict)
"""The domain instances that detect some memory type, by `id()`."""

_handle = operator.attrgetter("handle")


class DomainBase(Hooks, core.Domain):
    @property
    def attr(self) -> MdAttr:
        """What the domain can do, as an `MdAttr`."""
        # This is no cached_property, because on Python 3.11 that takes a lock, which a forked child
        # could inherit in the locked state.
        known = self.__dict__
        attr: MdAttr = known.get("_md_attr") or known.setdefault("_md_attr", self._md_read_attr())
        return attr

    def _md_read_attr(self) -> MdAttr:
        attr = self.describe()
        if not isinstance(attr, MdAttr):
            raise TypeError(f"{type(self).__name__}.describe() must return an MdAttr: {attr!r}")
        registers = attr.reg_mem_types if MdFlag.REG in attr.flags else frozenset()
        exclusive = [each for each in registers if attr.exclusive and self._md_needs_pin(each)]
        self._md_configure(
            self.name,
            sum(1 << TYPE_CODES[each] for each in registers),
            sum(1 << TYPE_CODES[each] for each in attr.cache_mem_types),
            attr.reg_alignment,
            attr.max_reg & -attr.reg_alignment,
            sum(1 << TYPE_CODES[each] for each in exclusive),
            self.cache_remote,
            # A domain such as nixl packs no keys, as its library hands them to peers by itself.
            MdFlag.NEED_RKEY in attr.flags or self.cache_remote,
            self._md_defines("pin_many"),
            self._md_defines("unpin_many"),
        )
        if attr.detect_mem_types:
            key, forget = id(self), detectors().pop
            detectors()[key] = weakref.ref(self, functools.partial(forget, key))
        return attr

    def _md_needs_pin(self, mem_type: MemoryType) -> bool:
        """Whether the driver pins this type. If not, regions may overlap despite `exclusive`."""
        return True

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

    def _md_keep_open(self, undo: core.UndoStack) -> None:
        """Keep the domain's `shutdown` from running until `undo` is closed."""
        undo.call(self._md_retain, undo=core.Domain._md_release)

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
        with memh._undo as undo:
            self._md_keep_open(undo)
            request = length, mem_type, device, alignment
            region = undo.call(
                core.retry_after_eviction, self.allocate, *request, undo=self.free, key=_handle
            )
            memh.handle = region.handle
            if device is None and mem_type in self.attr.detect_mem_types:
                info = self.identify(region.address, region.length)
                device = info.device if info else None
            elif device is None and mem_type is MemoryType.CUDA:
                info = cuda.identify(region.address, region.length)
                device = info.device if info else None
            memh._place(Span(region.address, region.length, mem_type=mem_type, device=device))
            if MdFlag.RKEY_PTR in self.attr.flags and mem_type not in self.attr.reg_mem_types:
                shareable().add(memh)
        return memh

    def _md_refuse_size(self, length: int, mem_type: MemoryType, device: int | None) -> NoReturn:
        """Raise for a request above `max_alloc`.

        If the request also exceeds the machine's memory, the error names that limit instead,
        because trying another domain would not help.
        """
        operation = f"allocating {mem_type} memory in {self.name}"
        if mem_type is MemoryType.HOST:
            limits.check_ram(operation, length)
        elif mem_type is MemoryType.CUDA:
            with contextlib.suppress(NoDeviceError):
                error = cuda.out_of_memory(operation, length, device)
                if length > (error.available or 0):
                    raise error
        raise limits.exceeded(operation, "max_alloc", length, None, self.attr.max_alloc)
