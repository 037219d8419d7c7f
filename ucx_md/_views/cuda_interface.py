"""The view of an object with `__cuda_array_interface__`."""

from typing import Any

from ucx_md._base.errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.ranges import dense_strides
from ucx_md._base.types import MemoryType
from ucx_md._domains import detection
from ucx_md._native import core


def read(buffer: Any) -> dict[str, Any] | None:
    """Return an object's CUDA array interface, or None if it has no usable one."""
    try:
        interface = buffer.__cuda_array_interface__
    except Exception as error:  # libraries raise any kind of error for what the interface lacks
        reraise_interrupt(error)
        return None
    return interface if isinstance(interface, dict) else None


def _itemsize(typestr: str) -> int:
    count = int(typestr[2:].partition("[")[0])
    return 4 * count if typestr[1] == "U" else count  # text is counted in characters


def _has_objects(descr: object) -> bool:
    """Search a type string, or a record's list of fields, for Python objects."""
    if isinstance(descr, list):
        return any(_has_objects(field[1]) for field in descr)
    return isinstance(descr, str) and descr.lstrip("<>|=").startswith("O")


def view_of(buffer: Any, interface: dict[str, Any]) -> core.View:
    if _has_objects(interface.get("typestr")) or _has_objects(interface.get("descr")):
        raise TypeError("an array of Python objects is no buffer of bytes")
    try:
        (address, readonly), shape = interface["data"], tuple(map(int, interface["shape"]))
        address, itemsize = int(address or 0), _itemsize(interface["typestr"])
        strides = interface.get("strides")
        if strides is None:
            strides = dense_strides(shape, itemsize)
        if len(strides) != len(shape) or not (address or 0 in shape):
            raise ValueError("its address, shape and strides do not agree")
    except (KeyError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise InvalidParamError(f"a malformed __cuda_array_interface__: {error}") from None
    if interface.get("mask") is not None:
        raise UnsupportedError("a masked array is no range of bytes; pass its data")
    mem_type, device = (MemoryType.CUDA, None) if 0 in shape else detection.locate(address, 1)
    if mem_type is MemoryType.HOST and not core.is_readable(address):
        raise StaleError(
            f"this {type(buffer).__name__} has no memory at {address:#x}, on a GPU or on the "
            "host: it was freed or unmapped; if its engine sleeps, wake it first"
        )
    layout, stream = (address, shape, tuple(strides), itemsize), interface.get("stream")
    return core.view_of_fields(buffer, buffer, "none", layout, mem_type, device, readonly, stream)
