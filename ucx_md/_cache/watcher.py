"""Starting the unmap watcher, once in each process."""

from ucx_md._base import options
from ucx_md._base.per_process import PerProcess
from ucx_md._native import core


def _start() -> tuple[bool, str]:
    wanted = options.resolve("watcher", None, options.parse_bool, True)
    problem = core.start_watcher() if wanted else "UCXMD_WATCHER switches it off"
    return problem is None, problem or "userfaultfd reports every unmap"


mode = PerProcess(_start)
"""Call this to start the watcher if need be. It returns whether the watcher runs, and why."""
