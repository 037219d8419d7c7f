"""Reading the buffers that C leaves to Python: their protocol, element type and allocation."""

import dataclasses
import enum
import sys
from typing import Any

from ucx_md._base import dtypes
from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import MemInfo, MemoryType, Span
from ucx_md._domains import detection
from ucx_md._native import core
from ucx_md._views import cuda_interface, dlpack, span, tensor, torch_fields

# The array interface's letter for each of the struct module's formats.
_STRUCT_KINDS = {"?": "b", "c": "u", "Zf": "c", "Zd": "c"} | {
    letter: kind for kind, row in (("i", "bhilqn"), ("u", "BHILQN"), ("f", "efd")) for letter in row
}


class _Kind(enum.IntEnum):
    OTHER = 0
    NDARRAY = 1
    TENSOR = 2
    STAND_IN = 3  # the `base` of a result of `as_strided`; its own `base` is the real array


class _Trait(enum.IntFlag):
    """md/py/views/view.h describes these."""

    BORROWS = 1
    MAY_NAME_STREAM = 2
    MASKED = 4
    NDARRAY = 8
    BYTES = 16


def _is(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def kind_of(kind: type) -> tuple[object, ...]:
    """Return a type's kind and traits, and for a tensor what C needs to read it."""
    if _is(kind, "torch", "Tensor"):
        exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
        storage = getattr(sys.modules["torch"], "UntypedStorage", None)
        return _Kind.TENSOR, 0, exchange, storage, torch_fields.find()
    if kind.__name__ == "DummyArray" and kind.__module__.startswith("numpy."):
        return _Kind.STAND_IN, 0
    traits = _traits(kind)
    return _Kind.NDARRAY if _Trait.NDARRAY in traits else _Kind.OTHER, traits


def _traits(kind: type) -> _Trait:
    traits = _Trait(0)
    if issubclass(kind, bytes | bytearray) or _is(kind, "mmap", "mmap"):
        return _Trait.BYTES
    if issubclass(kind, memoryview | core.BufferBase) or _is(kind, "array", "array"):
        return traits
    if _is(kind, "numpy.ma", "MaskedArray"):
        traits |= _Trait.MASKED
    # An instance may have the interface where its class does not.
    extensible = kind.__dictoffset__ and not str(kind.__module__).startswith("numpy")
    if extensible or hasattr(kind, "__cuda_array_interface__"):
        traits |= _Trait.MAY_NAME_STREAM
    return traits | (_Trait.NDARRAY if _is(kind, "numpy", "ndarray") else _Trait.BORROWS)


def named_stream(buffer: object) -> int | None:
    """Return the stream in the CUDA array interface of a buffer, or of its nearest base."""
    for _ in range(64):  # a chain of bases may be a cycle
        if buffer is None:
            break
        if (interface := cuda_interface.read(buffer)) is not None:
            return interface.get("stream")
        buffer = getattr(buffer, "obj" if isinstance(buffer, memoryview) else "base", None)
    return None


def inspect_slowly(buffer: Any) -> core.View:
    """Return the view of a buffer that C could not read, or raise the reason why it has none."""
    if isinstance(buffer, Span):
        return span.view_of(buffer)
    if _is(type(buffer), "torch", "Tensor"):
        return tensor.view_of(buffer)
    interface = cuda_interface.read(buffer)
    if hasattr(buffer, "__dlpack__") and not isinstance(buffer, type):
        try:
            return dlpack.view_of(buffer, interface)
        except BufferError:
            if interface is None:
                raise
    if interface is not None:
        return cuda_interface.view_of(buffer, interface)
    try:
        memoryview(buffer).release()
    except TypeError:
        raise TypeError(
            f"a {type(buffer).__name__} is no buffer: pass an object with the buffer protocol, "
            "DLPack or the CUDA array interface, or a ucx_md.Span"
        ) from None
    except ValueError as error:
        reraise_interrupt(error)
        raise InvalidParamError(f"this {type(buffer).__name__} is unusable: {error}") from None
    raise UnsupportedError(f"this {type(buffer).__name__} reaches its items through pointers")


def element_type(view: core.View, code: int, bits: int) -> dtypes.DType:
    """Implement `View.dtype`. `code` and `bits` are DLPack's; other protocols have code -1."""
    source = view.object
    if code >= 0:
        return dtypes.describe((code, bits))
    if isinstance(source, Span):
        return dtypes.describe("uint8")
    if hasattr(source, "dtype"):
        return dtypes.describe(source.dtype)
    if (interface := cuda_interface.read(source)) is not None:
        return dtypes.describe(interface["typestr"])
    with memoryview(source) as memory:
        kind = _STRUCT_KINDS.get(memory.format.lstrip("@=<>!"))
        order = ">" if memory.format[0] in ">!" and memory.itemsize > 1 else ""
        name = f"{order}{kind}{memory.itemsize}" if kind else f"format {memory.format}"
        return dtypes.describe(name)


def query(buffer: object) -> MemInfo:
    """Return a `MemInfo` that tells what `buffer` is, and which allocation it lies in.

    For host memory the allocation is the base array or storage. Every call reads a buffer in the
    same way, with these special cases:

    - An object that is no buffer, or an array of Python objects, is a `TypeError`.
    - A tensor whose memory does not hold its values (sparse, quantized, lazily negated or
      conjugated, or a `DTensor`) is an `UnsupportedError` that names what to pass, such as
      `to_local()`.
    - A JAX array, or a tensor over a file that is mapped read-only, is refused as a destination.
      torch calls every tensor writable, so pin such a tensor for CUDA with `access=Access.READ`.
    - A NumPy array, `memoryview` or CPU tensor over managed memory has the type `cuda-managed`. A
      tensor hides its base, and so that base's stream; so may `np.asarray` of a subclass.
    - A copy without `stream` follows a stream that is named in the CUDA array interface of the
      buffer, its base array or a `Span`'s owner, whatever the type of memory.
    - GPU memory that is unmapped, as when an engine sleeps, is a `StaleError`. Any call raises that
      for the CUDA array interface or a `Span` with no `mem_type`; otherwise a copy does.
    - A copy or an export ignores the mask of a NumPy masked array, and warns.
    """
    view = core.inspect(buffer)
    if view.mem_type is not MemoryType.HOST and view.length:
        found = detection.identify(view.address, view.length)
        if found is not None:
            # A process that attaches its own memory for another GPU gets the same address, so only
            # the Buffer knows which GPU is meant.
            ours = isinstance(buffer, core.BufferBase)
            return dataclasses.replace(found, device=view.device) if ours else found
    return MemInfo(
        address=view.address,
        length=view.length,
        mem_type=view.mem_type,
        device=view.device,
        base_address=view.base,
        alloc_length=view.base_length,
    )
