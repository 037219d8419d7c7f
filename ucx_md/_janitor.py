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
_running = _thread.allocate_lock()
_polling = _thread.RLock()
_stopping = False
_thread_id = 0
_delay = _SOONEST


def start() -> bool:
    """Start the thread. False if none can be had now, which is no reason to refuse a call."""
    # Not through `threading`, whose locks a finalizer on this very thread may be holding.
    try:
        if not _stopping:
            _thread.start_new_thread(_run, ())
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
    if _checks and _thread.get_ident() != _thread_id:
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
    global _delay, _thread_id
    _thread_id = _thread.get_ident()
    due, watching = time.monotonic() + _ROUND, True
    with _running:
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


@atexit.register
def _stop() -> None:
    """Keep the thread out of drivers while the process tears them down."""
    global _stopping
    _stopping = True
    _core.wake_janitor()
    _running.acquire(timeout=5)


_inherited: list[object] = []


def _after_fork() -> None:
    global _checks, _polling, _running
    _inherited.append(_checks)  # never run, and never collected
    _checks, _polling, _running = deque(), _thread.RLock(), _thread.allocate_lock()


os.register_at_fork(after_in_child=_after_fork)
