"""For plugins: name this process in a key, and pass descriptors to whoever holds the key."""

from collections.abc import Callable

import ucx_md._api  # noqa: F401  (it fills the table of callbacks)
from ucx_md._native import core
from ucx_md._share import offers
from ucx_md._share.fetching import fetch
from ucx_md._share.tickets import is_local, origin, require_local

__all__ = ["Offer", "fetch", "is_local", "origin", "require_local"]


class Offer:
    """Descriptors for any process of this user that presents `ticket` to `fetch`.

    `produce(index)` runs on a background thread for each request. It returns a new descriptor,
    which is closed once sent, or raises. The first offer starts that thread and its socket.
    The offer ends at `close()`, or when it is collected. A ticket starts with `origin()`.
    """

    def __init__(self, produce: Callable[[int], int]) -> None:
        self._undo = core.UndoStack()
        entry = offers.Entry(produce)
        self._undo.push(entry.close)
        self.ticket = entry.ticket.pack()

    def close(self) -> None:
        """Refuse new requests. Safe in a finalizer; does nothing in a forked child."""
        self._undo.close()
