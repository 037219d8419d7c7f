"""The view of an object with `__dlpack__`."""

import functools
from typing import Any

from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import TYPE_CODES, MemoryType, defined_for_dlpack, type_hooks
from ucx_md._native import core


def view_of(buffer: Any, interface: dict[str, Any] | None) -> core.View:
    # A JAX array is immutable, although its capsule does not say so. Its values may also not have
    # been computed yet, so wait for them.
    immutable = hasattr(buffer, "block_until_ready")
    if immutable:
        buffer.block_until_ready()
    stream = interface.get("stream") if interface else None
    # If the producer's stream is known, pass -1, which asks for no synchronisation. Otherwise the
    # producer makes the legacy stream wait for its own, which would break a graph capture.
    request = {} if stream is None else {"stream": -1}
    try:
        capsule = buffer.__dlpack__(max_version=(1, 0), copy=False, **request)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        capsule = buffer.__dlpack__(**request)
    readonly = immutable or bool(interface and interface["data"][1])
    return core.view_of_capsule(buffer, capsule, readonly, stream)


def type_code(device_type: int) -> int:
    """Return the code of the memory type for a DLPack device type that is not built in."""
    if defined_for_dlpack(device_type) is None:
        _load_plugins_once()
    return TYPE_CODES[MemoryType(defined_for_dlpack(device_type) or MemoryType.UNKNOWN)]


@functools.cache
def _load_plugins_once() -> None:
    type_hooks.load_plugins()
