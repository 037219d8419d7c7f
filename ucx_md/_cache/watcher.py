"""Starting the unmap watcher, once in each process."""

from ucx_md._base import options
from ucx_md._base.per_process import PerProcess
from ucx_md._native import core


class _ShortageError(Exception):
    """The process has no thread, descriptor or memory to spare just now."""


def _start() -> tuple[bool, str]:
    if not options.resolve("watcher", None, options.parse_bool, True):
        return False, "UCXMD_WATCHER switches it off"
    problem, temporary = core.start_watcher()
    if temporary:
        raise _ShortageError(problem)
    return problem is None, problem or "userfaultfd reports every unmap"


_outcome = PerProcess(_start)


# The default argument is for a finalizer at exit, which may run after the globals are cleared.
def mode(outcome: PerProcess[tuple[bool, str]] = _outcome) -> tuple[bool, str]:
    """Start the watcher if need be. Return whether it can prove an idle region fresh, and why.

    A start that fails for lack of a resource is not remembered, so the next miss tries again.
    """
    try:
        return outcome()
    except _ShortageError as shortage:
        return False, f"{shortage} (for now)"
