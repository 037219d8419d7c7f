"""The `host` domain: pages locked in RAM with mlock."""

import mmap

from ucx_md import Access, MdAttr, MdFlag, MemoryDomain, MemoryType, Span, UndoStack, options
from ucx_md_host import _locks

__all__ = ["HostDomain"]


class HostDomain(MemoryDomain):
    """Locks host pages with `mlock`. It needs no hardware.

    Idle regions are kept only with `keep_idle`, because a lock makes the program's own
    `madvise(MADV_DONTNEED)` fail, and its `mremap` too where the lock splits a mapping.

    Locks are counted for each page, so overlapping registrations close in any order. Pages that
    someone else had locked stay locked. Locking a part of a mapping splits it, so very many
    separate locks run into `vm.max_map_count`. Before Linux 6.11, a lock costs time for each of its
    pages, even those that are locked already.

    With `access=Access.READ`, the pages of a private file mapping, such as the tensors of
    `safetensors.torch.load_file`, stay those of the page cache. With `WRITE`, or before Linux 5.14,
    locking copies them into anonymous memory.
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
