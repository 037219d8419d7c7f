"""Provide the driver calls that legacy and VMM handles share, and the undoing of them."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, Self

from ucx_md import Error, OutOfMemoryError, UndoStack, cuda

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
    # Read the structure's memory directly. The bindings' accessors differ between releases, and
    # some stop at a zero byte.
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


class Owned:
    """Resources that driver calls have made on one GPU.

    `steps` has the calls that release them. `undo` runs those, last first and in the right context,
    at `close()`, at collection, or when a `with` block on it raises.
    """

    value: Any  # what the latest `create` returned

    def __init__(self, device: int) -> None:
        self.steps = steps = UndoStack()
        # A legacy mapping must be closed in the context that opened it, which is found by the
        # mapping's address. The address is in a list so that the step need not refer to `self`,
        # which would keep it alive.
        self.mapped_at = mapped = [0]

        def close_in_context() -> None:
            # After a fault every call fails, and there is nothing left to undo.
            with contextlib.suppress(Error), cuda.context(device, address=mapped[0]):
                steps.close()

        self.undo = UndoStack()
        self.undo.push(close_in_context)
        self.close = self.undo.close

    def create(self, function: str, *args: object, undo: Callable[[Any], object]) -> Self:
        """Call a function that returns a `value`, and record `undo(value)` if it succeeds."""
        with self.undo:
            call = getattr(cuda.driver(), function)
            status, self.value = self.steps.call(
                call, *args, undo=lambda out: out[0] or undo(out[1])
            )
            cuda.check(function, int(status))
        return self
