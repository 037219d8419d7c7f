"""Provide the driver calls that legacy and VMM handles share, and the undoing of them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ucx_md import Error, UndoStack, cuda
from ucx_md_cuda_ipc._shim import ffi, lib

HANDLE_BYTES = 64


buffer_id: Callable[[int], int] = lib.md_ipc_buffer_id


def attributes(address: int, *names: str) -> list[int]:
    """Read each `CU_POINTER_ATTRIBUTE_<name>`. They are 0 for an address that is not mapped."""
    keys = list(map(_attribute_key, names))
    return [int(value) for value in cuda.call("cuPointerGetAttributes", len(keys), keys, address)]


@functools.cache
def _attribute_key(name: str) -> Any:
    return getattr(cuda.driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")


def to_bytes(handle: Any) -> bytes:
    # Read the structure's memory directly. The bindings' accessors differ between releases, and
    # some stop at a zero byte.
    return bytes(ffi.buffer(ffi.cast("char *", handle.getPtr()), HANDLE_BYTES))


@functools.cache
def gpus() -> list[Any]:
    """List the visible GPUs by ordinal, each as an `md_ipc_gpu`."""
    found = [lib.md_ipc_describe_gpu(device) for device in range(cuda.device_count())]
    for device, gpu in enumerate(found):
        cuda.check(f"describing GPU {device}", gpu.status)
    return found


@functools.cache
def uuids() -> list[bytes]:
    return [ffi.unpack(gpu.uuid, len(gpu.uuid)) for gpu in gpus()]


def drain(device: int | None, address: int) -> None:
    """Wait for every stream, without breaking a graph capture as `cuCtxSynchronize` would."""
    with cuda.context(device, address=address):
        cuda.check("waiting for the GPU", lib.md_ipc_drain())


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

        def close_in_context() -> None:
            # After a fault every call fails, and there is nothing left to undo.
            with contextlib.suppress(Error), cuda.context(device):
                steps.close()

        self.undo = UndoStack()
        self.undo.push(close_in_context)
        self.close = self.undo.close

    def create(self, function: str, *args: object, undo: Callable[[Any], object]) -> Any:
        """Like the module's `create`, with the undo among `steps`."""
        with self.undo:
            return create(self.steps, function, *args, undo=undo)
