"""The exporter's side of the socket: the open offers, and the importers' leases on them."""

import atexit
import contextlib
import functools
import os
import select
import socket
import struct
import threading
from collections.abc import Callable

from ucx_md._base.errors import StaleError
from ucx_md._base.per_process import PerProcess
from ucx_md._cache import progress
from ucx_md._share import event_loop, sockets, tickets
from ucx_md._share.channel import Channel
from ucx_md._share.sockets import MessageType

_MOST_UNAUTHENTICATED = 64
_LONGEST_OUTBOX = 1024


class Entry:
    """One offer. `kept` lives until the offer has closed and its last lease has ended.

    `watchers` are the connections that have leased it, which are told when it closes.
    """

    def __init__(
        self,
        produce: Callable[[int], int] | None = None,
        *,
        kept: object = None,
        is_fresh: Callable[[], bool] = lambda: True,
    ) -> None:
        self._server = _current()
        self.ticket = tickets.Ticket(tickets.origin(), os.urandom(16), self._server.listen())
        self.produce = produce
        self.kept = kept
        self.is_fresh = is_fresh
        self.watchers: set[_ClientConnection] = set()
        self._server.entries[self.ticket.secret] = self

    def close(self) -> None:
        """Refuse new requests. It takes no lock, and does nothing in a forked child."""
        if self._server is _current.existing:
            self._server.entries.pop(self.ticket.secret, None)
            # The callback must not refer to `self`. Then, if no lease remains, `kept` is released
            # at once on the caller's thread, rather than later on the event loop.
            watchers, secret = self.watchers, self.ticket.secret
            if watchers:
                self._server.loop.call_soon_threadsafe(lambda: _announce(watchers, secret))


def _announce(watchers: set["_ClientConnection"], secret: bytes) -> None:
    while watchers:
        client = watchers.pop()
        client.watched.pop(secret, None)
        client.send(MessageType.CLOSED, secret)


def _release_in_background(entries: list[Entry]) -> None:
    """Drop the last references to closed offers on the progress thread.

    Freeing their memory may wait for the GPU, which on the event loop would stall every importer.
    """

    def release() -> bool:
        entries.clear()
        return True

    progress.defer(release)


class _ClientConnection(Channel):
    """An importer's connection. Its leases end when it closes."""

    def __init__(self, server: "_Server", connection: socket.socket) -> None:
        super().__init__(connection)
        self._server = server
        self._leases: dict[int, Entry] = {}
        self.watched: dict[bytes, set[_ClientConnection]] = {}

    def listens(self) -> bool:
        return len(self._outbox) < _LONGEST_OUTBOX

    def received(self, what: int, secret: bytes, number: int) -> None:
        if what == MessageType.LEASE and number not in self._leases:
            self._lease(secret, number)
        elif what == MessageType.DROP:
            self._drop(number)
        elif what == MessageType.FETCH:
            self._fetch(secret, number)
        else:
            self.close()

    def _lease(self, secret: bytes, number: int) -> None:
        entry = self._server.entries.get(secret)
        if entry is not None and entry.is_fresh():
            # Become a watcher, and only then check again that the offer is open. Otherwise another
            # thread could close the offer in between, and this importer would never be told.
            entry.watchers.add(self)
            self.watched[secret] = entry.watchers
            if secret in self._server.entries:
                self._leases[number] = entry
                self._server.unauthenticated.pop(self, None)
                return self.send(MessageType.GRANTED, secret, number)
        return self.send(MessageType.STALE, secret, number)

    def _drop(self, number: int) -> None:
        if number in self._leases:
            if self._leases[number].ticket.secret in self._server.entries:
                del self._leases[number]
            else:
                _release_in_background([self._leases.pop(number)])

    def _fetch(self, secret: bytes, index: int) -> None:
        entry = self._server.entries.get(secret)
        if entry is None or entry.produce is None:
            return self.send(MessageType.STALE, secret, index)
        try:
            fd = entry.produce(index)
        except StaleError:
            return self.send(MessageType.STALE, secret, index)
        except Exception as error:
            return self.send(MessageType.FAILED, secret, index, str(error).encode(errors="replace"))
        try:
            # socket.send_fds would do this, but on Python 3.11 it ignores its flags.
            self._socket.sendmsg(
                [sockets.MESSAGE.pack(MessageType.GRANTED, secret, index)],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))],
                socket.MSG_NOSIGNAL,
            )
        except OSError:
            self.close()
        finally:
            os.close(fd)
        return None

    def close(self) -> None:
        super().close()
        self._server.unauthenticated.pop(self, None)
        while self.watched:
            self.watched.popitem()[1].discard(self)
        if self._leases:
            _release_in_background([self._leases.pop(number) for number in list(self._leases)])


class _Server:
    def __init__(self) -> None:
        self.loop = event_loop.current()
        self.entries: dict[bytes, Entry] = {}
        # The connections that have not yet been granted a lease, oldest first. Their number and
        # their lifetime are limited, so that clients without a secret cannot use up the
        # descriptors.
        self.unauthenticated: dict[_ClientConnection, None] = {}
        self._listeners: dict[bytes, socket.socket] = {}
        self._lock = threading.RLock()
        atexit.register(self._remove_files)

    def listen(self) -> bytes:
        """Listen in the folder that UCXMD_SOCKET_DIR names now, and return that folder."""
        folder = sockets.chosen_folder()
        with self._lock:
            if folder not in self._listeners:
                self._listeners[folder] = listener = sockets.listen(folder)
                self.loop.call_soon_threadsafe(lambda: self._start_accepting(listener))
        return folder

    def _start_accepting(self, listener: socket.socket) -> None:
        self.loop.register(listener.fileno(), select.POLLIN, lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = sockets.accept(listener)
        except BlockingIOError:
            return
        except OSError:
            # The process is out of descriptors. Stop polling the listener for a moment, because it
            # stays readable and the loop would spin.
            self.loop.unregister(listener.fileno())
            self.loop.call_later(0.05, lambda: self._start_accepting(listener))
            return
        if sockets.peer_user(connection) != os.geteuid():
            connection.close()
            return
        if len(self.unauthenticated) >= _MOST_UNAUTHENTICATED:
            next(iter(self.unauthenticated)).close()
        client = _ClientConnection(self, connection)
        self.unauthenticated[client] = None
        self.loop.call_later(2 * sockets.TIMEOUT, functools.partial(self._time_out, client))

    def _time_out(self, client: _ClientConnection) -> None:
        if client in self.unauthenticated:
            client.close()

    def _remove_files(self) -> None:
        if self is _current.existing:
            for folder in filter(None, self._listeners):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, sockets.name_of(tickets.origin())))


_current = PerProcess(_Server)
