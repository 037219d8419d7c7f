"""Call the driver so that Ctrl-C cannot lose the call's outcome.

cuda-python runs Python code to wrap a status, so a signal that arrives during a long call is raised
before the caller learns what the driver did. These few calls therefore go through ctypes.
"""

import contextlib
import ctypes
import functools

from ucx_md import UndoStack, cuda


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _buffer_id(address: int) -> int:
    """Return the id of the allocation at an address, or 0 if there is none."""
    attribute = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    return int(cuda.call("cuPointerGetAttributes", 1, [attribute], address)[0])


def acquire(
    undo: UndoStack, function: str, *words: int, inverse: str, address: ctypes.c_uint64
) -> int:
    """Call the driver in the current context, and return the status.

    If the call succeeds, closing `undo` calls `inverse(address)` in that memory's context. It does
    not if what the call made has ended with its context, as the address may be someone else's now.
    """
    made, release = UndoStack(), getattr(_library(), inverse)
    made_id: int | None = None
    ended = False

    def undo_call(failed: int) -> None:
        if not failed and not ended:
            cuda.check(inverse, release(address))

    def close() -> None:
        nonlocal ended
        ended = made_id is not None and _buffer_id(address.value) != made_id
        # Entering a context after a reset would create a new one, only to do nothing in it.
        with contextlib.nullcontext() if ended else cuda.context(address=address.value):
            made.close()

    undo.push(close)
    arguments = map(ctypes.c_uint64, words)
    status = int(made.call(getattr(_library(), function), *arguments, undo=undo_call))
    if not status:
        made_id = _buffer_id(address.value)
    return status
