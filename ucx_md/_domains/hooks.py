"""The plugin contract: what a memory domain supplies. The core calls these; users do not."""

from collections.abc import Sequence
from typing import Any

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import Access, MdAttr, MemInfo, MemoryType, Region, Span


class Hooks:
    """Arguments arrive checked. Any hook may run on any thread, and on several at once."""

    name: str
    """The entry point's name. An instance for one device may extend it: "ib:mlx5_0"."""

    cache_remote: bool = False
    """Whether the cache may share, merge and keep regions that have remote rights."""

    crosses_machines: bool = False
    """Whether `unpack` may be given another machine's key. It must refuse one it cannot map."""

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
        """Say why a type is missing from `reg_mem_types`, and what to do about it."""
        return None

    def shutdown(self) -> None:
        """Free what `__init__` took. Runs once, when the domain is closed and has no handles."""

    def pin(self, span: Span, access: Access) -> object:
        """Pin an aligned span of at most `max_reg` bytes, and return any handle.

        Raise `OutOfMemoryError` to have idle regions evicted and the call repeated.
        """
        raise self._md_lacks("register memory")

    def unpin(self, handle: Any) -> None:
        """Undo a pin. This may run after the unmap, but never in a forked child."""
        raise self._md_lacks("register memory")

    def pin_many(self, requests: Sequence[tuple[Span, Access]]) -> Sequence[object]:
        """Pin several spans, all or none. Define it only if the driver has a batch call."""
        raise self._md_lacks("pin in batches")

    def unpin_many(self, handles: Sequence[Any]) -> None:
        """Undo several pins, in any grouping. Define it only if the driver has a batch call."""
        raise self._md_lacks("unpin in batches")

    def allocate(
        self, length: int, mem_type: MemoryType, device: int | None, alignment: int
    ) -> Region:
        """Return at least `length` bytes that start at a multiple of `alignment`."""
        raise self._md_lacks("allocate memory")

    def free(self, handle: Any) -> None:
        """Undo `allocate`, given its region's handle. Never runs in a forked child."""
        raise self._md_lacks("allocate memory")

    def identify(self, address: int, length: int) -> MemInfo | None:
        """Describe memory of one of `detect_mem_types`; None for any other."""
        raise self._md_lacks("detect memory types")

    def buffer_id(self, address: int) -> int | None:
        """Return a 64-bit number that is new for each allocation, or None if the address has none.

        The cache compares this number to notice that memory was freed and its address reused. That
        lets any domain keep memory of this domain's `detect_mem_types` in the cache.
        """
        return None

    def export_dmabuf(self, info: MemInfo) -> tuple[int, int]:
        """Return a new dma-buf descriptor, and the offset of `info.address` in it."""
        raise self._md_lacks("export dma-buf descriptors")

    def advise(self, handle: Any, span: Span) -> None:
        """Prefetch part of a region."""
        raise self._md_lacks("take advice")

    def pack(self, handle: Any, span: Span) -> bytes:
        """Describe part of a region to a peer. The core adds name, range and checksum.

        `attach` keeps mappings by these bytes, so they must differ once an address is reused.
        """
        raise self._md_lacks("pack keys")

    def unpack(self, data: bytes, span: Span) -> object:
        """Read what `pack` wrote. `span` has the owner's range, and the local device if chosen."""
        raise self._md_lacks("unpack keys")

    def pointer(self, handle: Any, address: int) -> int:
        """Turn an address of the owner's into a local one, given what `unpack` returned."""
        raise self._md_lacks("map a peer's memory")

    def release(self, handle: Any) -> None:
        """Undo `unpack`. Never runs in a forked child."""

    def device_of(self, handle: Any) -> int | None:
        """Name the local device that `unpack` mapped for; None to keep the exporter's ordinal."""
        return None

    def synchronize(self, span: Span) -> None:
        """Wait for all work that is queued on a span's device. `export` calls it."""

    def drain(self, span: Span) -> None:
        """Wait for queued work before attached memory is given back. Runs in the background."""
        self.synchronize(span)

    def cpu_read(self, handle: Any, address: int, into: memoryview) -> None:
        """Read device memory through a CPU mapping. The range lies within the handle's pin."""
        raise self._md_lacks("map memory for the CPU")

    def cpu_write(self, handle: Any, address: int, data: memoryview) -> None:
        """Write device memory through a CPU mapping, and fence."""
        raise self._md_lacks("map memory for the CPU")

    def copy(self, dst: Span, src: Span) -> None:
        """Copy between two of `access_mem_types`, complete on return. Needs `MEMTYPE_COPY`."""
        raise self._md_lacks("copy memory")
