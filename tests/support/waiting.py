"""Wait for what another thread or process does in its own time."""

import time


def eventually(condition, seconds: float = 20) -> bool:
    """Poll `condition`, and tell whether it came true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def stays(condition) -> bool:
    """Tell whether `condition` remains true for a short while."""
    return not eventually(lambda: not condition(), 0.15)
