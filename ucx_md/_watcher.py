"""Starting the unmap watcher, once in each process."""

from ucx_md import _core, _options
from ucx_md._per_process import PerProcess


def _start() -> tuple[bool, str]:
    wanted = _options.resolve("watcher", None, _options.parse_bool, True)
    problem = _core.start_watcher() if wanted else "UCXMD_WATCHER switches it off"
    return problem is None, problem or "userfaultfd reports every unmap"


mode = PerProcess(_start)
"""Call this to start the watcher if need be. It says whether the watcher runs, and why."""
