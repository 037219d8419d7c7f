"""Leave the process short of file descriptors."""

import contextlib
import os
import resource


@contextlib.contextmanager
def only_free(count: int):
    """Leave only `count` descriptors to open during a `with` block."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A new descriptor gets the lowest free number, so `count` numbers are free below the last one.
    lowest = [os.open("/", os.O_PATH) for _ in range(count + 1)]
    for fd in lowest:
        os.close(fd)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest[-1], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
