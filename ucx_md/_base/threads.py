"""The system's own threads, and a lock that neither an interrupt nor the exit leaves stuck."""

# `import ucx_md` loads this module, so it imports only what the interpreter has already loaded.
import _imp
import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def unpatched(name: str) -> "Any":
    """Return a new instance of a built-in module, in which no library has replaced anything.

    gevent and eventlet turn threads into coroutines, and one that blocks in C stops all the others.
    """
    spec = __import__(name).__spec__
    if name not in sys.builtin_module_names or spec is None:
        return sys.modules[name]
    module = _imp.create_builtin(spec)
    _imp.exec_builtin(module)
    return module


native = unpatched("_thread")


class RLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock for `with` blocks."""

    # Python 3.14 runs signal handlers when a call of C returns, even between `__enter__` and its
    # block, which leaves a plain lock held. It runs none after reading an attribute.
    _acquired = property(_thread.RLock.acquire)
    _is_finalizing = staticmethod(sys.is_finalizing)  # the module's names are cleared at exit

    def __enter__(self) -> bool:  # type: ignore[override]
        # At exit, a daemon thread that has the lock never runs again, so take the lock from it.
        if self._is_finalizing() and not self._is_owned():  # type: ignore[attr-defined]
            self._at_fork_reinit()  # type: ignore[attr-defined]
        return self._acquired  # type: ignore[no-any-return]
