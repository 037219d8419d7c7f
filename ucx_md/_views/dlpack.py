"""The view of an object with `__dlpack__`."""

from typing import Any

from ucx_md._native import core


def view_of(buffer: Any, interface: dict[str, Any] | None) -> core.View:
    # JAX arrays are immutable, which their capsules do not say, and may be still to compute.
    immutable = hasattr(buffer, "block_until_ready")
    if immutable:
        buffer.block_until_ready()
    stream = interface.get("stream") if interface else None
    # Without -1 the producer makes the legacy stream wait, which would break its capture.
    request = {} if stream is None else {"stream": -1}
    try:
        capsule = buffer.__dlpack__(max_version=(1, 0), copy=False, **request)
    except (TypeError, ValueError):
        capsule = buffer.__dlpack__(**request)
    readonly = immutable or bool(interface and interface["data"][1])
    return core.view_of_capsule(buffer, capsule, readonly, stream)
