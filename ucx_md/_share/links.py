"""The importer's side of the socket: taking leases on exports."""

import itertools
import threading
from collections.abc import Callable

from ucx_md._base.errors import Error
from ucx_md._base.per_process import PerProcess
from ucx_md._share import event_loop, sockets, tickets
from ucx_md._share.channel import Channel
from ucx_md._share.sockets import MessageType

_links: PerProcess[dict[bytes, "_Link"]] = PerProcess(dict)
_numbers = itertools.count()


class Remote:
    """An export of another process. `on_end` runs on the event loop when that export ends."""

    def __init__(self, on_end: Callable[["Remote"], None]) -> None:
        self.open = True
        self.outcome: int | None = None  # what its process closed it with; None if that died
        self._on_end = on_end

    def end(self, outcome: int | None = None) -> None:
        self.outcome, self.open = outcome, False
        self._on_end(self)


class ExportLease:
    """A lease makes the exporter keep its memory, until `release` or this process's death."""

    remote: Remote

    def __init__(self, ticket: tickets.Ticket, on_end: Callable[[Remote], None]) -> None:
        self.ticket = ticket
        self.on_end = on_end
        self.number = next(_numbers)
        self._loop = event_loop.current()
        self._link: _Link | None = None
        self._errors: list[Error] = []
        self._answered = threading.Lock()
        self._answered.acquire()

    def acquire(self) -> None:
        """Ask the exporter. Call `release` even if this raises."""
        self._loop.call_soon_threadsafe(self._ask)
        if not self._answered.acquire(timeout=sockets.TIMEOUT):
            raise sockets.silence()
        if self._errors:
            raise self._errors.pop()  # if the list kept it, its traceback would form a cycle

    def _ask(self) -> None:
        try:
            self._link = _links().get(self.ticket.origin) or _Link(self.ticket)
        except Error as error:
            self.answer(error)
        else:
            self._link.ask(self)

    def answer(self, error: Error | None) -> None:
        if error is not None:
            self._errors.append(error)
        self._answered.release()

    def release(self) -> None:
        self._loop.call_soon_threadsafe(self._drop)

    def _drop(self) -> None:
        if self._link is not None:
            self._link.drop(self)


class _Link(Channel):
    """This process's one connection to an exporter.

    It stays open while a lease is requested or granted, or an export that was leased is open.
    """

    def __init__(self, ticket: tickets.Ticket) -> None:
        super().__init__(sockets.connect(ticket))
        self._origin = ticket.origin
        self._asked: dict[int, ExportLease] = {}
        self._leased: set[int] = set()
        self._remotes: dict[bytes, Remote] = {}
        _links()[self._origin] = self

    def ask(self, lease: ExportLease) -> None:
        self._asked[lease.number] = lease
        self.send(MessageType.LEASE, lease.ticket.secret, lease.number)

    def drop(self, lease: ExportLease) -> None:
        if self._asked.pop(lease.number, None) or lease.number in self._leased:
            self._leased.discard(lease.number)
            self.send(MessageType.DROP, lease.ticket.secret, lease.number)
            self._close_if_unused()

    def received(self, what: int, secret: bytes, number: int) -> None:
        if what == MessageType.CLOSED:
            if secret in self._remotes:
                self._remotes.pop(secret).end(number)
        elif what not in (MessageType.GRANTED, MessageType.STALE):
            self.close()
        elif lease := self._asked.pop(number, None):
            if what == MessageType.GRANTED:
                self._leased.add(number)
                lease.remote = self._remotes.setdefault(secret, Remote(lease.on_end))
            lease.answer(None if what == MessageType.GRANTED else sockets.stale())
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if not (self._asked or self._leased or self._remotes):
            self.close()

    def close(self) -> None:
        if self.open:
            del _links()[self._origin]
        super().close()
        self._leased.clear()
        while self._asked:
            self._asked.popitem()[1].answer(sockets.hang_up())
        while self._remotes:
            self._remotes.popitem()[1].end()
