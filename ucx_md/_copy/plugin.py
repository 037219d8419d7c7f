"""Copying memory that only a plugin can reach."""

from collections.abc import Sequence

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import MdFlag, Span
from ucx_md._copy.pairs import Pair, Side, overlaps
from ucx_md._copy.transfer import Transfer
from ucx_md._domains import discovery
from ucx_md._native import core
from ucx_md._native.api import ffi


def by_plugin(
    operation: str, views: Sequence[core.View], pairs: Sequence[Pair], handle: int | None
) -> Transfer:
    """Copy block by block, through the first domain that can reach every memory type."""
    types = {view.mem_type for view in views}
    named = " and ".join(sorted(types))
    domain = discovery.first(
        lambda attr: MdFlag.MEMTYPE_COPY in attr.flags and types <= attr.access_mem_types
    )
    if domain is None:
        raise UnsupportedError(f"{operation}: no installed domain copies {named} memory")
    if handle is not None:
        raise UnsupportedError(f"{operation}: {named} memory takes no CUDA stream; leave it out")
    overlaps(operation, ffi.new("md_pair[]", pairs), on_host=False)

    def block(side: Side, index: int, length: int) -> Span:
        base, stride, indices, _ = side
        view = next(each for each in views if 0 <= base - each.address < each.length)
        address = base + stride * (indices[index] if indices else index)
        return Span(address, length, mem_type=view.mem_type, device=view.device)

    for dst, src, length, count in pairs:
        for index in range(count):
            domain.copy(block(dst, index, length), block(src, index, length))
    return Transfer(domain.name)
