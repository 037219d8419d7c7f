"""The payload of an export key. docs/key-format.md has the layout."""

import enum
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucx_md._base import dtypes
from ucx_md._base.errors import InvalidParamError, UnreachableError, UnsupportedError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import BUILT_IN_TYPES, DEFINED_TYPES, TYPE_CODES, MemoryType
from ucx_md._domains import envelope
from ucx_md._share import outlines
from ucx_md._share.tickets import Ticket
from ucx_md._views.trees import Names, Outline

_HEAD = struct.Struct("<BIIIII")  # form, then the length of each section
_SEGMENT = struct.Struct("<QQiBBI")  # address, length, device, type, lengths of name and data
_LAYOUT = struct.Struct("<BBBB")  # DLPack's code and bits, read-only?, dimensions
ITEM = struct.Struct("<IIQ")  # segment, layout, offset of element 0

_NAMED_TYPE = 255  # in place of a type's code, from version 2: its name ends the segment
_NAME_TYPES = {str, int}


class Form(enum.IntEnum):
    BUFFER = 1
    LIST = 2
    DICT = 3
    EVENT = 4
    TREE = 5  # from version 2


class Segment(NamedTuple):
    """A range of the exporter's, and what its domain packed. An empty one has no domain."""

    address: int
    length: int
    device: int | None
    mem_type: MemoryType
    domain: str
    data: bytes


Layout = tuple[tuple[int, ...], tuple[int, ...], tuple[int, int], bool]
"""Shape, strides, DLPack's dtype, and whether it is read-only."""


class Key(NamedTuple):
    form: Form
    ticket: Ticket
    segments: Sequence[Segment]
    layouts: Sequence[Layout] = ()
    items: bytes = b""
    names: Sequence[Any] = ()  # a mapping's keys, or a tree as `outlines.pack` gives it


def describe_set(names: Names) -> tuple[Form, Sequence[Any]]:
    """Return the form and the names for the key of a RegistrationSet."""
    if isinstance(names, Outline):
        return Form.TREE, outlines.pack(names)
    return (Form.LIST, ()) if names is None else (Form.DICT, names)


def arrange(key: Key, buffers: list[Any]) -> Any:
    """Put a set's buffers into the list, mapping or tree that its key describes."""
    if key.form == Form.TREE:
        return outlines.unpack(key.names, buffers)
    return dict(zip(key.names, buffers, strict=True)) if key.form == Form.DICT else buffers


def encode(key: Key) -> bytes:
    if key.form != Form.TREE and not _NAME_TYPES.issuperset(map(type, key.names)):
        for name in key.names:
            if not isinstance(name, str | int) or isinstance(name, bool):
                raise InvalidParamError(f"export takes names that are str or int, not {name!r}")
    sections = (
        key.ticket.pack(),
        b"".join(map(_pack_segment, key.segments)),
        b"".join(map(_pack_layout, key.layouts)),
        key.items,
        json.dumps(list(key.names), separators=(",", ":")).encode(),
    )
    head = _HEAD.pack(key.form, *map(len, sections))
    later = key.form == Form.TREE or any(each.mem_type in DEFINED_TYPES for each in key.segments)
    version = 2 if later else 1
    return envelope.seal(envelope.Kind.EXPORT, b"".join((head, *sections)), version)


def _pack_segment(segment: Segment) -> bytes:
    address, length, device, mem_type, domain, data = segment
    name, ordinal = domain.encode(), -1 if device is None else device
    code, tail = TYPE_CODES[mem_type], b""
    if mem_type in DEFINED_TYPES:
        code, tail = _NAMED_TYPE, bytes([len(mem_type)]) + mem_type.encode()
    return _SEGMENT.pack(address, length, ordinal, code, len(name), len(data)) + name + data + tail


def _pack_layout(layout: Layout) -> bytes:
    shape, strides, dtype, readonly = layout
    head = _LAYOUT.pack(*dtype, readonly, len(shape))
    return head + struct.pack(f"<{2 * len(shape)}q", *shape, *strides)


