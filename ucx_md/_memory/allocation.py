"""`alloc`: making memory that is aligned, resident and registered, or leaving nothing behind."""

import contextlib
import functools
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ucx_md._base.errors import InvalidParamError, OutOfMemoryError, UnsupportedError
from ucx_md._base.limits import format_size
from ucx_md._base.options import parse_bool, parse_size
from ucx_md._base.ranges import power_of_two
from ucx_md._base.types import CUDA_TYPES, MdAttr, MdFlag, MemoryType, Span, device_index
from ucx_md._cache.context import ContextBase
from ucx_md._cuda import cuda
from ucx_md._domains import discovery
from ucx_md._domains.handles import MemoryHandle
from ucx_md._domains.selection import Domains
from ucx_md._domains.uct import MemoryDomain
from ucx_md._memory.buffer import Buffer
from ucx_md._memory.host_pages import HostPages
from ucx_md._native import core

Progress = Callable[[int, int], object]

# Host memory is pinned in chunks of this size. A single cuMemHostRegister call fails at 512 GiB,
# and blocks other processes' CUDA calls while it runs.
CHUNK_SIZE = 64 << 30
MIN_ALIGNMENT = 256  # what CUDA kernels count on
_TOO_LARGE = 2**63
# The owner of every Span that `alloc` registers. Without an unmap watcher, the cache serves a hit
# only from a region that an open registration with an owner keeps mapped. The real owner, the
# Allocation, would form a reference cycle with its registrations. A placeholder is safe, because
# the Allocation closes those registrations before it frees the memory.
_OWNER = object()


class Allocation:
    """Owns what `alloc` made. Collecting it unpins the memory, and then frees it."""

    def __init__(self, domains: Sequence[MemoryDomain]) -> None:
        self.undo = core.UndoStack()
        self.domains = tuple(domain.name for domain in domains)
        self.seams: list[int] = []  # the addresses at which its pins start
        self.on_export: Callable[[Buffer], None] | None = None  # set by a Pool
        self.shared_with_children = False  # whether a forked child has the very same pages

    def adopt(self, memory: MemoryHandle) -> None:
        """Take over memory that a domain allocated, to free it after every later step is undone.

        Keeping the handle alive also lets `export` find the memory by its address.
        """
        self._memory = memory
        self.undo.push(memory._undo.close)

    def evict_before_free(self, address: int, length: int) -> None:
        """Arrange that the cache's idle regions in a range are unpinned before it is freed."""
        self.undo.push(functools.partial(core.evict, address, address + length))


class AllocOptions(NamedTuple):
    """The options of `alloc` and `Pool`, as they were given."""

    mem_type: MemoryType | str
    device: int | None
    alignment: int | str | None
    shared: bool
    domains: Domains | None
    huge_pages: bool | None
    numa_node: int | None
    inherit: bool
    chunk_size: int | str | None
    progress: Progress | None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "AllocOptions":
        """Pick the options out of the `locals()` of a function that takes them all by name."""
        return cls._make(map(arguments.__getitem__, cls._fields))


def checked_size(name: str, value: object) -> int:
    size = parse_size(name, value)
    if size >= _TOO_LARGE:
        raise InvalidParamError(f"{name}={value!r}: a size must be under 2**63 bytes")
    return size


