"""Views of the buffers that md/py/inspect.c leaves to Python."""

import enum
import sys
from typing import Any

from ucx_md import _core, _detection, _dtypes
from ucx_md._errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._ranges import dense_strides
from ucx_md._types import TYPE_CODES, MemInfo, MemoryType, Span

# The array interface's letter for each of the struct module's formats.
_STRUCT_KINDS = {"?": "b", "c": "u", "Zf": "c", "Zd": "c"} | {
    letter: kind for kind, row in (("i", "bhilqn"), ("u", "BHILQN"), ("f", "efd")) for letter in row
}


class _Kind(enum.IntEnum):
    OTHER = 0
    NDARRAY = 1
    TENSOR = 2
    STAND_IN = 3  # what `as_strided` puts between its result and the array, which is its `base`


class _Anchor(enum.IntEnum):  # md_anchor
    NONE = 0
    STORAGE = 2
    SPAN = 3


def _is(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def kind_of(kind: type) -> tuple[int, object]:
    """Classify a type, and give its DLPack exchange table, if any."""
    if _is(kind, "torch", "Tensor"):
        return _Kind.TENSOR, getattr(kind, "__dlpack_c_exchange_api__", None)
    if kind.__name__ == "DummyArray" and kind.__module__.startswith("numpy."):
        return _Kind.STAND_IN, None
    return _Kind.NDARRAY if _is(kind, "numpy", "ndarray") else _Kind.OTHER, None


def inspect_slowly(buffer: Any) -> _core.View:
    if isinstance(buffer, Span):
        return _of_span(buffer)
    if _is(type(buffer), "torch", "Tensor"):
        return _of_tensor(buffer)
    interface = _cuda_interface(buffer)
    if hasattr(buffer, "__dlpack__") and not isinstance(buffer, type):
        try:
            return _of_dlpack(buffer, interface)
        except BufferError:
            if interface is None:
                raise
    if interface is not None:
        return _of_cuda_interface(buffer, interface)
    try:
        memoryview(buffer).release()
    except TypeError:
        raise TypeError(
            f"a {type(buffer).__name__} is no buffer: pass an object with the buffer protocol, "
            "DLPack or the CUDA array interface, or a ucx_md.Span"
        ) from None
    except ValueError as error:
        raise InvalidParamError(f"this {type(buffer).__name__} is unusable: {error}") from None
    raise UnsupportedError(f"this {type(buffer).__name__} reaches its items through pointers")


def _place(address: int, length: int) -> tuple[MemoryType, int | None]:
    info = _detection.identify(address, length) if length else None
    return (info.mem_type, info.device) if info else (MemoryType.HOST, None)


def _of_span(span: Span) -> _core.View:
    mem_type, device = span.mem_type, span.device
    if mem_type is None or (mem_type is not MemoryType.HOST and device is None):
        found, device = _place(span.address, span.length)
        mem_type = mem_type or found
    if span.length >= 2**63:
        raise InvalidParamError(f"a Span of {span.length} bytes cannot be real memory")
    owner, readonly = span.owner, False
    if owner is not None:
        # An owner that is itself the buffer can be held in place, and asked if it has moved.
        try:
            parent = _core.inspect(owner)
        except (TypeError, BufferError, UnsupportedError):
            pass
        else:
            if 0 <= span.address - parent.base <= parent.base_length - span.length:
                owner, readonly = parent, parent.readonly
    return _core.view_of_fields(
        span,
        owner,
        _Anchor.SPAN,
        span.address,
        (span.length,),
        (1,),
        1,
        TYPE_CODES[mem_type],
        -1 if device is None or mem_type is MemoryType.HOST else device,
        readonly,
        None,
    )


def _of_tensor(tensor: Any) -> _core.View:
    """Serve a torch without the exchange table, and explain the tensors that have no bytes."""
    torch = sys.modules["torch"]
    place = tensor.device.type
    if tensor.layout != torch.strided or tensor.is_nested or place not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"a {tensor.layout} tensor on {tensor.device} is no range of bytes; "
            "pass a dense CPU or CUDA tensor"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise UnsupportedError(
            "this tensor's conjugation or sign is not in its bytes; "
            "call resolve_conj() and resolve_neg() first"
        )
    try:
        address, stored = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
    except RuntimeError as error:
        raise UnsupportedError(f"this {type(tensor).__name__} has no memory: {error}") from None
    if tensor.numel() and not stored:
        raise StaleError(f"this {type(tensor).__name__} has no memory: its storage is empty")
    mem_type, size = MemoryType.HOST, tensor.element_size()
    if place == "cuda":
        mem_type = MemoryType.ROCM if torch.version.hip else MemoryType.CUDA
    return _core.view_of_fields(
        tensor,
        tensor,
        _Anchor.STORAGE,
        address,
        tuple(tensor.shape),
        tuple(stride * size for stride in tensor.stride()),
        size,
        TYPE_CODES[mem_type],
        tensor.device.index if place == "cuda" else -1,
        False,
        torch.cuda.current_stream(tensor.device).cuda_stream if place == "cuda" else None,
    )


def _cuda_interface(buffer: Any) -> dict[str, Any] | None:
    try:
        interface = buffer.__cuda_array_interface__
    except Exception:  # producers raise all sorts for a dtype or device that it cannot express
        return None
    return interface if isinstance(interface, dict) else None


def _of_dlpack(buffer: Any, interface: dict[str, Any] | None) -> _core.View:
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
    return _core.view_of_capsule(buffer, capsule, readonly, stream)


def _of_cuda_interface(buffer: Any, interface: dict[str, Any]) -> _core.View:
    try:
        (address, readonly), shape = interface["data"], tuple(map(int, interface["shape"]))
        itemsize = int(interface["typestr"][2:].partition("[")[0])
        strides = interface.get("strides")
        if strides is None:
            strides = dense_strides(shape, itemsize)
        if len(strides) != len(shape) or not (address or 0 in shape):
            raise ValueError("its address, shape and strides do not agree")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidParamError(f"a malformed __cuda_array_interface__: {error}") from None
    if interface.get("mask") is not None:
        raise UnsupportedError("a masked array is no range of bytes; pass its data")
    mem_type, device = (MemoryType.CUDA, None) if 0 in shape else _place(address, 1)
    return _core.view_of_fields(
        buffer,
        buffer,
        _Anchor.NONE,
        address or 0,
        shape,
        tuple(strides),
        itemsize,
        TYPE_CODES[mem_type],
        -1 if device is None else device,
        readonly,
        interface.get("stream"),
    )


def element_type(view: _core.View, code: int, bits: int) -> _dtypes.DType:
    """Serve `View.dtype`. `code` and `bits` are DLPack's, and `code` is -1 for other protocols."""
    source = view.object
    if code >= 0:
        return _dtypes.describe((code, bits))
    if isinstance(source, Span):
        return _dtypes.describe("uint8")
    if hasattr(source, "dtype"):
        return _dtypes.describe(source.dtype)
    if (interface := _cuda_interface(source)) is not None:
        return _dtypes.describe(interface["typestr"])
    with memoryview(source) as memory:
        kind = _STRUCT_KINDS.get(memory.format.lstrip("@=<"))
        return _dtypes.describe(f"{kind}{memory.itemsize}" if kind else f"format {memory.format}")


def query(buffer: object) -> MemInfo:
    """Say what a buffer is, and which allocation (for host memory, base array) it lies in."""
    view = _core.inspect(buffer)
    if view.mem_type is not MemoryType.HOST and view.length:
        found = _detection.identify(view.address, view.length)
        if found is not None:
            return found
    return MemInfo(
        address=view.address,
        length=view.length,
        mem_type=view.mem_type,
        device=view.device,
        base_address=view.base,
        alloc_length=view.base_length,
    )
