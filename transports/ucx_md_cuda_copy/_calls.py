"""Call the driver so that Ctrl-C cannot lose the call's outcome.

cuda-python runs Python code to wrap a status, so a signal that arrives during a long call is raised
before the caller learns what the driver did. These few calls therefore go through ctypes.
"""

import ctypes
import functools

from ucx_md import UndoStack, cuda


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def acquire(
    undo: UndoStack, function: str, *words: int, inverse: str, address: ctypes.c_uint64
) -> int:
    """Call the driver in the current context, and return the status.

    If the call succeeds, closing `undo` calls `inverse(address)` in that memory's context.
    """
    made, release = UndoStack(), getattr(_library(), inverse)

    def undo_call(failed: int) -> None:
        status = 0 if failed else release(address)
        # "Not registered" is no failure: the pin ended when its context was destroyed.
        if status and status != cuda.driver().CUresult.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED:
            cuda.check(inverse, status)

    def close() -> None:
        with cuda.context(address=address.value):
            made.close()

    undo.push(close)
    arguments = map(ctypes.c_uint64, words)
    return int(made.call(getattr(_library(), function), *arguments, undo=undo_call))
