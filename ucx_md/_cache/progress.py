"""The progress thread, which unpins stale regions and polls queued work between calls."""

import _thread
import atexit
import time
from collections import deque
from collections.abc import Callable, Iterable

from ucx_md._base import threads
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.log import log
from ucx_md._base.per_process import PerProcess
from ucx_md._native import core

_SHORTEST_DELAY, _SWEEP_INTERVAL = 0.001, 0.1  # seconds
_REST_FACTOR = 200  # the thread rests at least this many times as long as its last sweep took
_PATIENCE = 0.05  # seconds; a check that takes longer is taken to be waiting for the GPU
_MOST_HELPERS = 4

_sleep = threads.unpatched("time").sleep
_stopping = False


class _State:
    def __init__(self) -> None:
        self.checks: deque[Callable[[], bool]] = deque()
        self.delay = _SHORTEST_DELAY  # the wait before the checks next run
        self.polling = threads.RLock()
        self.thread = core.UndoStack()  # true once the thread has started; `close` joins it
        self.running = threads.native.allocate_lock()  # taken until the thread ends
        self.running.acquire()
        self.helpers: set[_thread.LockType] = set()  # each is taken until its helper ends


_state = PerProcess(_State)


def start() -> bool:
    """Start the thread unless it runs. Return False if the system has no thread to give now.

    That is no error, because the caller's own work does not need the thread.
    """
    state = _state()
    # Use `_thread` rather than `threading`. A finalizer may call this while its own thread is
    # inside `threading` and has one of that module's locks.
    try:
        if not _stopping and not state.thread:
            state.thread.call(threads.native.start_new_thread, _run, (state,), undo=_join)
    except RuntimeError as error:
        reraise_interrupt(error)
        return False
    return True


def defer(check: Callable[[], bool]) -> None:
    """Have `check` called from time to time until it returns True. Safe in a finalizer."""
    state = _state()
    state.checks.append(check)
    if len(state.checks) == 1 or state.delay > 4 * _SHORTEST_DELAY:
        state.delay = _SHORTEST_DELAY
        core.wake_progress()


def poll() -> None:
    """Run each waiting check once, on this thread. Not for finalizers."""
    _poll(state := _state())
    # Wake the progress thread if checks remain. It may have found the queue empty while this thread
    # was running the last check, and gone to sleep without a timeout.
    if state.checks:
        core.wake_progress()


def poll_without_waiting() -> None:
    """Like `poll`, but leave behind any check that blocks.

    A check may free memory, which waits for all work on its GPU. So the checks run on a helper
    thread, and if that is held up, another one goes on with the rest.
    """
    state, held = _state(), core.UndoStack()
    lock = state.polling
    try:
        held.call(lock.acquire, True, _PATIENCE, undo=lambda got: lock.release() if got else None)
        turns = iter(range(len(state.checks)))
        for _ in range(_MOST_HELPERS):
            if not state.checks or _stopping:
                break
            running = threads.native.allocate_lock()
            running.acquire()
            try:
                threads.native.start_new_thread(_help, (state, turns, running))
            except RuntimeError as error:  # there is no thread to be had
                reraise_interrupt(error)
                _run_checks(state, turns)
                break
            if running.acquire(timeout=_PATIENCE):
                running.release()
                break
    finally:
        held.close()
    if state.checks:
        core.wake_progress()


def _help(state: _State, turns: Iterable[int], running: _thread.LockType) -> None:
    state.helpers.add(running)
    try:
        _run_checks(state, turns)
    finally:
        state.helpers.discard(running)
        running.release()
    if state.checks:
        core.wake_progress()


def _poll(state: _State) -> None:
    with state.polling:
        _run_checks(state, range(len(state.checks)))


def _run_checks(state: _State, turns: Iterable[int]) -> None:
    for _ in turns:
        try:
            check = state.checks.popleft()
        except IndexError:
            return
        done = False
        try:
            done = check()
        except Exception as error:
            reraise_interrupt(error)
            done = True
            log("a background release failed")
        finally:
            if not done:
                state.checks.append(check)


def _sweep() -> bool:
    """Check every open registration and idle GPU region; tell whether there was any."""
    while (found := core.sweep()) is None and not _stopping:
        _sleep(0)
    return bool(found)


def _run(state: _State) -> None:
    due, watching = time.monotonic() + _SWEEP_INTERVAL, True
    try:
        while not _stopping:
            try:
                pause = max(due - time.monotonic(), 0) if watching else None
                if state.checks:
                    pause, state.delay = state.delay, min(2 * state.delay, _SWEEP_INTERVAL)
                core.wait_for_work(pause)
                _poll(state)
                if not watching:
                    due, watching = time.monotonic() + _SWEEP_INTERVAL, True
                elif time.monotonic() >= due and not _stopping:
                    began = time.thread_time()
                    watching = _sweep()
                    due = time.monotonic() + max(
                        _SWEEP_INTERVAL, _REST_FACTOR * (time.thread_time() - began)
                    )
            except BaseException:
                log("the progress thread's round failed")
                _sleep(_SWEEP_INTERVAL)
    finally:
        state.running.release()


def _join(_: int) -> None:
    core.wake_progress()
    # Wait for the thread even if it has not begun to run: before Python 3.11.6, a thread that
    # starts while the interpreter exits crashes.
    _state().running.acquire(timeout=5)


@atexit.register
def _stop() -> None:
    """Stop the thread at exit, so that it is not inside a driver that is being torn down."""
    global _stopping
    _stopping = True
    _state().thread.close()
    for running in list(_state().helpers):
        running.acquire(timeout=5)
