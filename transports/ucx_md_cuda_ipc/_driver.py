"""What both kinds of handle need of the driver: identities, raw handles, waits and finalizers."""

import contextlib
import ctypes
import functools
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


def when_collected(owner: object, undo: Callable[..., object], *args: object) -> None:
    """Run `undo` after `owner`'s last reference has gone, unless in a forked child or at exit."""
    pid = os.getpid()

    def finalize() -> None:
        # After a fault or a device reset every call fails, and there is nothing left to undo.
        with contextlib.suppress(Error):
            if os.getpid() == pid:
                undo(*args)

    weakref.finalize(owner, finalize).atexit = False
