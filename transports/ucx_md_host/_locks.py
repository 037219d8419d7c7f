"""Lock pages with mlock, and keep each page locked for as long as any lock covers it.

The kernel does not count locks: one munlock undoes every mlock of a page.

There is no mutex here, because a finalizer must not wait for one, and `close` must not leave its
work to another thread. The state is immutable. A change is worked out from one state, and is stored
only if that is still the current one. A change that another has overtaken starts over.
"""

import errno
import functools
import os
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from ucx_md import DriverError, Error, InvalidParamError, UndoStack, limits
from ucx_md_host import _intervals, _kernel
from ucx_md_host._intervals import Interval, Tree

_UNLOCK_STEP = 8 << 20  # the most that one munlock covers, as it holds up the other threads


class _State(NamedTuple):
    locks: Tree
    # The pages under those locks that other code had locked first. They are never unlocked here.
    foreign: Tree


@dataclass(eq=False, slots=True)
class _Lock:
    """One caller's lock. `interval` is what it still has in the state."""

    interval: Interval | None = None


_state = _State(None, None)
_unfinished: set[_Lock] = set()  # the locks whose mlock may not have succeeded yet
_for_reading: set[_Lock] = set()  # the locks that may have left their pages to be copied on write


class _OvertakenError(Exception):
    """The state changed while a change to it was being worked out."""


def _overtaken() -> NoReturn:
    raise _OvertakenError


def _store(before: _State, after: _State, lock: _Lock, interval: Interval | None) -> bool:
    """Store a new state and the lock's part in it, unless the state has changed since `before`."""
    global _state
    change = after, interval
    try:
        # This is one line that allocates nothing, so no other thread, signal handler, finalizer or
        # tracer can run between the comparison and the assignments.
        _state, lock.interval = change if _state is before else _overtaken()
    except _OvertakenError:
        return False
    return True


def _count(lock: _Lock, start: int, end: int) -> None:
    """Add a lock to the state, and note which of its new pages other code has locked."""
    interval = _intervals.new(start, end)
    while lock.interval is None:
        before = _state
        foreign = before.foreign
        for gap in _intervals.gaps(before.locks, start, end):
            for part in _kernel.uniform_parts(*gap) if _kernel.has_locked_page(*gap) else ():
                if _kernel.has_locked_page(*part):
                    foreign = _intervals.add(foreign, _intervals.new(*part))
        _store(before, _State(_intervals.add(before.locks, interval), foreign), lock, interval)


def _unlock(before: _State, start: int, end: int) -> None:
    """Unlock pages, unless the state has changed since `before`."""
    if _state is before and _kernel.munlock_holding_gil(start, end - start):
        # munlock stops at the first unmapped page, so unlock each mapping by itself.
        for low, high in _kernel.uniform_parts(start, end):
            if _state is before:
                _kernel.munlock_holding_gil(low, high - low)


def _lock_again(lock: Interval, start: int, end: int) -> None:
    """Restore the locks that others have added to a range while it was being unlocked.

    A tracer, or Python 3.11's collector, can run code even between a comparison and a call.
    """
    others = _intervals.remove(_state.locks, lock)
    for low, high in [*_intervals.gaps(others, start, end), (end, end)]:
        if start < low:
            _kernel.lock(start, low, writable=False)
        start = high


def _release(lock: _Lock) -> None:
    """Unlock the pages that no other lock covers. Releasing twice is harmless.

    The lock shrinks from its start, a step at a time, so that starting over loses little work.
    """
    while True:
        before, interval = _state, lock.interval
        if interval is None:
            break
        others, foreign = _intervals.remove(before.locks, interval), before.foreign
        start, end = next(_intervals.gaps(others, *interval[:2]), (interval[1], interval[1]))
        theirs = _intervals.first_past(foreign, start) if start < end else None
        ours = start < end and not (theirs and theirs[0] <= start)
        if ours:
            end = min(end, start + _UNLOCK_STEP, theirs[0] if theirs else end)
            _unlock(before, start, end)
        elif theirs:
            end, foreign = min(end, theirs[1]), _intervals.remove(foreign, theirs)
            for low, high in (theirs[0], start), (end, theirs[1]):
                if low < high:
                    foreign = _intervals.add(foreign, _intervals.new(low, high))
        rest = _intervals.new(end, interval[1]) if end < interval[1] else None
        after = _State(_intervals.add(others, rest) if rest else others, foreign)
        if not _store(before, after, lock, rest) and ours:
            _lock_again(interval, start, end)
    _unfinished.discard(lock)
    _for_reading.discard(lock)


def _locked_already(lock: _Lock, start: int, end: int) -> int:
    """Return the address up to which a range needs no mlock, as earlier locks are still in force.

    mlock visits every page, locked or not. The kernel is asked too, because pages may have been
    unmapped and replaced since they were locked.
    """
    if end - start <= _kernel.FEW_PAGES or lock.interval is None:
        return start
    before = _state
    others = _intervals.remove(before.locks, lock.interval)
    covered, _ = next(_intervals.gaps(others, start, end), (end, end))
    foreign = _intervals.first_past(before.foreign, start)
    covered = min(covered, foreign[0]) if foreign else covered  # it may be locked only on fault
    if covered - start <= _kernel.FEW_PAGES or len(_unfinished) > 1:
        return start
    cursor = start
    for low, high in _kernel.query_mappings(start, covered) or ():
        if low > cursor or not _kernel.has_locked_page(low, high):
            break
        cursor = high
    return cursor if _state is before else start


def acquire(undo: UndoStack, start: int, end: int, writable: bool) -> None:
    """Lock pages until `undo` is closed."""
    operation = f"locking {end - start} bytes at {start:#x}"
    limits.check_pinnable(operation, start, end - start)
    lock = _Lock()
    undo.push(lambda: _release(lock))
    _unfinished.add(lock)
    if not writable:
        _for_reading.add(lock)
    _count(lock, start, end)
    first = start if writable and _for_reading else _locked_already(lock, start, end)
    if first < end and (error := _kernel.lock(first, end, writable)):
        # Release first, so that the error's figure for locked memory leaves this range out.
        undo.close()
        raise _explain(operation, start, end, error)
    _unfinished.discard(lock)


def _explain(operation: str, start: int, end: int, error: int) -> Error:
    if not _kernel.is_mapped(start, end):
        return InvalidParamError(f"{operation} failed: not all of them are mapped")
    if error in (errno.ENOMEM, errno.EPERM):
        refusal = limits.memlock_exceeded(operation, end - start)
        if refusal.available is not None and refusal.available < end - start:
            return refusal
    # Locking a part of a mapping splits it, which fails once vm.max_map_count is used up.
    if error in (errno.ENOMEM, errno.EAGAIN):
        refusal = limits.ram_exceeded(operation, end - start)
        if refusal.limit == "mappings":
            return refusal
    return DriverError(
        f"{operation} failed: {os.strerror(error)}; some pages may be inaccessible, or lie past "
        "the end of their file",
        code=error,
    )


# A child inherits no locks. These hooks are C functions, so no signal handler can cut them short.
os.register_at_fork(after_in_child=functools.partial(globals().update, _state=_state))
os.register_at_fork(after_in_child=_unfinished.clear)
os.register_at_fork(after_in_child=_for_reading.clear)
