"""Pack and unpack this domain's part of a key. docs/key-format.md has the layout."""

import itertools
import struct
from typing import NamedTuple

from ucx_md import InvalidParamError, Span, UnsupportedError
from ucx_md_cuda_ipc._driver import HANDLE_BYTES

LEGACY, VMM = 1, 2

_HEAD = struct.Struct("<B32s16s")  # kind, origin, GPU
_LEGACY = struct.Struct("<QQQ64s")  # base, size, buffer id, handle
_VMM = struct.Struct("<QQQIB")  # the reservation's base and size, first chunk, count, fabric?
_CHUNK = struct.Struct("<QQ")  # size, buffer id

LEGACY_BYTES = _HEAD.size + _LEGACY.size


class Chunk(NamedTuple):
    """One allocation, at its address in the exporter."""

    address: int
    size: int
    buffer_id: int

    @property
    def end(self) -> int:
        return self.address + self.size


class Key(NamedTuple):
    kind: int
    origin: bytes
    gpu: bytes
    chunks: tuple[Chunk, ...]
    handles: tuple[bytes, ...]  # the legacy handle, or one fabric handle a chunk, or none
    reservation: tuple[int, int] = (0, 0)
    ticket: bytes = b""  # for one descriptor a chunk


def pack(key: Key) -> bytes:
    head = _HEAD.pack(key.kind, key.origin, key.gpu)
    if key.kind == LEGACY:
        return head + _LEGACY.pack(*key.chunks[0], *key.handles)
    fixed = _VMM.pack(*key.reservation, key.chunks[0].address, len(key.chunks), bool(key.handles))
    chunks = (_CHUNK.pack(chunk.size, chunk.buffer_id) for chunk in key.chunks)
    return b"".join((head, fixed, *chunks, *key.handles, key.ticket))


def unpack(data: bytes, span: Span) -> Key:
    try:
        kind, origin, gpu = _HEAD.unpack_from(data)
        if kind == LEGACY:
            base, size, buffer_id, handle = _LEGACY.unpack(data[_HEAD.size :])
            key = Key(kind, origin, gpu, (Chunk(base, size, buffer_id),), (handle,))
        elif kind == VMM:
            key = _unpack_vmm(origin, gpu, data[_HEAD.size :])
        else:
            raise UnsupportedError(
                f"the key has a kind of CUDA handle ({kind}) from a later format; "
                "upgrade ucx_md in this process"
            )
    except struct.error:
        raise _altered("it has the wrong length") from None
    if not key.chunks[0].address <= span.address <= key.chunks[-1].end - span.length:
        raise _altered("its range is not in its allocation")
    return key


def _unpack_vmm(origin: bytes, gpu: bytes, data: bytes) -> Key:
    base, size, first, count, fabric = _VMM.unpack_from(data)
    handles_at = _VMM.size + count * _CHUNK.size
    ticket_at = handles_at + (count * HANDLE_BYTES if fabric else 0)
    if not count or len(data) < ticket_at or not (fabric or data[ticket_at:]):
        raise _altered("it has the wrong length")
    sizes, ids = zip(*_CHUNK.iter_unpack(data[_VMM.size : handles_at]), strict=True)
    chunks = tuple(map(Chunk, itertools.accumulate(sizes, initial=first), sizes, ids))
    if not (all(sizes) and base <= first and chunks[-1].end <= base + size < 2**64):
        raise _altered("its chunks are not in their reservation")
    handles = (data[at : at + HANDLE_BYTES] for at in range(handles_at, ticket_at, HANDLE_BYTES))
    return Key(VMM, origin, gpu, chunks, tuple(handles), (base, size), data[ticket_at:])


def _altered(how: str) -> InvalidParamError:
    return InvalidParamError(f"the cuda_ipc key was altered: {how}")
