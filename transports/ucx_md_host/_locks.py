"""Lock pages with mlock, and count the locks on each page.

The kernel does not count them: one munlock undoes every mlock of a page.
"""

import _thread
import bisect
import ctypes
import errno
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ucx_md import DriverError, Error, InvalidParamError, UndoStack, limits

_MS_ASYNC, _MS_INVALIDATE = 1, 2
_MLOCK_ONFAULT, _MADV_POPULATE_READ = 1, 22
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True, eq=False, slots=True)
class PageLock:
    """One caller's lock on a range of pages. Equal ranges are still different locks."""

    start: int
    end: int


class _Segment(NamedTuple):
    """A run of pages that are all under the same locks."""

    start: int
    end: int
    locks: frozenset[PageLock]
    # True if other code had locked the pages first. They are then never unlocked here.
    foreign: bool


# The segments are sorted and disjoint. Each change is one assignment, so that an interrupt cannot
# leave half of it. A finalizer or a signal handler may add a lock while the same thread is working
# out a change. `_additions` reveals that, and the change then starts over.
_segments: list[_Segment] = []
_released: deque[PageLock] = deque()  # released, but still in `_segments`
_mutex = _thread.RLock()
_additions = 0


def _call(function: str, start: int, end: int, *flags: int) -> int:
    """Return 0 or the error number."""
    failed = getattr(_libc, function)(ctypes.c_void_p(start), ctypes.c_size_t(end - start), *flags)
    return ctypes.get_errno() if failed else 0


def _mappings(start: int, end: int) -> Iterator[tuple[int, int]]:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            low, high = (int(edge, 16) for edge in line.split(maxsplit=1)[0].split(b"-"))
            if low < end and start < high:
                yield max(low, start), min(high, end)


def _is_locked(start: int, end: int) -> bool:
    return _call("msync", start, end, _MS_INVALIDATE) == errno.EBUSY


def _new_segments(start: int, end: int, lock: PageLock) -> list[_Segment]:
    """Describe pages that no segment covers yet, and note which of them other code has locked."""
    locks = frozenset({lock})
    if not _is_locked(start, end):
        return [_Segment(start, end, locks, False)]
    return [_Segment(*part, locks, _is_locked(*part)) for part in _mappings(start, end)]


def _overlapping(lock: PageLock) -> slice:
    return slice(
        bisect.bisect_right(_segments, lock.start, key=lambda segment: segment.end),
        bisect.bisect_left(_segments, lock.end, key=lambda segment: segment.start),
    )


def _count(lock: PageLock) -> bool:
    """Add a lock to the segments. Return False if the change must start over."""
    global _additions
    additions = _additions
    place, cursor = _overlapping(lock), lock.start
    counted: list[_Segment] = []
    for old in _segments[place]:
        if cursor < old.start:
            counted += _new_segments(cursor, old.start, lock)
        edges = (old.start, max(old.start, lock.start), min(old.end, lock.end), old.end)
        for index, (start, end) in enumerate(itertools.pairwise(edges)):
            if start < end:
                locks = old.locks | {lock} if index == 1 else old.locks
                counted.append(_Segment(start, end, locks, old.foreign))
        cursor = old.end
    if cursor < lock.end:
        counted += _new_segments(cursor, lock.end, lock)
    if additions != _additions:
        return False
    _segments[place] = counted
    _additions += 1
    return True


def _uncount(lock: PageLock) -> bool:
    """Remove a lock, and unlock the pages that only it covered. Return False to start over."""
    additions = _additions
    place = _overlapping(lock)
    # Include the two neighbouring segments, so that those which this lock split can join again.
    place = slice(max(place.start - 1, 0), place.stop + 1)
    kept: list[_Segment] = []
    for start, end, locks, foreign in _segments[place]:
        locks -= {lock}
        if locks and kept and kept[-1][1:] == (start, locks, foreign):
            start = kept.pop().start
        if locks:
            kept.append(_Segment(start, end, locks, foreign))
        elif not foreign and _call("munlock", start, end):
            # munlock stops at the first unmapped page, so unlock each mapping by itself.
            for part in _mappings(start, end):
                _call("munlock", *part)
    if additions == _additions:
        _segments[place] = kept
        return True
    # A lock was added meanwhile, and its pages may be among those just unlocked: lock them again.
    for segment in _segments[_overlapping(lock)]:
        _call("mlock", segment.start, segment.end)
    return False


def _uncount_released() -> bool:
    while _released:
        if _uncount(_released[0]):
            _released.popleft()
    return True


def _under_mutex(attempt: Callable[[], bool], wait: bool = True) -> bool:
    """Repeat `attempt` until it succeeds. Return False if the mutex is taken and `wait` is off."""
    # A `with` block would not do: on Python 3.14 an interrupt can leave its lock held.
    held = UndoStack()
    try:
        taken = held.call(_mutex.acquire, wait, undo=lambda taken: _mutex.release() if taken else 0)
        # At exit, a daemon thread that has the mutex never runs again, so go on without it.
        if not taken and not sys.is_finalizing():
            return False
        while not attempt():
            pass
        return True
    finally:
        held.close()


def _drain() -> None:
    # The thread that has the mutex calls this after releasing it, so a finalizer need not wait for
    # the mutex.
    while _released and not _mutex._is_owned():  # type: ignore[attr-defined]
        if not _under_mutex(_uncount_released, wait=False):
            return


def _release(lock: PageLock) -> None:
    """Unlock the pages that no other lock covers. Releasing twice is harmless."""
    _released.append(lock)
    _drain()


def _lock_for_reading(start: int, end: int) -> bool:
    """Lock pages as a read would bring them in. Return False if that fails, as before Linux 5.14.

    A plain mlock brings writable pages in as a write would, which copies those of a private file
    mapping into anonymous memory.
    """
    return (
        hasattr(_libc, "mlock2")
        and not _call("mlock2", start, end, _MLOCK_ONFAULT)
        and not _call("madvise", start, end, _MADV_POPULATE_READ)
    )


def acquire(undo: UndoStack, start: int, end: int, writable: bool = True) -> None:
    """Lock pages until `undo` is closed."""
    operation = f"locking {end - start} bytes at {start:#x}"
    limits.check_pinnable(operation, start, end - start)
    lock = PageLock(start, end)
    undo.push(lambda: _release(lock))
    _under_mutex(lambda: _count(lock), wait=not sys.is_finalizing())
    _drain()
    # Lock the whole range, even pages that are counted already: they may have been unmapped and
    # replaced since they were locked.
    if not writable and _lock_for_reading(start, end):
        return
    if error := _call("mlock", start, end):
        # Release first, so that the error's figure for locked memory leaves this range out.
        undo.close()
        raise _explain(operation, lock, error)


def _explain(operation: str, lock: PageLock, error: int) -> Error:
    if _call("msync", lock.start, lock.end, _MS_ASYNC) == errno.ENOMEM:
        return InvalidParamError(f"{operation} failed: not all of them are mapped")
    if error in (errno.ENOMEM, errno.EPERM):
        refusal = limits.memlock_exceeded(operation, lock.end - lock.start)
        if refusal.available is not None and refusal.available < lock.end - lock.start:
            return refusal
    return DriverError(
        f"{operation} failed: {os.strerror(error)}; some pages may be inaccessible, or lie past "
        "the end of their file",
        code=error,
    )


# A child inherits no locks. These hooks are C functions, so no signal handler can cut them short.
os.register_at_fork(after_in_child=_mutex._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_segments.clear)
os.register_at_fork(after_in_child=_released.clear)
