"""Telling an interrupt, which is whatever a signal handler raises, from a failure of the work.

The class does not tell: a handler for SIGALRM often raises `TimeoutError`, which is an `OSError`.
"""

import functools
import inspect
import signal
from types import FrameType, TracebackType


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error` if a signal handler raised it. Call this before ignoring an exception."""
    # Skip the frame that caught it. Reading that frame's variables would form a cycle with `error`.
    if error.__traceback__ and passes_handler(error.__traceback__.tb_next):
        try:
            raise error
        finally:
            del error  # the traceback has this frame, so the two would form a cycle


def passes_handler(traceback: TracebackType | None) -> bool:
    """Tell whether a traceback goes through a signal handler."""
    while traceback is not None:
        if _is_handler(traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False


def _is_handler(frame: FrameType) -> bool:
    # A handler is passed the frame that it interrupts. That identifies it even if it has replaced
    # itself, or is wrapped. One that deletes its arguments is found among those installed.
    code, caller = frame.f_code, frame.f_back
    if caller is not None and code.co_flags & inspect.CO_OPTIMIZED:
        values = frame.f_locals
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
        for name in code.co_varnames[:count]:
            if name not in values:
                return any(_code_of(signal.getsignal(n)) is code for n in signal.valid_signals())
            value = values[name]
            if value is caller or (type(value) is tuple and value and value[-1] is caller):
                return True
    return False


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
