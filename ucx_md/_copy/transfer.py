"""`Transfer`: a copy's result. md/py/copy/transfer.c follows a queued one to its end."""

import atexit
import math

from ucx_md._base.errors import InvalidParamError
from ucx_md._copy import engine
from ucx_md._native import core


class Transfer(core.TransferBase):
    """What a copy returns: it is complete, or queued on a stream. It need not be kept.

    The copy calls make it, and `path` names the way that they chose.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, path: str) -> None:
        self._paths = path

    @property
    def path(self) -> str:
        """How the bytes went, such as "direct", "staged" or "kernel"; several join with "+".

        A copy of no bytes has "none".
        """
        return self._paths

    @property
    def nbytes(self) -> int:
        """How many bytes it moves. Tied buffers count once, and indices on the GPU all count."""
        return self._nbytes

    def done(self) -> bool:
        """Tell whether the copy has run. Raises if it failed."""
        status = self._wait(0)
        if status:
            engine.check("a queued copy", status)
        return status is not None

    def wait(self, timeout: float | None = None) -> None:
        """Return when the copy has run. Raises if it failed.

        After `timeout` seconds this raises `TimeoutError`. Then, as after Ctrl-C, the copy goes on,
        and its buffers stay in use until it has run.
        """
        if timeout is not None and not timeout >= 0:
            raise InvalidParamError(f"timeout must be 0 or more seconds, or None, not {timeout!r}")
        status = self._wait(math.inf if timeout is None else timeout)
        if status is None:
            raise TimeoutError(f"the copy of {self._nbytes} bytes has not run within {timeout} s")
        if status:
            engine.check("a queued copy", status)

    def __reduce__(self) -> tuple[object, ...]:
        if not self.done():
            raise TypeError("a Transfer cannot be pickled while it is queued; wait for it first")
        return Transfer, (self._paths,), (None, {"_nbytes": self._nbytes})

    def __repr__(self) -> str:
        return f"<Transfer by {self._paths}: {'queued' if self._pending else 'done'}>"


atexit.register(core.finish_transfers)
