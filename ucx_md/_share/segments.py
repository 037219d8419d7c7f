"""Describing the buffers of an export: the segments around them, and their places in those."""

import bisect
import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import MdAttr, MdFlag, MemoryType, Region, Span
from ucx_md._cache import context
from ucx_md._cache.registration import RegistrationSet
from ucx_md._copy import usage
from ucx_md._cuda import cuda
from ucx_md._domains import discovery, handles
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core
from ucx_md._share import keys
from ucx_md._share.keys import Layout, Segment

# Buffers that lie further apart than this get separate segments. A whole VMM chunk could lie
# between them. The export must not grant access to that chunk, and its allocator may unmap it at
# any time.
_WIDEST_GAP = (2 << 20) - 1


class Segmenter:
    """Groups views into segments, and keeps the registrations and allocations behind those."""

    def __init__(self, registration: core.NativeRegistration | None) -> None:
        self._registration = registration
        self.registrations: list[RegistrationSet] = []
        self.allocations: list[object] = []
        self.written: dict[tuple[MemoryDomain, int], Span] = {}  # where work may be queued

    def group(self, views: Sequence[core.View]) -> tuple[list[Segment], list[int]]:
        """Group the views by the region or allocation around them.

        Return the segments, and for each view the index of its segment.
        """
        segments: list[Segment] = []
        placed = [0] * len(views)
        by_type: dict[MemoryType, list[tuple[int, int, int]]] = collections.defaultdict(list)
        for index, view in enumerate(views):
            if length := view.length:
                by_type[view.mem_type].append((view.address, length, index))
            else:
                placed[index] = len(segments)
                segments.append(Segment(0, 0, view.device, view.mem_type, "", b""))
        for mem_type, ranges in by_type.items():
            ranges.sort()
            find = self._finder([views[index] for _, _, index in ranges], len(by_type) == 1)
            at, count = 0, len(ranges)
            while at < count:
                start, _, index = ranges[at]
                domain, region = find(views[index])
                device, end, limit = views[index].device, start, region.address + region.length
                number = len(segments)
                while at < count:
                    address, length, index = ranges[at]
                    if (reach := address + length) > limit or address - end > _WIDEST_GAP:
                        break
                    placed[index] = number
                    end = reach if reach > end else end
                    at += 1
                span = Span(start, end - start, mem_type=mem_type, device=device)
                data = domain.pack(region.handle, span)
                segments.append(Segment(start, end - start, device, mem_type, domain.name, data))
                # Keep one span for each device, since synchronising waits for the whole device.
                # Keep every host span, because a GPU may be able to write to one and not to
                # another.
                self.written[domain, start if device is None else device] = span
        return segments, placed

    def _finder(
        self, views: list[core.View], only_type: bool
    ) -> Callable[[core.View], tuple[MemoryDomain, Region]]:
        """Return a function that finds the domain and the region that can pack one of `views`.

        The views have one memory type. They are pinned only once one is in no shareable allocation.
        """
        regions: list[Region] = []
        pinned_by: MemoryDomain | None = None
        allocated = handles.shareable()

        def find(view: core.View) -> tuple[MemoryDomain, Region]:
            nonlocal pinned_by
            if memory := allocated.around(view.mem_type, view.address, view.length):
                self.allocations.append(memory)
                return memory._domain, Region(memory.address, memory.length, memory.handle)
            if pinned_by is None:
                pinned_by, registration = self._pin(view, views, only_type)
                regions.extend(sorted(registration.regions(pinned_by), key=_address))
            if region := _around(regions, view):
                return pinned_by, region
            raise UnsupportedError(
                f"cannot export {view.length} bytes at {view.address:#x}: {pinned_by.name} has no "
                "single region that holds them; export smaller pieces"
            )

        return find

    def _pin(
        self, view: core.View, views: list[core.View], only_type: bool
    ) -> tuple[MemoryDomain, Any]:
        """Register the views in a domain that can share them. Return it and the registration."""

        def fits(attr: MdAttr) -> bool:
            needed = MdFlag.REG | MdFlag.RKEY_PTR
            return needed in attr.flags and view.mem_type in attr.reg_mem_types

        registration: Any = self._registration
        chosen = (
            each for each in (registration._domains if registration else ()) if fits(each.attr)
        )
        likely = ("cuda_ipc",) if view.mem_type is MemoryType.CUDA else ("host", "posix")
        domain = next(chosen, None) or discovery.first(fits, likely)
        if domain is None:
            raise _unshareable(view)
        rows = _rows(views) if domain.name == "cuda_ipc" else views
        if registration and only_type and len(rows) == len(views):
            registration._add(domain)
        else:
            registration = context.default().register_many(rows, domains=[domain])
            self.registrations.append(registration)
        return domain, registration


