"""Driver calls whose outcome survives a Ctrl-C.

cuda-python runs Python code to wrap a status, so a signal that arrives during a long call is raised
before the caller learns what the driver did. These few calls therefore go to the library itself.
"""

import ctypes
import functools
import itertools


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def record(statuses: list[int], symbol: str, *words: int) -> int:
    """Call the driver in the current context, and return the status, added to `statuses`."""
    function = getattr(_library(), symbol)
    # One step for the interpreter, so no interrupt can part the call from its record.
    statuses.extend(itertools.starmap(function, [tuple(map(ctypes.c_uint64, words))]))
    return statuses[-1]
