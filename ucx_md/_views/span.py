"""The view of a `Span`."""

from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._base.types import MemoryType, Span
from ucx_md._domains import detection
from ucx_md._native import core


def view_of(span: Span) -> core.View:
    mem_type, device = span.mem_type, span.device
    if mem_type is None or (mem_type is not MemoryType.HOST and device is None):
        found, device = detection.locate(span.address, span.length)
        mem_type = mem_type or found
    if span.length >= 2**63:
        raise InvalidParamError(f"a Span of {span.length} bytes cannot be real memory")
    owner, readonly = span.owner, False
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
    device = None if mem_type is MemoryType.HOST else device
    layout = span.address, (span.length,), (1,), 1
    return core.view_of_fields(span, owner, "span", layout, mem_type, device, readonly, None)
