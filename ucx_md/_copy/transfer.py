"""`Transfer`: following a queued copy to its end."""

import atexit
import contextlib
import weakref
from typing import Any

from ucx_md._base.errors import StaleError
from ucx_md._cache import progress
from ucx_md._cuda import constants, cuda
from ucx_md._native import core
from ucx_md._native.api import lib


class Transfer:
    """A copy that is complete, or queued on a stream. It need not be kept or waited for."""

    __slots__ = ("__weakref__", "_generation", "_in_flight", "_path", "_request", "_status")
    _generation: int

    def __init__(self, path: str) -> None:
        self._path = path
        self._request: Any = None
        self._in_flight: core.InFlightCopy | None = None
        self._status = 0

    @property
    def path(self) -> str:
        """How the bytes went, such as "direct", "staged" or "kernel"; several join with "+"."""
        return self._path

    def done(self) -> bool:
        """Tell whether the copy has run. Raises if it failed."""
        done = self._poll()
        cuda.check("a queued copy", self._status)
        return done

    def wait(self) -> None:
        """Return when the copy has run. Raises if it failed."""
        self._poll(wait=True)
        cuda.check("a queued copy", self._status)

    def _follow(self, request: Any, in_flight: core.InFlightCopy) -> None:
        """Keep a queued copy's buffers until it has run, whether or not anyone waits for it."""
        self._generation = core.generation()
        self._request, self._in_flight = request, in_flight
        _queued.add(self)
        progress.defer(self._poll)

    def _poll(self, wait: bool = False) -> bool:
        request, in_flight = self._request, self._in_flight
        if request is None or in_flight is None:
            return True
        if self._generation != core.generation():
            raise StaleError("this copy was queued by the parent process")
        status = lib.md_copy_request_poll(request, wait)
        if status == constants.NOT_READY:
            return False
        self._status = status
        in_flight.close()
        self._request = None
        return True

    def __repr__(self) -> str:
        return f"<Transfer by {self._path}: {'done' if self._request is None else 'queued'}>"


_queued: "weakref.WeakSet[Transfer]" = weakref.WeakSet()


@atexit.register
def _finish_queued() -> None:
    """Wait for queued copies at exit, before the interpreter frees the buffers that they use."""
    for transfer in list(_queued):
        with contextlib.suppress(StaleError):
            transfer._poll(wait=True)
