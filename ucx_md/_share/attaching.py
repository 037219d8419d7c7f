"""`attach` and `attach_many`: turning a key into Buffers."""

import functools
from collections.abc import Iterator
from typing import Any

from ucx_md._base.errors import InvalidParamError, UnreachableError
from ucx_md._base.types import MdFlag, MemoryType, Span, device_index
from ucx_md._cache.context import ContextBase
from ucx_md._domains import discovery
from ucx_md._domains.uct import MemoryDomain
from ucx_md._memory.buffer import Buffer
from ucx_md._share import fetching, keys, mappings, tickets
from ucx_md._share.keys import Form, Key, Segment
from ucx_md._share.links import ExportLease

_READERS = {
    Form.BUFFER: "attach()",
    Form.LIST: "attach_many()",
    Form.DICT: "attach_many()",
    Form.TREE: "attach_many()",
    Form.EVENT: "SharedEvent.attach()",
}


def read(key: object, reader: str) -> Key:
    """Parse a key. Raise unless it is from this machine, and for the call named `reader`."""
    parsed = keys.decode(key)
    if _READERS[parsed.form] != reader:
        raise InvalidParamError(f"this key is for {_READERS[parsed.form]}, not for {reader}")
    tickets.require_local(parsed.ticket.origin)
    return parsed


def attach(context: ContextBase, key: bytes, device: int | None, domains: Any) -> Buffer:
    return open_key(context, read(key, "attach()"), device, domains)[0]


def attach_many(context: ContextBase, key: bytes, device: int | None, domains: Any) -> Any:
    parsed = read(key, "attach_many()")
    return keys.arrange(parsed, open_key(context, parsed, device, domains))


def open_key(context: ContextBase, key: Key, device: int | None, domains: Any) -> list[Buffer]:
    """Map a key's memory and return its Buffers.

    A key from this machine takes a lease, which makes the exporter keep the memory. A key from
    another machine takes none, because its exporter's socket cannot be reached.
    """
    context._check_open()
    device = None if device is None else device_index(device)
    cache = mappings.current()
    local = tickets.is_local(key.ticket.origin)
    lease = ExportLease(key.ticket, cache.jobs.put) if local else None
    attachment = mappings.Attachment(lease, mappings.Limits(*context._limits))
    wholes: list[Buffer] = []
    buffers: list[Buffer] = []
    try:
        if lease:
            lease.acquire()
        wholes += _map(context, attachment, key, device, domains)
        layouts = [(shape, strides, *dtype, flag) for shape, strides, dtype, flag in key.layouts]
        try:
            for segment, layout, offset in keys.ITEM.iter_unpack(key.items):
                buffers.append(wholes[segment]._layout(offset, *layouts[layout]))
        except (IndexError, InvalidParamError):
            raise keys.altered("a buffer lies outside its memory") from None
        return buffers
    except BaseException:
        buffers.clear()
        raise
    finally:
        cache.jobs.put(attachment)
        wholes.clear()  # a traceback must keep nothing attached


def _map(
    context: ContextBase,
    attachment: mappings.Attachment,
    key: Key,
    device: int | None,
    domains: Any,
) -> list[Buffer]:
    """Map each of a key's segments, register it in `domains`, and return it as a flat Buffer."""
    domain_of = functools.cache(functools.partial(_domain, origin=key.ticket.origin))
    filled = [segment for segment in key.segments if segment.length]
    types = {segment.mem_type for segment in filled}
    if isinstance(domains, Iterator):
        domains = list(domains)  # it is read once for each memory type
    domains_for = {each: list(context._resolve(domains, each)) for each in types}
    wanted = [
        (domain_of(each.domain, each.mem_type), each, _device_for(each.mem_type, device))
        for each in filled
    ]
    claims = fetching.keeping_connections(
        lambda: mappings.current().claim(attachment, key.ticket.origin, wanted)
    )
    try:
        local_devices = {}  # this process's ordinal for each of the exporter's devices
        for index, segment in enumerate(filled):
            mapping = claims[index].mapping
            local_devices[segment.mem_type, segment.device] = mapping.device
            if domains_for[segment.mem_type]:
                span = Span(mapping.address, mapping.length, mem_type=mapping.mem_type)
                claims[index].registration = context.register(
                    span, domains=domains_for[segment.mem_type]
                )
                claims[index].domains = tuple(each.name for each in domains_for[segment.mem_type])
        claims.reverse()
        return [
            _whole(claims.pop()) if each.length else _empty(each, device, local_devices)
            for each in key.segments
        ]
    finally:
        claims.clear()


def _device_for(mem_type: MemoryType, device: int | None) -> int | None:
    return None if mem_type is MemoryType.HOST else device


def _whole(claim: mappings.Claim) -> Buffer:
    mapping = claim.mapping
    return Buffer._wrap(claim, mapping.address, mapping.length, mapping.mem_type, mapping.device)


def _empty(segment: Segment, device: int | None, local_devices: dict[Any, int | None]) -> Buffer:
    if device is None:
        device = local_devices.get((segment.mem_type, segment.device), segment.device)
    return Buffer._wrap(None, 0, 0, segment.mem_type, _device_for(segment.mem_type, device))


def _domain(name: str, mem_type: MemoryType, *, origin: bytes) -> MemoryDomain:
    try:
        domain = discovery.shared(name)
    except InvalidParamError as error:
        raise UnreachableError(f"the key needs the {name!r} domain: {error}") from error
    domain._md_require(MdFlag.RKEY_PTR, "map a peer's memory")
    if mem_type not in domain.attr.reg_mem_types | domain.attr.alloc_mem_types:
        raise keys.altered(f"{name} has no {mem_type} memory")
    if not domain.crosses_machines:
        tickets.require_local(origin)
    return domain
