"""Sharing between processes: `export`, `attach`, events and groups. Imported on first use."""

from ucx_md._share import mappings
from ucx_md._share.attaching import attach, attach_many
from ucx_md._share.events import SharedEvent
from ucx_md._share.exporting import export, unexport
from ucx_md._share.groups import GroupViews, share
from ucx_md._share.pickling import receive, send

__all__ = [
    "GroupViews",
    "SharedEvent",
    "attach",
    "attach_many",
    "export",
    "flush",
    "receive",
    "send",
    "share",
    "unexport",
]
GroupViews.__module__ = SharedEvent.__module__ = "ucx_md"


def flush() -> None:
    """Close every idle mapping."""
    if mappings.current.existing is not None:
        mappings.current.existing.flush()
