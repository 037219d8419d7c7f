"""Loading code on first use, safely against a fork on another thread.

A child that is forked in the middle of another thread's import inherits that module's lock, and
hangs when it imports the module itself. So each thread holds a lock while it loads, and a fork
waits for those locks. Loaders do not wait for one another, because they also take Python's import
locks, in any order.
"""

import os
import sys
import time

from ucx_md._base import fork_hooks, threads

# `import ucx_md` loads this module and must stay fast. So this module imports only what the
# interpreter has already loaded, which `typing` is not.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The seconds that a fork waits for a loader, which may itself be waiting for the forking thread.
_FORK_TIMEOUT = 10

_forking = threads.RLock()  # held across a fork, so that no new load begins
_loaders: dict[int, threads.RLock] = {}  # by thread
_modules: "dict[str, Any]" = {}


def load(function: "Callable[..., Any]", *args: object) -> "Any":
    """Call a function that imports code or starts a driver. A fork waits until it returns."""
    thread, lock = threads.native.get_ident(), threads.RLock()
    if thread in _loaders:
        return function(*args)
    try:
        with lock:
            with _forking:
                _loaders[thread] = lock
            return function(*args)
    finally:
        _loaders.pop(thread, None)


def import_module(name: str) -> "Any":
    """Import a module through `load`."""
    if name not in _modules:
        _modules[name] = load(__import__, name, None, None, ["__name__"])
    return _modules[name]


class LazyModule:
    """Stands in for a module, and imports it when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> "Any":
        return getattr(import_module(self._name), attribute)


def _is_being_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _before_fork() -> None:
    # A program's own `import ucx_md.cuda` does not go through `load`, so ask the import system.
    deadline = time.monotonic() + _FORK_TIMEOUT
    while threads.native.get_ident() not in _loaders and time.monotonic() < deadline:
        if not any(_is_being_imported(n) for n in list(sys.modules) if n.startswith("ucx_md")):
            break
        time.sleep(0.002)
    if not _forking._is_owned():  # type: ignore[attr-defined]  # an interrupt repeats this hook
        _forking.acquire()
    for thread, lock in _loaders.copy().items():
        if thread != threads.native.get_ident() and lock.acquire(timeout=_FORK_TIMEOUT):
            lock.release()


# The hooks that run afterwards are C functions, in which no signal handler can run.
os.register_at_fork(after_in_child=_loaders.clear)
os.register_at_fork(
    before=fork_hooks.protected(_before_fork),
    after_in_parent=_forking.release,
    after_in_child=_forking._at_fork_reinit,  # type: ignore[attr-defined]
)
