"""The view of a `Span`."""

from ucx_md._base.errors import InvalidParamError, StaleError, UnsupportedError
from ucx_md._base.types import MemoryType, Span
from ucx_md._domains import detection
from ucx_md._native import core
from ucx_md._native.api import lib


def _refuse_reserved(span: Span) -> None:
    """Raise if a span may be where the CUDA driver keeps addresses free for GPU memory."""
    possible = span.length and lib.md_cuda_running()
    if possible and not core.is_readable(span.address) and lib.md_maps_exist(span.address):
        raise StaleError(
            f"a Span at {span.address:#x} is in a reserved range with no memory, as after GPU "
            'memory was freed or unmapped; if it is host memory, pass mem_type="host"'
        )


def view_of(span: Span) -> core.View:
    mem_type, device = span.mem_type, span.device
    if mem_type is None or (mem_type is not MemoryType.HOST and device is None):
        found, device = detection.locate(span.address, span.length)
        mem_type = mem_type or found
    if span.length >= 2**63:
        raise InvalidParamError(f"a Span of {span.length} bytes cannot be real memory")
    owner, readonly, stream = span.owner, False, None
    if owner is not None:
        # If the owner is a buffer that contains the span, keep a view of the owner. That view stops
        # the owner from resizing where it can, and otherwise detects that its memory has moved.
        try:
            parent = core.inspect(owner)
        except (TypeError, BufferError, UnsupportedError):
            pass
        else:
            if 0 <= span.address - parent.base <= parent.base_length - span.length:
                owner, readonly = parent, parent.readonly
            elif parent.device == device:
                stream = parent.stream
    # Memory that is merely unknown to the driver counts as the host's, unless it is reserved.
    in_host_buffer = isinstance(owner, core.View) and owner.mem_type is MemoryType.HOST
    if span.mem_type is None and mem_type is MemoryType.HOST and not in_host_buffer:
        _refuse_reserved(span)
    device = None if mem_type is MemoryType.HOST else device
    layout = span.address, (span.length,), (1,), 1
    return core.view_of_fields(span, owner, "span", layout, mem_type, device, readonly, stream)
