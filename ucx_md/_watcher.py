"""Starting the unmap watcher."""

from ucx_md import _core, options

_modes: dict[int, tuple[bool, str]] = {}


def mode() -> tuple[bool, str]:
    """Start the watcher if this process has not tried yet; say whether it runs, and why."""
    generation = _core.generation()
    if generation not in _modes:
        wanted = options.resolve("watcher", None, options.parse_bool, True)
        problem = _core.start_watcher() if wanted else "UCXMD_WATCHER switches it off"
        _modes[generation] = problem is None, problem or "userfaultfd reports every unmap"
    return _modes[generation]
