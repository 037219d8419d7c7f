"""The event loop: one thread that serves all connections, and never waits for a peer."""

import _thread
import collections
import contextlib
import heapq
import itertools
import os
import select
import sys
import threading
import time
import types
from collections.abc import Callable

from ucx_md._base import limits
from ucx_md._base.errors import OutOfMemoryError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.per_process import PerProcess
from ucx_md._native import core
from ucx_md._share import sockets


def guarded(work: Callable[[], object]) -> None:
    """Run one job of a background thread, which must outlive the job's failure."""
    try:
        work()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)


def start_thread(name: str, run: Callable[[], object]) -> None:
    try:
        if isinstance(_thread.start_new_thread, types.BuiltinFunctionType):
            threading.Thread(target=run, name=name, daemon=True).start()
        else:
            # Under gevent, `Thread.start` lets other greenlets run, and they would pass the
            # caller's reentrant lock and start a second thread.
            _thread.start_new_thread(run, ())
    except RuntimeError as error:
        reraise_interrupt(error)
        operation = f"starting the thread that sharing needs ({error})"
        raise limits.exceeded(operation, "threads", None, None, None) from error


class EventLoop:
    """A poll loop on its own thread. Other threads may call only `call_soon_threadsafe`."""

    def __init__(self) -> None:
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._poll = select.poll()
        core.fill_standard_descriptors()
        with sockets.naming_limits("sharing"):
            self._woken, self._wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self.register(self._woken, select.POLLIN, self._run_calls)
        try:
            start_thread("ucx_md-peers", self._run)
        except OutOfMemoryError:
            os.close(self._woken)
            os.close(self._wake)
            raise

    def call_soon_threadsafe(self, work: Callable[[], object]) -> None:
        """Have the loop's thread run `work`, after the work that was given earlier.

        This takes no lock, so finalizers may call it. In a forked child it does nothing.
        """
        if self is current.existing:
            self._calls.append(work)
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b"!")

    def call_later(self, seconds: float, work: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), work))

    def register(self, fd: int, events: int, handler: Callable[[], object]) -> None:
        self._poll.register(fd, events)
        self._handlers[fd] = handler

    def unregister(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._handlers[fd]

    def _run_calls(self) -> None:
        os.read(self._woken, 4096)
        while self._calls:
            guarded(self._calls.popleft())

    def _run(self) -> None:
        while True:
            wait = max(self._timers[0][0] - time.monotonic(), 0) * 1000 if self._timers else None
            for fd, _ in self._poll.poll(wait):
                if fd in self._handlers:
                    guarded(self._handlers[fd])
            while self._timers and self._timers[0][0] <= time.monotonic():
                guarded(heapq.heappop(self._timers)[2])


current = PerProcess(EventLoop)
