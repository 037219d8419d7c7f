"""The background thread that releases what has gone stale or finished while nobody called."""

import _thread
import atexit
import os
import time
from collections import deque
from collections.abc import Callable

from ucx_md import _core, _faults

_SOONEST, _ROUND = 0.001, 0.1  # seconds
_DUTY = 200  # it rests this many times as long as its last round took

_checks: deque[Callable[[], bool]] = deque()
_thread_ids: list[int] = []  # empty, or the thread's
_running = _thread.allocate_lock()  # taken from the start, and released when the thread ends
_running.acquire()
_polling = _thread.RLock()
_stopping = False
_delay = _SOONEST


def start() -> bool:
    """Start the thread. False if none can be had now, which is no reason to refuse a call."""
    # Not through `threading`, whose locks a finalizer on this very thread may be holding.
    try:
        if not _stopping and not _thread_ids:
            # One step for the interpreter, so no interrupt can part the start from its record.
            _thread_ids.extend(map(_thread.start_new_thread, [_run], [()]))
    except RuntimeError:
        return False
    return True


def later(check: Callable[[], bool]) -> None:
    """Have `check` called from time to time until it returns True. Safe in a finalizer."""
    global _delay
    _checks.append(check)
    if len(_checks) == 1 or _delay > 4 * _SOONEST:
        _delay = _SOONEST
        _core.wake_janitor()


def poll() -> None:
    """Run each waiting check once, on this thread. Not for finalizers."""
    with _polling:
        _poll()
    # The janitor may have seen no check, while this thread had the last one in hand.
    if _checks and _thread.get_ident() not in _thread_ids:
        _core.wake_janitor()


def _poll() -> None:
    for _ in range(len(_checks)):
        try:
            check = _checks.popleft()
        except IndexError:
            return
        done = False
        try:
            done = check()
        except Exception:
            done = True
            _faults.log("a background release failed")
        finally:
            if not done:
                _checks.append(check)


def _sweep() -> bool:
    """Check every open registration and idle GPU region; tell whether there was any."""
    while (found := _core.sweep()) is None and not _stopping:
        time.sleep(0)
    return bool(found)


def _run() -> None:
    global _delay
    due, watching = time.monotonic() + _ROUND, True
    try:
        while not _stopping:
            try:
                pause = max(due - time.monotonic(), 0) if watching else None
                if _checks:
                    pause, _delay = _delay, min(2 * _delay, _ROUND)
                _core.rest(pause)
                poll()
                if not watching:
                    due, watching = time.monotonic() + _ROUND, True
                elif time.monotonic() >= due and not _stopping:
                    began = time.thread_time()
                    watching = _sweep()
                    due = time.monotonic() + max(_ROUND, _DUTY * (time.thread_time() - began))
            except BaseException:
                _faults.log("the janitor's round failed")
                time.sleep(_ROUND)
    finally:
        _running.release()


@atexit.register
def _stop() -> None:
    """Keep the thread out of drivers while the process tears them down."""
    global _stopping
    _stopping = True
    if _thread_ids:
        _core.wake_janitor()
        # Also if it has yet to run: before 3.11.6, a thread that starts during the exit crashes.
        _running.acquire(timeout=5)


_inherited: list[object] = []


def _after_fork() -> None:
    global _checks, _polling, _running
    _inherited.append(_checks)  # never run, and never collected
    _checks, _polling, _running = deque(), _thread.RLock(), _thread.allocate_lock()
    _running.acquire()
    _thread_ids.clear()


os.register_at_fork(after_in_child=_after_fork)