def checked_alignment(value: object) -> int:
    return 1 if value is None else power_of_two("alignment", checked_size("alignment", value))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Request:
    """The checked arguments of `alloc` or `Pool`. Making one takes no memory."""

    def __init__(self, context: ContextBase, options: AllocOptions) -> None:
        context._check_open()
        self._context, self._options = context, options
        self._mem_type = MemoryType(options.mem_type)
        self._host = self._mem_type is MemoryType.HOST
        self._device = None if options.device is None else device_index(options.device)
        self._shared = parse_bool("shared", options.shared)
        self._inherit = parse_bool("inherit", options.inherit)
        self._progress = progress = options.progress
        asked, chunk_size = checked_alignment(options.alignment), options.chunk_size
        chunk = CHUNK_SIZE if chunk_size is None else checked_size("chunk_size", chunk_size)
        if not chunk:
            raise InvalidParamError("chunk_size must be above 0")
        if progress is not None and not callable(progress):
            raise InvalidParamError(f"progress must be a function of (done, total): {progress!r}")
        huge = options.huge_pages is not None and parse_bool("huge_pages", options.huge_pages)
        if not self._host and (huge or options.numa_node is not None or chunk_size is not None):
            raise InvalidParamError(
                f"huge_pages, numa_node and chunk_size are for host memory, not {self._mem_type}"
            )
        if self._mem_type in CUDA_TYPES:
            cuda.driver()  # without a driver, raise that reason rather than a domain's
        self._domains = self._choose(options.domains)
        # Domains round a pin outwards to their alignment. So the allocation's address and length
        # are multiples of the largest alignment, which keeps every pin inside it.
        self._granule = max((each.attr.reg_alignment for each in self._domains), default=1)
        self.alignment = max(asked, self._granule, MIN_ALIGNMENT)
        self._chunk = round_up(chunk, max(self.alignment, mmap.PAGESIZE))

    def _choose(self, named: Domains | None) -> list[MemoryDomain]:
        domains = list(self._context._resolve(named, self._mem_type))
        if self._shared and self._host and named is None and self._context._domains is None:
            # By default, pin shared host memory only for CUDA. Without a GPU the default domain
            # uses mlock, whose small limit would make most shared allocations fail.
            domains = [each for each in domains if _serves_cuda(each)]
        for domain in domains:
            domain._md_require(MdFlag.REG, "register memory")
            if self._mem_type not in domain.attr.reg_mem_types:
                raise domain._md_lacks(f"register {self._mem_type} memory")
        return domains

    def _source(self) -> MemoryDomain:
        """Return the domain to allocate in, preferring those that will register the memory."""

        def fits(attr: MdAttr, shareable: bool) -> bool:
            return (
                MdFlag.ALLOC in attr.flags
                and self._mem_type in attr.alloc_mem_types
                and (MdFlag.RKEY_PTR in attr.flags) == shareable
            )

        # Shareable memory also serves a private request, where a plugin offers no other kind.
        for shareable in (True,) if self._shared else (False, True):
            wanted = functools.partial(fits, shareable=shareable)
            source = next((each for each in self._domains if wanted(each.attr)), None)
            if source := source or discovery.first(wanted):
                return source
        raise UnsupportedError(
            f"no available domain allocates {'shared ' * self._shared}{self._mem_type} memory; "
            "`ucx-md info` lists what each one allocates"
        )

    def fulfil(self, caller: str, nbytes: int) -> Buffer:
        """Allocate and register the memory. A failure, or Ctrl-C, leaves nothing behind."""
        allocation, address = Allocation(self._domains), 0
        device = None if self._host else self._device
        try:
            if nbytes and self._host:
                operation = f"{caller} of {format_size(nbytes)}"
                address = self._host_memory(allocation, operation, nbytes)
            elif nbytes:
                address, device = self._device_memory(allocation, nbytes)
            elif self._mem_type in CUDA_TYPES:
                with cuda.context(device) as ordinal:
                    device = ordinal
            return Buffer._wrap(
                allocation, address, nbytes, self._mem_type, device, inherit=self._inherit
            )
        except BaseException as error:
            allocation.undo.close()
            if isinstance(error, OutOfMemoryError) and error.limit == "memlock":
                error.args = (f"{error}; or pass domains=() to {caller} for unpinned memory",)
            raise

    def _device_memory(self, allocation: Allocation, nbytes: int) -> tuple[int, int | None]:
        length = round_up(nbytes, self._granule)
        memory = self._source()._md_allocate(length, self._mem_type, self._device, self.alignment)
        allocation.adopt(memory)
        address, device = memory.address, memory._span.device
        allocation.evict_before_free(address, length)
        self._register(allocation, address, length, device, self._domains)
        if self._progress is not None:
            self._progress(nbytes, nbytes)
        return address, device

    def _host_memory(self, allocation: Allocation, operation: str, nbytes: int) -> int:
        length = round_up(nbytes, max(self._granule, mmap.PAGESIZE))
        huge_pages, numa_node = self._options.huge_pages, self._options.numa_node
        pages = HostPages(operation, length, self._shared, huge_pages, numa_node)
        with self._gpu():
            if self._device is not None or any(map(_serves_cuda, self._domains)):
                pages.prefer_gpu()
        alignment = max(self.alignment, pages.alignment)
        if self._shared:
            memory = self._source()._md_allocate(length, MemoryType.HOST, None, alignment)
            allocation.adopt(memory)
            allocation.shared_with_children = self._inherit
            address = memory.address
        else:
            address = pages.map(alignment, allocation.undo)
        allocation.evict_before_free(address, length)
        if not self._inherit:
            pages.withhold(address, allocation.undo)
        pages.advise(address)

        in_chunks = [each for each in self._domains if each.attr.exclusive]
        whole = [each for each in self._domains if not each.attr.exclusive]
        for start in range(0, length, self._chunk):
            end = min(start + self._chunk, length)
            pages.prefault(address, start, end)
            with self._gpu():
                self._register(allocation, address + start, end - start, None, in_chunks)
                if end == length:
                    pages.verify(address)
                    self._register(allocation, address, length, None, whole)
            if self._progress is not None:
                self._progress(min(end, nbytes), nbytes)
        return address

    def _gpu(self) -> contextlib.AbstractContextManager[object]:
        """Enter the context of the GPU that host memory is meant for, if one was named.

        Otherwise pinning could create a context on a GPU that the program does not use.
        """
        return contextlib.nullcontext() if self._device is None else cuda.context(self._device)

    def _register(
        self,
        allocation: Allocation,
        address: int,
        length: int,
        device: int | None,
        domains: list[MemoryDomain],
    ) -> None:
        if domains:
            span = Span(address, length, owner=_OWNER, mem_type=self._mem_type, device=device)
            registration = self._context.register(span, domains=domains)
            allocation.undo.push(registration.close)
            starts = {each.address for domain in domains for each in registration.regions(domain)}
            allocation.seams = sorted(starts.union(allocation.seams))


def _serves_cuda(domain: MemoryDomain) -> bool:
    return MemoryType.CUDA in domain.attr.reg_mem_types


def alloc(context: ContextBase, nbytes: int | str, options: AllocOptions) -> Buffer:
    """Implement `ucx_md.alloc` and `Context.alloc`."""
    size = checked_size("nbytes", nbytes)
    return Request(context, options).fulfil("alloc", size)
