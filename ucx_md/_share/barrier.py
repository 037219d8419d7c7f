"""The barrier at which the ranks of one machine leave a shared block.

It is not a collective of the group. A rank that is raising cannot join a collective, because the
others may be in a different one, and it cannot skip one, because they would wait for ever. Here a
rank only says that it has left, and its death says so too.
"""

import contextlib
import queue
import threading
from collections.abc import Callable

from ucx_md._base.errors import Error, UnreachableError
from ucx_md._native import core
from ucx_md._share import event_loop, offers, sockets, tickets
from ucx_md._share.links import ExportLease, Remote

_LEFT, _FAILED = 0, 1
_POLL_INTERVAL = 0.01  # seconds


class ExitBarrier:
    """Each rank has an offer that the others lease, and leaves by closing it.

    A rank that drops its barrier has left.
    """

    def __init__(self) -> None:
        self._undo = core.UndoStack()
        self._generation = core.generation()
        self._leases: dict[int, ExportLease] = {}
        self._ended: queue.SimpleQueue[Remote] = queue.SimpleQueue()

    def offer(self) -> bytes:
        """Return the ticket that the other ranks pass to `watch`."""
        self._entry = self._undo.call(offers.Entry, undo=offers.Entry.close)
        return self._entry.ticket.pack()

    def watch(self, packed: list[bytes], own_rank: int) -> None:
        for rank, ticket in enumerate(packed):
            if rank != own_rank:
                lease = ExportLease(tickets.Ticket.unpack(ticket), self._ended.put)
                self._undo.push(lease.release)
                lease.acquire()
                self._leases[rank] = lease

    def fail(self) -> None:
        """Leave without waiting, and make the other ranks' `wait` raise."""
        self._leave(_FAILED)
        self.close()

    def wait(self, make_progress: Callable[[], object]) -> None:
        """Leave, and wait until every rank has. Then raise if any of them failed or died."""
        try:
            self._leave(_LEFT)
            for lease in self._leases.values():
                while lease.remote.open:
                    make_progress()
                    with contextlib.suppress(queue.Empty):
                        self._ended.get(timeout=_POLL_INTERVAL)
        finally:
            self.close()
        for rank, lease in self._leases.items():
            if lease.remote.outcome is None:
                raise UnreachableError(f"rank {rank} exited before it had left the shared block")
            if lease.remote.outcome == _FAILED:
                raise Error(f"rank {rank} failed: it left the shared block by an exception")

    def _leave(self, outcome: int) -> None:
        if self._generation != core.generation():
            self._leases.clear()  # a forked child is no rank
            return
        self._entry.close(outcome)
        # Wait until the event loop has sent that, because the process may be about to exit.
        sent = threading.Lock()
        sent.acquire()
        event_loop.current().call_soon_threadsafe(sent.release)
        sent.acquire(timeout=sockets.TIMEOUT)

    def close(self) -> None:
        self._undo.close()
