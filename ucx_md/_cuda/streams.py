"""A CUDA stream's handle, from any library's stream object."""

import sys
from typing import Any

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.ranges import unsigned
from ucx_md._cuda.constants import PER_THREAD_STREAM
from ucx_md._native.api import lib


def handle(stream: Any) -> int:
    """Accept torch's, CuPy's, cuda.core's and cuda.bindings' streams, or an integer."""
    if type(stream) is not int:
        if hasattr(stream, "cuda_stream"):
            stream = stream.cuda_stream
        elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
            stream = (protocol() if callable(protocol) else protocol)[1]
        elif isinstance(stream, getattr(sys.modules.get("torch"), "Stream", ())):
            stream = _generic_handle(stream)
        elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
            stream = stream.ptr
        elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
            stream = int(stream)
        elif hasattr(stream, "__index__"):
            return handle(unsigned("stream", stream))
        else:
            raise TypeError(
                f"stream must be a torch, CuPy or cuda.core stream, or its handle, not {stream!r}"
            )
        return unsigned("stream", stream)
    # Refuse an integer that is no mapped address. A handle is a pointer, and the driver would crash
    # when it followed a bad one.
    if unsigned("stream", stream) > PER_THREAD_STREAM and not lib.md_maps_exist(stream):
        raise InvalidParamError(f"stream={stream} is no CUDA stream's handle")
    return stream


def _generic_handle(stream: Any) -> Any:
    """Return the handle of a `torch.Stream`, which may be of any kind of device."""
    if stream.device.type != "cuda":
        raise TypeError(f"stream must be a CUDA stream, not one of {stream.device}; leave it out")
    if hasattr(stream, "native_handle"):
        return stream.native_handle
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return sys.modules["torch"].cuda.Stream(**fields).cuda_stream


def device(stream: Any) -> int | None:
    """Return the GPU that a torch stream names, or None for any other kind of stream.

    The handle cannot tell this, because a default stream has the same handle on every GPU.
    """
    index = getattr(getattr(stream, "device", None), "index", None)
    return index if isinstance(index, int) else None
