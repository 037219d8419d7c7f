"""Host pages for `alloc`: mapped, put on huge pages and a NUMA node, and faulted in."""

import errno
import functools
import mmap
import os
import warnings

from ucx_md._base import limits, resources
from ucx_md._base.errors import DriverError, InvalidParamError, UnsupportedError
from ucx_md._base.options import parse_bool, resolve
from ucx_md._base.ranges import unsigned
from ucx_md._memory import placement
from ucx_md._native import core
from ucx_md._native.api import ffi, lib

_ONE_THREAD = 16 << 20  # fewer bytes than this are not worth a second thread
_SLICE = 256 << 20  # the bytes a thread faults in between checks of the limits and of Ctrl-C


class HostPages:
    """How to lay out one allocation's pages. Making one checks the options and the limits."""

    def __init__(
        self,
        operation: str,
        length: int,
        shared: bool,
        huge_pages: bool | None,
        numa_node: int | None,
    ) -> None:
        self._operation = operation
        self._length = length
        self._huge = resolve("huge_pages", huge_pages, parse_bool, None)
        huge_size = placement.huge_page_size(shared)
        if self._huge and not huge_size:
            warnings.warn(
                f"{operation} cannot use huge pages: /sys/kernel/mm/transparent_hugepage/"
                f"{'shmem_enabled must be advise' if shared else 'enabled must be madvise'} "
                "or always",
                RuntimeWarning,
                stacklevel=2,
            )
        self.alignment = mmap.PAGESIZE
        if self._huge is not False and 0 < huge_size <= length:
            self.alignment = huge_size
        collapse = shared and self.alignment > mmap.PAGESIZE and placement.must_collapse_shared()
        self._collapse_size = huge_size if collapse else 0

        nodes = placement.nodes()
        if numa_node is not None and unsigned("numa_node", numa_node) not in nodes:
            raise InvalidParamError(f"numa_node={numa_node}: the nodes are {sorted(nodes)}")
        self._choices = nodes if len(nodes) > 1 else set()
        self._node = numa_node if self._choices else None
        self._strict = self._node is not None
        self._cpus: set[int] = set()
        core.retry_after_eviction(self._check_room, operation, length)

    def _check_room(self, operation: str, nbytes: int) -> None:
        limits.check_ram(operation, nbytes)
        room = placement.node_room(self._node) if self._strict and self._node is not None else None
        if room and nbytes > room.available:
            raise limits.exceeded(f"{operation} on NUMA node {self._node}", "ram", nbytes, *room)

    def _check(self, call: str, error: int) -> None:
        if error in (errno.ENOMEM, errno.EFAULT, errno.EAGAIN):
            if used_up := limits.mappings_exceeded(self._operation):
                raise used_up
            operation = (
                f"{self._operation} (the kernel refused {call}: see ulimit -v and -d, and "
                "vm.overcommit_memory)"
            )
            available, total = resources.ram_room() or (None, None)
            raise limits.exceeded(operation, "ram", self._length, available, total)
        if error:
            raise DriverError(f"{self._operation}: {call}: {os.strerror(error)}", code=error)

    def map(self, alignment: int, undo: core.UndoStack) -> int:
        """Map private pages and return their address."""
        found, length = ffi.new("uintptr_t *"), self._length
        undo.push(functools.partial(lib.md_pages_unmap, found, length))
        self._check("mmap", lib.md_pages_map(length, alignment, found))
        return int(found[0])

    def withhold(self, address: int, undo: core.UndoStack) -> None:
        """Leave the pages out of forked children."""
        undo.push(functools.partial(lib.md_pages_forget, address))
        self._check("madvise", lib.md_pages_withhold(address, self._length))

    def prefer_gpu(self) -> None:
        """Prefer the NUMA node of the GPU in use while it has room, unless the user chose one."""
        if self._choices and not self._strict:
            node = placement.gpu_node()
            self._node = node if node in self._choices else None

    def advise(self, address: int) -> None:
        """Tell the kernel where to put the pages, before any is touched."""
        if self._huge is False or self.alignment > mmap.PAGESIZE:
            # The result is ignored. The call fails only if the kernel has no huge pages, and
            # `Buffer.huge_page_bytes` then shows that.
            lib.md_pages_huge(address, self._length, self._huge is not False)
        if self._node is not None and lib.md_pages_place(
            address, self._length, self._node, self._strict
        ):
            # Containers often deny mbind. The kernel then puts a page on the node of the CPU that
            # first touches it, so `prefault` will run on that node's CPUs.
            self._cpus = placement.node_cpus(self._node)

    def prefault(self, address: int, start: int, end: int) -> None:
        """Fault in the pages from offset `start` to `end`. The earlier pages must be resident."""
        if self._collapse_size:
            # Take all pages at once. The first pin has the mapping watched, after which the kernel
            # no longer collapses any part of it.
            if start:
                return
            end = self._length
        undo = core.UndoStack()
        try:
            if self._cpus:
                # The threads that fault the pages in inherit this thread's CPUs.
                undo.push(functools.partial(os.sched_setaffinity, 0, os.sched_getaffinity(0)))
                os.sched_setaffinity(0, self._cpus)
            threads = resources.usable_cpus() if end - start >= _ONE_THREAD else 1
            for offset in range(start, end, threads * _SLICE):
                if offset:  # other processes may have used up the free RAM since the last check
                    self._check_room(f"the rest of {self._operation}", self._length - offset)
                length = min(threads * _SLICE, end - offset)
                failed = lib.md_pages_prefault(
                    address + offset, length, self._collapse_size, threads
                )
                self._check("a page", failed)
        finally:
            undo.close()

    def verify(self, address: int) -> None:
        """Raise if the pages are not on the node that the user chose; warn if they are not huge."""
        if self._huge and self.alignment > mmap.PAGESIZE:
            possible = self._length - self._length % self.alignment
            got = placement.huge_page_bytes(address, self._length)
            if 2 * got < possible:
                old = "; before Linux 6.1, also set shmem_enabled to advise"
                warnings.warn(
                    f"{self._operation} got only {limits.format_size(got)} of huge pages: the "
                    "kernel has no huge page free, or they are disabled for this process; allocate "
                    "earlier, or write 1 to /proc/sys/vm/compact_memory"
                    + (old if self._collapse_size else ""),
                    RuntimeWarning,
                    stacklevel=2,
                )
        if self._strict and placement.node_of(address, self._length) != self._node:
            raise UnsupportedError(
                f"{self._operation} could not put its pages on NUMA node {self._node}: allow "
                "mbind (Docker: --cap-add SYS_NICE) and that node (cpuset), or omit numa_node"
            )
