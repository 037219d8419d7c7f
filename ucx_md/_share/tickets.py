"""Tickets: which process made a key, and where a peer can ask it for what the key grants."""

import os
import struct
from typing import NamedTuple, Self

from ucx_md._base.errors import InvalidParamError, UnreachableError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.loading import import_module
from ucx_md._base.per_process import PerProcess

_FIXED = struct.Struct("<32s16s")
_LONGEST_FOLDER = 4096


def _read_machine() -> bytes:
    # The boot id names the machine. Containers on one kernel have the same boot id, which is right,
    # because they can share memory.
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return bytes.fromhex(file.read().replace("-", ""))
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        hashlib = import_module("hashlib")
        return bytes(hashlib.sha256(os.fsencode(os.uname().nodename)).digest()[:16])


_machine = _read_machine()
_process = PerProcess(lambda: os.urandom(16))


def origin() -> bytes:
    """Return 32 bytes that name this machine and this process. Unlike a pid, they never recur."""
    return _machine + _process()


def is_local(maker: bytes) -> bool:
    """Tell whether `maker`, an `origin()`, is a process on this machine."""
    return maker[:16] == _machine


def require_local(maker: bytes) -> None:
    """Raise `UnreachableError` unless `maker`, an `origin()`, is a process on this machine."""
    if not is_local(maker):
        raise UnreachableError(
            "the key comes from another machine, or from before a reboot; only GPU memory with "
            "fabric handles crosses machines, through ucx_md.share()"
        )


class Ticket(NamedTuple):
    origin: bytes
    secret: bytes
    folder: bytes  # where the socket is; empty for the abstract namespace

    def pack(self) -> bytes:
        return self.origin + self.secret + self.folder

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        folder = data[_FIXED.size :]
        if len(data) < _FIXED.size or len(folder) > _LONGEST_FOLDER or b"\0" in folder:
            raise InvalidParamError("the key was altered: its ticket is malformed")
        maker, secret = _FIXED.unpack_from(data)
        return cls(maker, secret, folder)
