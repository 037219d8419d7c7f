"""State that belongs to one process, and that a forked child makes afresh."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from ucx_md._base import fork_hooks, threads

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Call an instance to get this process's object, which `make` builds on first use.

    A forked child builds its own. It keeps its parent's object alive but never uses it, because
    that object's locks may be taken, and its finalizers would release what the parent needs.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threads.RLock()
        self._inherited: list[T | None] = []
        self.existing: T | None = None
        os.register_at_fork(after_in_child=fork_hooks.protected(self._after_fork))

    def _after_fork(self) -> None:
        self._inherited.append(self.existing)
        self._lock, self.existing = threads.RLock(), None

    def __call__(self) -> T:
        if self.existing is None:
            with self._lock:
                if self.existing is None:
                    self.existing = self._make()
        return self.existing
