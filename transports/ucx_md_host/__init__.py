"""The `host` domain: pages locked in RAM with mlock."""

import mmap

from ucx_md import Access, MdAttr, MdFlag, MemoryDomain, MemoryType, Span, UndoStack, options
from ucx_md_host import _locks

__all__ = ["HostDomain"]


class HostDomain(MemoryDomain):
    """Locks host pages. It needs no hardware.

    Idle regions are kept only with `keep_idle`, because a lock makes the program's own
    `madvise(MADV_DONTNEED)` fail, and its `mremap` too where the lock splits a mapping.
    """

    name = "host"
    _md_host_pin = "mlock"  # tells the core what its host pins do

    def __init__(self, *, keep_idle: bool | str | None = None) -> None:
        self._keep_idle = options.resolve(
            "keep_idle", keep_idle, options.parse_bool, False, domain=self.name
        )

    def describe(self) -> MdAttr:
        host = frozenset({MemoryType.HOST})
        return MdAttr(
            flags=MdFlag.REG,
            reg_mem_types=host,
            access_mem_types=host,
            cache_mem_types=host if self._keep_idle else frozenset(),
            reg_alignment=mmap.PAGESIZE,
        )

    def pin(self, span: Span, access: Access) -> UndoStack:
        undo = UndoStack()
        try:
            _locks.acquire(undo, span.address, span.address + span.length, Access.WRITE in access)
        except BaseException:
            undo.close()
            raise
        return undo

    def unpin(self, handle: UndoStack) -> None:
        handle.close()