def altered(how: str) -> InvalidParamError:
    return InvalidParamError(f"the key was altered: {how}")


def decode(key: object) -> Key:
    """Parse a key. That each item lies inside its segment is checked when it is viewed."""
    payload = envelope.unseal(envelope.Kind.EXPORT, key)
    try:
        code, *sizes = _HEAD.unpack_from(payload)
        sections, at = [], _HEAD.size
        for size in sizes:
            sections.append(payload[at : at + size])
            at += size
        if at != len(payload) or len(sections[3]) % ITEM.size:
            raise altered("its sections have the wrong lengths")
        if code not in tuple(Form):
            raise _later_format(f"a form ({code})")
        ticket, segments, layouts, items, names = sections
        form, count = Form(code), len(items) // ITEM.size
        if form == Form.BUFFER and count != 1:
            raise altered(f"it has {count} buffers in the place of one")
        read_names = _tree if form == Form.TREE else _names
        listed = read_names(names, count if form in (Form.DICT, Form.TREE) else 0)
        return Key(
            form, Ticket.unpack(ticket), _segments(segments), _layouts(layouts), items, listed
        )
    except struct.error:
        raise altered("a record is cut short") from None


def _later_format(what: str) -> UnsupportedError:
    return UnsupportedError(f"the key has {what} of a later format; upgrade ucx_md in this process")


def _segments(section: bytes) -> list[Segment]:
    segments, at = [], 0
    while at < len(section):
        address, length, device, code, name_size, data_size = _SEGMENT.unpack_from(section, at)
        name_at = at + _SEGMENT.size
        data_at = name_at + name_size
        at = data_at + data_size
        if len(BUILT_IN_TYPES) <= code < _NAMED_TYPE:
            raise _later_format(f"a memory type ({code})")
        if at > len(section) or address + length >= 2**64 or length >= 2**63:
            raise altered("a segment is malformed")
        name, data = section[name_at:data_at].decode(errors="replace"), section[data_at:at]
        mem_type, at = (
            _named_type(section, at) if code == _NAMED_TYPE else (BUILT_IN_TYPES[code], at)
        )
        ordinal = None if device < 0 or mem_type is MemoryType.HOST else device
        segments.append(Segment(address, length, ordinal, mem_type, name, data))
    return segments


def _named_type(section: bytes, at: int) -> tuple[MemoryType, int]:
    """Read a plugin's type by its name. Return it, and where the name ends."""
    (size,) = struct.unpack_from("B", section, at)
    name = struct.unpack_from(f"{size}s", section, at + 1)[0].decode(errors="replace")
    try:
        return MemoryType(name), at + 1 + size
    except InvalidParamError:
        raise UnreachableError(
            f"the key has {name!r} memory; install the plugin that defines that type"
        ) from None


def _layouts(section: bytes) -> list[Layout]:
    layouts, at = [], 0
    while at < len(section):
        code, bits, readonly, ndim = _LAYOUT.unpack_from(section, at)
        numbers = struct.unpack_from(f"<{2 * ndim}q", section, at + _LAYOUT.size)
        at += _LAYOUT.size + 16 * ndim
        if not dtypes.describe((code, bits)).bits:
            raise _later_format(f"a dtype ({code}, {bits})")
        layouts.append((numbers[:ndim], numbers[ndim:], (code, bits), bool(readonly)))
    return layouts


def _tree(section: bytes, count: int) -> list[object]:
    try:
        packed: list[object] = json.loads(section.decode("ascii"))
        outlines.unpack(packed, range(count))  # so that a bad tree is refused before any mapping
    except (ValueError, RecursionError):
        raise altered("its tree is malformed, or does not match its buffers") from None
    return packed


def _names(section: bytes, count: int) -> list[object]:
    try:
        names = json.loads(section.decode("ascii"))
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        raise altered("its names are malformed") from None
    well_typed = isinstance(names, list) and _NAME_TYPES.issuperset(map(type, names))
    if not well_typed or not len(names) == len(set(names)) == count:
        raise altered("its names do not match its buffers")
    return list(names)
