"""Which domains could register a buffer. Nothing is pinned to find out.

The checks follow those of md/py/cache/extents.c and acquire.c, and
tests/domains/test_eligibility.py holds them to what `register` does.
"""

from dataclasses import replace

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.ranges import SIZE_MAX
from ucx_md._base.types import Access, DomainInfo, MdFlag, MemoryType, RegionInfo, Span
from ucx_md._cache import context, host_pins, refusals
from ucx_md._domains import detection, discovery
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core

_UNASKED_LIMIT = 1 << 30  # the most of a base array that is pinned for a small view of it
_REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


def domains(buffer: object = None, *, access: Access | None = None) -> list[DomainInfo]:
    """List every installed domain as a `DomainInfo`. A broken plugin is listed, and never raises.

    With `buffer`, `available` tells whether `register(buffer, domains=name, access=access)` could
    work now, and `reason` why not; `access` is as for `register`. Nothing is pinned, evicted or
    reserved, so the answer can be out of date a moment later. The call lists the plugins and reads
    `/proc`, so ask once, not before every `register`. It checks:

    - in every domain, the memory type, and writing to a read-only buffer;
    - in an exclusive domain, an open registration with fewer rights, and a base array that is too
      large to pin unasked;
    - in `host`, `cuda_copy` and `ib`, pages that are unmapped, inaccessible or past the end of
      their file, and RAM for those not yet in it;
    - in `host` and `ib`, the locked-memory limit, less what idle regions would give back;
    - in `cuda_copy` and `ib`, writing to a read-only mapping, or (from Linux 6.5) to a shared
      mapping of a disk file;
    - in `ib` before Linux 6.2, any use of a shared mapping that is read-only;
    - in `cuda_copy`, that GPU memory lies in one live allocation;
    - in `gdr_copy`, that the memory is capable of GPUDirect RDMA, a page that dma-buf cannot
      export, and BAR1 space where NVML loads.

    A third party's domain gets only the first two checks. Its "no" can be relied on, but its `pin`
    may still refuse after a "yes". A built-in domain's "yes" leaves out what only trying shows,
    such as a NIC with no room for another region, or one that refuses this GPU's memory. Only the
    default context's regions count. A domain that needs options in order to open, such as `nixl`,
    is listed as unavailable.
    """
    if access is not None and not (isinstance(access, Access) and access):
        raise InvalidParamError(f"access={access!r}: use one or more ucx_md.Access flags, or None")
    if buffer is None and access is not None:
        raise InvalidParamError(f"access={access!r} is about a buffer: pass one, or leave it out")
    listed = detection.domains()
    if buffer is None:
        return listed
    view = core.inspect(buffer)
    if not view.length:
        return listed  # an empty buffer reaches no domain
    # Do not make the default context here, as that would fix its options early.
    default = context.made.get("default")
    regions = default.regions() if default else []
    return [_judge(info, view, _rights(view, access), regions) for info in listed]


def _rights(view: core.View, access: Access | None) -> Access:
    if access is None:
        return Access.READ if view.readonly else Access.READ | Access.WRITE
    if access & (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC):
        access |= Access.WRITE
    return access | Access.READ if Access.REMOTE_READ in access else access


def _judge(
    info: DomainInfo, view: core.View, access: Access, regions: list[RegionInfo]
) -> DomainInfo:
    if not info.available:
        return info
    domain = discovery.shared(info.name)
    try:
        _check(domain, view, access, [each for each in regions if each.domain == domain.name])
    except Exception as error:  # a plugin's `explain` may raise anything
        reraise_interrupt(error)
        return replace(info, available=False, reason=discovery.explain_error(error))
    return info


def _check(
    domain: MemoryDomain, view: core.View, access: Access, regions: list[RegionInfo]
) -> None:
    """Raise the reason why a domain, which has these regions now, would refuse a view."""
    attr, operation = domain.attr, refusals.attempt(domain, view)
    if domain._md_closed or MdFlag.REG not in attr.flags or view.mem_type not in attr.reg_mem_types:
        refusals.cannot_register(domain, view)
    if view.readonly and Access.WRITE in access:
        raise InvalidParamError(
            f"{operation} for writing: the buffer is read-only; "
            "leave WRITE, REMOTE_WRITE and REMOTE_ATOMIC out of access"
        )
    host = view.mem_type is MemoryType.HOST
    exclusive = attr.exclusive and domain._md_needs_pin(view.mem_type)
    whole_base = exclusive and host
    too_large = whole_base and view.base_length > max(_UNASKED_LIMIT, 2 * view.length + 1)
    start, end = view.address, view.address + view.length
    if whole_base and not too_large:
        start, end = view.base, view.base + view.base_length
    start, end = start & -attr.reg_alignment, -(-end & -attr.reg_alignment)
    if end > SIZE_MAX:
        refusals.overflows(domain, view)

    near = [each for each in regions if each.address < end and start < each.address + each.length]
    if exclusive and any(each.holders and access not in each.access for each in near):
        refusals.too_few_rights(domain, view)
    # A region with remote rights serves only its own registration, unless the domain shares those.
    if not (exclusive or domain.cache_remote):
        near = [each for each in near if not each.access & _REMOTE]
    hit = _covered(start, end, [each for each in near if access in each.access])
    if too_large and not hit:
        refusals.base_too_large(domain, view)

    # Only the built-in domains have these two private names. A region of device memory may be stale
    # unnoticed, so that memory is checked even on a hit, though it then needs no room.
    idle = sum(each.length for each in regions if each.idle and each.mem_type is view.mem_type)
    if host and not hit and (method := getattr(domain, "_md_host_pin", None)):
        host_pins.check(method, operation, start, end, Access.WRITE in access, idle)
    elif not host and (check_device_pin := getattr(domain, "_md_check_device_pin", None)):
        span = Span(start, end - start, mem_type=view.mem_type, device=view.device)
        check_device_pin(span, 0 if hit else span.length - idle)


def _covered(start: int, end: int, regions: list[RegionInfo]) -> bool:
    for region in sorted(regions, key=lambda each: each.address):
        if region.address <= start:
            start = max(start, region.address + region.length)
    return start >= end
