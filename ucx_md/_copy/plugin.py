"""Copying memory that only a plugin can reach."""

from collections.abc import Callable, Sequence

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import MdFlag, Span
from ucx_md._domains import discovery
from ucx_md._native import core


def copier(
    operation: str, views: Sequence[core.View], queued: bool
) -> tuple[str, Callable[..., None]]:
    """Return the name of the first domain that reaches every memory type, and its row copier."""
    types = {view.mem_type for view in views}
    named = " and ".join(sorted(types))
    domain = discovery.first(
        lambda attr: MdFlag.MEMTYPE_COPY in attr.flags and types <= attr.access_mem_types
    )
    if domain is None:
        raise UnsupportedError(f"{operation}: no installed domain copies {named} memory")
    if queued:
        raise UnsupportedError(f"{operation}: {named} memory takes no CUDA stream; leave it out")

    def copy_row(dst: core.View, src: core.View, dst_at: int, src_at: int, length: int) -> None:
        domain.copy(
            Span(dst_at, length, mem_type=dst.mem_type, device=dst.device),
            Span(src_at, length, mem_type=src.mem_type, device=src.device),
        )

    return domain.name, copy_row