_address = operator.attrgetter("address")


def _rows(views: list[core.View]) -> Sequence[core.View | Span]:
    """Replace each row of neighbours in one VMM reservation by a Span. `views` are in order.

    The cache does not join buffers across chunks, but an importer maps a row of chunks much faster
    as one segment. This stops at the first other memory, so as to cost that memory nothing.
    """
    rows: list[core.View | Span] = []
    at = 0
    while at < len(views) and (limit := cuda.reservation_end(views[at].address)):
        first, end = views[at], views[at].address + views[at].length
        at += 1
        while at < len(views):
            view = views[at]
            reach = view.address + view.length
            if reach > limit or view.address - end > _WIDEST_GAP or view.device != first.device:
                break
            end, at = max(end, reach), at + 1
        length = end - first.address
        rows.append(Span(first.address, length, mem_type=first.mem_type, device=first.device))
    return [*rows, *views[at:]]


def _around(ordered: Sequence[Any], view: core.View) -> Any:
    """Return the range that contains a view, from ranges in address order, or else None."""
    end = view.address + view.length
    index = bisect.bisect_right(ordered, view.address, key=_address)
    while index:
        index -= 1
        if end <= (found := ordered[index]).address + found.length:
            return found
    return None


def _unshareable(view: core.View) -> UnsupportedError:
    if view.mem_type is MemoryType.HOST:
        why = (
            "private host memory (malloc, mmap or cudaHostAlloc), or shared memory that this "
            "process did not allocate; copy it into ucx_md.alloc(nbytes, shared=True), or pass "
            "on the key that it came by"
        )
    elif view.mem_type is MemoryType.CUDA_MANAGED:
        why = (
            "managed memory (cudaMallocManaged), which CUDA cannot share; allocate it with "
            "cudaMalloc, or with ucx_md.alloc(nbytes, mem_type='cuda', shared=True)"
        )
    else:
        why = f"{view.mem_type} memory, which no available domain shares; see `ucx-md info`"
    return UnsupportedError(f"cannot export {view.length} bytes at {view.address:#x}: it is {why}")


def items(
    views: Sequence[core.View], segments: list[Segment], placed: list[int], readonly: bool
) -> tuple[list[Layout], bytes]:
    """Return the distinct layouts of the views, and a key's packed record for each view."""
    known: dict[Layout, int] = {}
    numbers: dict[object, int] = {}  # by traits, which are quicker to read than a layout
    items, pack = [], keys.ITEM.pack
    starts = [segment.address for segment in segments]
    for view, traits, segment in zip(views, map(_traits, views), placed, strict=True):
        if (layout := numbers.get(traits)) is None:
            layout = known.setdefault(_layout(view, readonly), len(known))
            if view.dtype_code >= 0:  # otherwise the traits do not tell the type
                numbers[traits] = layout
        start = starts[segment]
        items.append(pack(segment, layout, start and view.first - start))
    return list(known), b"".join(items)


_traits = operator.attrgetter("shape", "strides", "dtype_code", "dtype_bits", "readonly", "masked")


def _layout(view: core.View, readonly: bool) -> Layout:
    if view.masked:
        usage.warn_of_mask("export", view)
    name, code, bits, _ = view.dtype
    if not bits:
        raise UnsupportedError(
            f"cannot export {view.length} bytes at {view.address:#x}: they are elements of "
            f"type {name}, which a Buffer cannot have; export a uint8 view of them"
        )
    return view.shape, view.strides, (code, bits), readonly or view.readonly
