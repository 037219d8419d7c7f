"""The plugin contract: what a memory domain supplies. The core calls these; users do not."""

from collections.abc import Sequence
from typing import Any

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import Access, MdAttr, MemInfo, MemoryType, Region, Span


class Hooks:
    """Arguments arrive checked. Any hook may run on any thread, and on several at once."""

    # The docstring of MemoryDomain describes these three.
    name: str
    cache_remote: bool = False
    crosses_machines: bool = False

    def _md_lacks(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the {self.name} domain does not {what}")

    @classmethod
    def instances(cls) -> Sequence[str]:
        """Name the devices. "name:device" opens the class with the option `device`."""
        return ()

    def describe(self) -> MdAttr:
        """Say what the domain can do. The core calls this once, and offers the result as `attr`."""
        raise NotImplementedError(f"{type(self).__name__} must define describe()")

    def explain(self, mem_type: MemoryType) -> str | None:
        """Say why `mem_type` is missing from `reg_mem_types`, and what to do about it."""
        return None

    def shutdown(self) -> None:
        """Free what `__init__` took. Runs once, when the domain is closed and has no handles."""

    def pin(self, span: Span, access: Access) -> object:
        """Pin `span` with at least the rights in `access`, and return any handle. Needs `REG`.

        The span is aligned, is at most `max_reg` long, and has `mem_type` and `device` set. Ignore
        rights that mean nothing to the driver. Raise `OutOfMemoryError` to have idle regions
        evicted and the call repeated.
        """
        raise self._md_lacks("register memory")

    def unpin(self, handle: Any) -> None:
        """Undo the pin with this `handle`.

        This may run after the unmap, but never in a forked child.
        """
        raise self._md_lacks("register memory")

    def pin_many(self, requests: Sequence[tuple[Span, Access]]) -> Sequence[object]:
        """Pin all the spans in `requests`, each with its rights, or none. Return handles in order.

        Define it only if the driver has a batch call.
        """
        raise self._md_lacks("pin in batches")

    def unpin_many(self, handles: Sequence[Any]) -> None:
        """Undo the pins with these `handles`, in any grouping. Define it only for a batch call."""
        raise self._md_lacks("unpin in batches")

    def allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> Region:
        """Return a `Region` of at least `length` bytes of `mem_type`, on `device` if given.

        It must start at a multiple of `alignment`. Needs `ALLOC` and `alloc_mem_types`.
        """
        raise self._md_lacks("allocate memory")

    def free(self, handle: Any) -> None:
        """Undo `allocate`, given its region's `handle`. Never runs in a forked child."""
        raise self._md_lacks("allocate memory")

    def identify(self, address: int, length: int) -> MemInfo | None:
        """Describe `length` bytes at `address` if they are of `detect_mem_types`; else None."""
        raise self._md_lacks("detect memory types")

    def buffer_id(self, address: int) -> int | None:
        """Return a 64-bit number that is new for each allocation, or None if `address` has none.

        The cache compares this number to notice that memory was freed and its address reused. That
        lets any domain keep memory of this domain's `detect_mem_types` in the cache.
        """
        return None

    def export_dmabuf(self, info: MemInfo) -> tuple[int, int]:
        """Return a new dma-buf descriptor for the range in `info`, and that range's offset in it.

        Needs `dmabuf_mem_types`.
        """
        raise self._md_lacks("export dma-buf descriptors")

    def advise(self, handle: Any, span: Span) -> None:
        """Prefetch `span`, a part of the region with this `handle`. Needs `ADVISE`."""
        raise self._md_lacks("take advice")

    def pack(self, handle: Any, span: Span) -> bytes:
        """Describe `span`, a part of the region with this `handle`, to a peer. Needs `NEED_RKEY`.

        `rkey_packed_size` is the result's length. The core adds name, range, version and checksum.
        `attach` keeps mappings by these bytes, so they must differ once an address is reused.
        """
        raise self._md_lacks("pack keys")

    def unpack(self, data: bytes, span: Span) -> object:
        """Read the `data` that `pack` wrote, and return any handle.

        `span` has the owner's range, and the local device if one was chosen.
        """
        raise self._md_lacks("unpack keys")

    def pointer(self, handle: Any, address: int) -> int:
        """Turn the owner's `address` into a local one, by `unpack`'s `handle`. Needs `RKEY_PTR`."""
        raise self._md_lacks("map a peer's memory")

    def release(self, handle: Any) -> None:
        """Undo the `unpack` that returned `handle`. Never runs in a forked child."""

    def device_of(self, handle: Any) -> int | None:
        """Name the local device for which `unpack` mapped `handle`; None keeps the exporter's."""
        return None

    def synchronize(self, span: Span) -> None:
        """Wait for all work that is queued on the device of `span`. `export` calls it."""

    def drain(self, span: Span) -> None:
        """Wait, in the background, for queued work before the attached `span` is given back.

        The default calls `synchronize`.
        """
        self.synchronize(span)

    def cpu_read(self, handle: Any, address: int, into: memoryview) -> None:
        """Fill `into` from the device's `address`, which lies in the pin with this `handle`.

        `Registration.read` calls it.
        """
        raise self._md_lacks("map memory for the CPU")

    def cpu_write(self, handle: Any, address: int, data: memoryview) -> None:
        """Write `data` to the device's `address`, in the pin with this `handle`, and fence."""
        raise self._md_lacks("map memory for the CPU")

    def copy(self, dst: Span, src: Span) -> None:
        """Copy `src` to `dst`, both of `access_mem_types`, and return when that is complete.

        Needs `MEMTYPE_COPY`.
        """
        raise self._md_lacks("copy memory")
