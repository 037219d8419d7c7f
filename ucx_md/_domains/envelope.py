"""The frame around every key: magic, format version, kind, length and checksum."""

import enum
import struct
import zlib

from ucx_md._base.errors import InvalidParamError, UnsupportedError

VERSION = 2  # the latest that this release reads
MAX_BYTES = 64 << 20

_MAGIC = b"UCXM"
_HEADER = struct.Struct("<4sHHI")
_CHECKSUM = struct.Struct("<I")


class Kind(enum.IntEnum):
    RKEY = 1
    EXPORT = 2


_READERS = {Kind.RKEY: "rkey_unpack()", Kind.EXPORT: "attach() or attach_many()"}


def seal(kind: Kind, payload: bytes, version: int = 1) -> bytes:
    """Frame a payload. Give the lowest `version` that expresses it, for earlier releases' sake."""
    size = _HEADER.size + len(payload) + _CHECKSUM.size
    if size > MAX_BYTES:
        raise InvalidParamError(f"the key would be {size} bytes, over the limit of {MAX_BYTES}")
    body = _HEADER.pack(_MAGIC, version, kind, size) + payload
    return body + _CHECKSUM.pack(zlib.crc32(body))


def unseal(kind: Kind, key: object) -> bytes:
    """Return a key's payload, or say what is wrong with the key."""
    if not isinstance(key, bytes | bytearray | memoryview):
        raise TypeError(f"a key is bytes, not {type(key).__name__}")
    given = memoryview(key).nbytes
    if given > MAX_BYTES:
        raise InvalidParamError(f"the key is oversized: {given} bytes, of {MAX_BYTES} at most")
    data = bytes(key)
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise InvalidParamError("these bytes are no ucx_md key, or the key was altered")
    if given < _HEADER.size + _CHECKSUM.size:
        raise InvalidParamError(f"the key is truncated: only {given} bytes")
    _, version, found, size = _HEADER.unpack_from(data)
    if given < size:
        raise InvalidParamError(f"the key is truncated: {given} of {size} bytes")
    if given > size:
        raise InvalidParamError(f"the key is oversized: {given} bytes where it declares {size}")
    body = data[: -_CHECKSUM.size]
    if _CHECKSUM.pack(zlib.crc32(body)) != data[-_CHECKSUM.size :] or not version:
        raise InvalidParamError("the key was altered: its checksum does not match")
    if version > VERSION:
        raise UnsupportedError(
            f"the key is of a later format ({version}; this release reads up to {VERSION}); "
            "upgrade ucx_md in this process"
        )
    if found != kind:
        reader = _READERS[Kind(found)] if found in _READERS else "a later release"
        raise InvalidParamError(f"this key is for {reader}, not for {_READERS[kind]}")
    return body[_HEADER.size :]
