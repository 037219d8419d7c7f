"""The exporter's side of the socket: the open offers, and the importers' leases on them."""

import atexit
import contextlib
import functools
import os
import select
import socket
import struct
import time
from collections.abc import Callable

from ucx_md._base import threads
from ucx_md._base.errors import StaleError
from ucx_md._base.per_process import PerProcess
from ucx_md._cache import progress
from ucx_md._native import core
from ucx_md._share import event_loop, sockets, tickets
from ucx_md._share.channel import Channel
from ucx_md._share.sockets import MessageType

_MOST_UNAUTHENTICATED = 64
_LONGEST_OUTBOX = 1024
_FRESHNESS_INTERVAL = 0.25  # seconds
_REST_FACTOR = 200  # the loop rests at least this many times as long as its last check took


class Entry:
    """One offer. `kept` lives until the offer has closed and its last lease has ended.

    `watchers` are the connections that have leased it, which are told when it closes or goes
    stale. `end` is what `unexport` calls, if the offer's maker has more to do than `close`.
    With `ends_with_leases`, the offer ends by itself when its last lease does.
    """

    def __init__(
        self,
        produce: Callable[[int], int] | None = None,
        *,
        kept: object = None,
        is_fresh: Callable[[], bool] = lambda: True,
        end: Callable[[], None] | None = None,
    ) -> None:
        self._server = _current()
        self.ticket = tickets.Ticket(tickets.origin(), os.urandom(16), sockets.chosen_folder())
        self.keep_reachable()
        self.produce = produce
        self.kept = kept
        self.is_fresh = is_fresh
        self.end = end
        self.ends_with_leases = False
        self.leases = 0
        self.watchers: set[_ClientConnection] = set()
        self._server.entries[self.ticket.secret] = self

    @property
    def open(self) -> bool:
        return self._server is _current.existing and self.ticket.secret in self._server.entries

    def keep_reachable(self) -> None:
        """Make the socket again if its file has been deleted."""
        self._server.listen(self.ticket.folder)

    def end_if_unleased(self) -> None:
        if self.ends_with_leases and not self.leases:
            (self.end or self.close)()

    def end_with_last_lease(self) -> None:
        """Set `ends_with_leases` for an offer that may have had its leases already."""

        def switch() -> None:  # on the event loop, so that no lease ends unnoticed meanwhile
            self.ends_with_leases = True
            _release_in_background([self])

        self._server.loop.call_soon_threadsafe(switch)

    def close(self, outcome: int = 0) -> None:
        """Refuse new requests, and send `outcome` to the watchers.

        It takes no lock, and does nothing in a forked child.
        """
        if self._server is _current.existing:
            self._server.entries.pop(self.ticket.secret, None)
            # The callback must not refer to `self`. Then, if no lease remains, `kept` is released
            # at once on the caller's thread, rather than later on the event loop.
            watchers, secret = self.watchers, self.ticket.secret
            if watchers:
                self._server.loop.call_soon_threadsafe(lambda: _announce(watchers, secret, outcome))


def find(ticket: tickets.Ticket) -> Entry | None:
    """Return this process's open offer that has a ticket, if there is one."""
    server = _current.existing
    return server.entries.get(ticket.secret) if server else None


def _announce(watchers: set["_ClientConnection"], secret: bytes, outcome: int = 0) -> None:
    while watchers:
        client = watchers.pop()
        client.watched.pop(secret, None)
        client.send(MessageType.CLOSED, secret, outcome)


def _release_in_background(entries: list[Entry]) -> None:
    """Finish the ending of leases on the progress thread, which drops the last references.

    Freeing their memory may wait for the GPU, which on the event loop would stall every importer.
    """

    def release() -> bool:
        while entries:
            entries.pop().end_if_unleased()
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
                entry.leases += 1
                self._server.check_while_watched(secret)
                self._server.unauthenticated.pop(self, None)
                return self.send(MessageType.GRANTED, secret, number)
        return self.send(MessageType.STALE, secret, number)

    def _drop(self, number: int) -> None:
        if number in self._leases:
            if self._leases[number].open and not self._leases[number].ends_with_leases:
                self._end_lease(number)
            else:
                _release_in_background([self._end_lease(number)])

    def _end_lease(self, number: int) -> Entry:
        self._leases[number].leases -= 1
        return self._leases.pop(number)

    def _fetch(self, secret: bytes, index: int) -> None:
        entry = self._server.entries.get(secret)
        if entry is None or entry.produce is None:
            return self.send(MessageType.STALE, secret, index)
        core.fill_standard_descriptors()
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
            _release_in_background([self._end_lease(number) for number in list(self._leases)])


class _Server:
    def __init__(self) -> None:
        self.loop = event_loop.current()
        self.entries: dict[bytes, Entry] = {}
        # The connections that have not yet been granted a lease, oldest first. Their number and
        # their lifetime are limited, so that clients without a secret cannot use up the
        # descriptors.
        self.unauthenticated: dict[_ClientConnection, None] = {}
        self._listeners: dict[bytes, socket.socket] = {}
        self._watched: set[bytes] = set()  # the secrets of the offers that may have watchers
        self._lock = threads.RLock()
        # Remove the socket files only after every exit handler has run, because one of them may
        # wait for a child that has yet to attach, as multiprocessing's does. That is when `atexit`
        # drops the handlers' arguments, and dropping the stack runs its step.
        removal = core.UndoStack()
        removal.push(self._remove_files)
        atexit.register(id, removal)

    def listen(self, folder: bytes) -> None:
        """Listen in a folder. Start again if something, such as a cleaner, deleted the socket."""
        with self._lock:
            old = self._listeners.get(folder)
            if old is not None:
                if not folder or os.path.exists(_path(folder)):
                    return
                with contextlib.suppress(OSError):  # `sockets.listen` reports a missing folder
                    os.makedirs(folder, 0o700, exist_ok=True)
            self._listeners[folder] = listener = sockets.listen(folder)
            self.loop.call_soon_threadsafe(lambda: self._start_accepting(listener, old))

    def _start_accepting(self, listener: socket.socket, old: socket.socket | None = None) -> None:
        if old is not None:
            with contextlib.suppress(KeyError):  # `_accept` may have paused it
                self.loop.unregister(old.fileno())
            old.close()
        if listener.fileno() >= 0:
            self.loop.register(listener.fileno(), select.POLLIN, lambda: self._accept(listener))

    def check_while_watched(self, secret: bytes) -> None:
        if not self._watched:
            self.loop.call_later(_FRESHNESS_INTERVAL, self._announce_stale)
        self._watched.add(secret)

    def _announce_stale(self) -> None:
        """Tell importers of the offers whose memory its owner has unmapped.

        An importer keeps an idle mapping while the offer is open, and a mapping of VMM memory
        keeps that memory allocated.
        """
        began = time.thread_time()
        try:
            for secret in list(self._watched):
                entry = self.entries.get(secret)
                if entry is not None and not entry.is_fresh():
                    _announce(entry.watchers, secret)
                if entry is None or not entry.watchers:
                    self._watched.discard(secret)
        finally:
            if self._watched:
                rest = _REST_FACTOR * (time.thread_time() - began)
                self.loop.call_later(max(_FRESHNESS_INTERVAL, rest), self._announce_stale)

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
        for folder in filter(None, list(self._listeners)):
            with contextlib.suppress(OSError):
                os.unlink(_path(folder))


def _path(folder: bytes) -> bytes:
    return os.path.join(folder, sockets.name_of(tickets.origin()))


_current = PerProcess(_Server)
