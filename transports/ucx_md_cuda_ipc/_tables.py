"""A table of live mappings, and its lock, both safe against a signal handler's exception."""

import _thread
import functools
import threading
import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class _Lock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can raise an interrupt right after a plain lock's `__enter__`, and leave it held.

    It raises none after reading an attribute.
    """

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]


def new_lock() -> _thread.RLock:
    """Return a reentrant lock. Under gevent it is gevent's, which also keeps greenlets apart."""
    standard = threading.RLock()
    return _Lock() if isinstance(standard, _thread.RLock) else standard


class WeakTable(Generic[K, V]):
    """Like a WeakValueDictionary, whose callback is Python code and so may swallow an interrupt."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return reference() if reference else None

    def values(self) -> list[V]:
        alive = (reference() for reference in self._references.copy().values())
        return [value for value in alive if value is not None]
