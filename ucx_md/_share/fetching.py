"""Fetching the descriptors of another process's offers, singly or in batches."""

import contextvars
import os
import select
import socket
import struct
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar, overload

from ucx_md._base import limits
from ucx_md._base.errors import UnreachableError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.ranges import unsigned
from ucx_md._share import sockets, tickets
from ucx_md._share.sockets import MessageType

T = TypeVar("T")

# How many requests may be unanswered. The kernel counts descriptors in flight against the limit of
# open files, summed over all of a user's processes.
_WINDOW = 8

# The connections that are between two fetches, by exporter.
_kept: contextvars.ContextVar[dict[bytes, socket.socket]] = contextvars.ContextVar("kept")


def keeping_connections(work: Callable[[], T]) -> T:
    """Call `work`, whose fetches then connect only once to each exporter."""
    kept: dict[bytes, socket.socket] = {}
    context = contextvars.copy_context()
    context.run(_kept.set, kept)
    try:
        return context.run(work)
    finally:
        while kept:
            kept.popitem()[1].close()


@overload
def fetch(ticket: bytes, index: int = 0) -> int: ...
@overload
def fetch(ticket: bytes, index: list[int]) -> Generator[int, None, None]: ...
def fetch(ticket: bytes, index: int | list[int] = 0) -> int | Generator[int, None, None]:
    """Return descriptor number `index` of the `Offer` with this `ticket`. The caller closes it.

    Given a list of indices, return a generator of their descriptors. That is much faster, because
    the exporter produces the next ones while the caller uses the first.

    Raises `StaleError` if the offer was closed, and `UnreachableError` if its process is gone, is
    another user's, or stays silent for five seconds.
    """
    parsed = tickets.Ticket.unpack(ticket)
    if isinstance(index, list):
        return _fetch_all(parsed, [unsigned("index", each) for each in index])
    (fd,) = _fetch_all(parsed, [unsigned("index", index)])
    return fd


def _fetch_all(ticket: tickets.Ticket, indices: Sequence[int]) -> Generator[int, None, None]:
    kept, received = _kept.get(None), 0
    while received < len(indices):
        connection = kept.pop(ticket.origin, None) if kept else None
        has_worked, asked = connection is not None, received
        connection = connection or sockets.connect(ticket)
        try:
            while received < len(indices):
                ahead = indices[asked : received + _WINDOW]
                fd = _exchange(connection, ticket.secret, ahead)
                if fd is None:
                    break
                has_worked, asked, received = True, asked + len(ahead), received + 1
                yield fd
            else:
                if kept is not None and kept.setdefault(ticket.origin, connection) is connection:
                    connection = None
        finally:
            if connection is not None:
                connection.close()
        # An exporter ends a connection that has no lease when it is old, or one of too many. So
        # connect again, for as long as that brings descriptors.
        if not has_worked:
            raise sockets.hang_up()


def _exchange(connection: socket.socket, secret: bytes, requests: Sequence[int]) -> int | None:
    """Send requests, and return the descriptor that is next due. None means a broken connection."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    try:
        for index in requests:
            request = sockets.MESSAGE.pack(MessageType.FETCH, secret, index)
            connection.send(request, socket.MSG_NOSIGNAL)
        if not waiting.poll(sockets.TIMEOUT * 1000):
            raise sockets.silence()
        message, control, flags, _ = connection.recvmsg(
            sockets.LONGEST_MESSAGE, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
        )
    except OSError as error:
        reraise_interrupt(error)
        return None
    # socket.recv_fds would do this, but on Python 3.11 it ignores its flags.
    fds = [
        int(fd)
        for _, kind, data in control
        if kind == socket.SCM_RIGHTS
        for (fd,) in struct.iter_unpack("i", data)
    ]
    what = message[0] if len(message) >= sockets.MESSAGE.size else None
    if what == MessageType.GRANTED and len(fds) == 1:
        return fds[0]
    for fd in fds:
        os.close(fd)
    if what == MessageType.GRANTED and flags & socket.MSG_CTRUNC:
        raise limits.descriptors_exceeded("attach")
    if what == MessageType.FAILED:
        text = message[sockets.MESSAGE.size :].decode(errors="replace")
        raise UnreachableError(f"the exporter could not pass a descriptor: {text}")
    if what == MessageType.STALE:
        raise sockets.stale()
    return None
