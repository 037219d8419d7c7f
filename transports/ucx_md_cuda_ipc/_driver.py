"""Provide the driver calls that legacy and VMM handles share, and the undoing of them."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ucx_md import Error, OutOfMemoryError, UndoStack, cuda

HANDLE_BYTES = 64


def attribute(address: int, name: str) -> int:
    """Read `CU_POINTER_ATTRIBUTE_<name>`. It is 0 for an address that is not mapped."""
    read, key = _reader(name)
    status, value = read(key, address)
    return attributes(address, name)[0] if status else int(value)


@functools.cache
def _reader(name: str) -> tuple[Any, Any]:
    # Through the bindings, the call for one attribute is much faster than that for several. But it
    # fails for an address that is not mapped.
    driver = cuda.driver()
    key = getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return driver.cuPointerGetAttribute, key


def attributes(address: int, *names: str) -> list[int]:
    """Like `attribute`, for several."""
    keys = [_reader(name)[1] for name in names]
    return [int(value) for value in cuda.call("cuPointerGetAttributes", len(keys), keys, address)]


def buffer_id(address: int) -> int:
    return attribute(address, "BUFFER_ID")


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


def create(steps: UndoStack, function: str, *args: object, undo: Callable[[Any], object]) -> Any:
    """Call a function that returns one value, and record `undo(value)` if it succeeds."""
    call = getattr(cuda.driver(), function)
    status, value = steps.call(call, *args, undo=lambda out: out[0] or undo(out[1]))
    if status:
        cuda.check(function, int(status))
    return value


class Owned:
    """Resources that driver calls have made on one GPU.

    `steps` has the calls that release them. `undo` runs those, last first and in the right context,
    at `close()`, at collection, or when a `with` block on it raises.
    """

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

    def create(self, function: str, *args: object, undo: Callable[[Any], object]) -> Any:
        """Like the module's `create`, with the undo among `steps`."""
        with self.undo:
            return create(self.steps, function, *args, undo=undo)
