"""What both kinds of handle need of the driver: identities, raw handles, waits and finalizers."""

import contextlib
import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from ucx_md import Error, OutOfMemoryError, cuda

HANDLE_BYTES = 64


def attributes(address: int, *names: str) -> list[int]:
    """Read `CU_POINTER_ATTRIBUTE_<name>`s. They are 0 for an address that is not mapped."""
    return [int(value) for value in cuda.call("cuPointerGetAttributes", *_keys(names), address)]


@functools.cache
def _keys(names: tuple[str, ...]) -> tuple[int, list[Any]]:
    known = cuda.driver().CUpointer_attribute
    return len(names), [getattr(known, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


def buffer_id(address: int) -> int:
    return attributes(address, "BUFFER_ID")[0]


def to_bytes(handle: Any, size: int = HANDLE_BYTES) -> bytes:
    # The bindings' own accessors differ between releases, and some stop at a zero byte.
    return ctypes.string_at(handle.getPtr(), size)


@functools.cache
def uuids() -> list[bytes]:
    """List the visible GPUs' UUIDs, by ordinal."""
    return [to_bytes(cuda.call("cuDeviceGetUuid", each), 16) for each in range(cuda.device_count())]


def drain(device: int | None, address: int) -> None:
    """Wait for every stream, without breaking a graph capture as `cuCtxSynchronize` would.

    `cuMemFree` waits for the whole context, and is the only such wait that a capture allows.
    """
    with cuda.context(device, address=address):
        try:
            scratch = cuda.call("cuMemAlloc", 1)
        except OutOfMemoryError:
            cuda.call("cuCtxSynchronize")
        else:
            cuda.call("cuMemFree", scratch)


Call = tuple[Any, ...]
"""A driver function's name, and its arguments."""
_Outcome = tuple[Any, ...]  # the status, and any value


class Owned:
    """The `value` that a driver call returns. `close()` or collection undoes the call, once.

    `undo(value)` names the call for that, and `then` runs after it. Nothing is undone in a forked
    child, or at exit.
    """

    def __init__(
        self,
        device: int,
        call: Call,
        undo: Callable[[Any], Call],
        then: Callable[[], object] = lambda: None,
    ) -> None:
        self._made: list[_Outcome] = []
        self.close = functools.partial(_undo, os.getpid(), device, self._made, [], undo, then)
        weakref.finalize(self, self.close).atexit = False
        try:
            status, *values = _record(call, self._made)
            cuda.check(call[0], int(status))
        except BaseException:
            self.close()
            raise
        self.value: Any = values[0] if values else None

    def keep(self) -> None:
        """Leave the undoing to the caller."""
        self._made.clear()


def _record(call: Call, log: list[_Outcome]) -> _Outcome:
    """Call the driver, so that `log[-1]` tells the outcome whenever Ctrl-C comes.

    It is raised as the call returns, or, if that gives only a status, from inside the bindings.
    Such a call counts as a success.
    """
    outcome = itertools.starmap(getattr(cuda.driver(), call[0]), [call[1:]])
    log.extend(itertools.chain([(0, None)], outcome))
    return log[-1]


def _undo(
    pid: int,
    device: int,
    made: list[_Outcome],
    undone: list[_Outcome],
    undo: Callable[[Any], Call],
    then: Callable[[], object],
) -> None:
    if undone or not made or made[-1][0] or os.getpid() != pid:
        return
    call = undo(made[-1][-1])
    if call[1] is not None:
        # A legacy mapping belongs to the context that opened it.
        address = int(call[1]) if call[0] == "cuIpcCloseMemHandle" else 0
        # After a fault or a device reset every call fails, and there is nothing left to undo.
        with contextlib.suppress(Error), cuda.context(device, address=address):
            if not _record(call, undone)[0]:
                then()
