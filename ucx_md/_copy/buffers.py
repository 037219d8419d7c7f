"""`copy`: from two buffers or two trees to the pairs that C checks and runs."""

from ucx_md._copy.transfer import Transfer
from ucx_md._native import core
from ucx_md._views import trees
from ucx_md._views.trees import buffer_types


def pairs_of(
    operation: str, dst: object, src: object, blocks: tuple[int, int, int, int | None] | None
) -> core.Pairs:
    matched, nested = trees.match(operation, dst, src)
    name = matched.place if matched.groups else None
    return core.Pairs(operation, matched.dsts, matched.srcs, name, nested, blocks)


def copy(dst: object, src: object, *, stream: object = None) -> Transfer:
    """Copy `src` to `dst`, two buffers or two trees, and return a `Transfer`.

    Equal shapes go element for element, whatever their strides. Bytes are never converted.

    Without `stream` the copy follows the work that is queued on the buffers' own streams, and is
    complete on return. With one it is queued there, and keeps both sides alive until it has run.
    Pageable memory makes the call wait for that stream, unless it is a small source.
    """
    transfer: Transfer = (
        core.copy(dst, src, stream)
        if type(dst) in buffer_types
        else pairs_of("copy", dst, src, None).run(None, None, stream)
    )
    return transfer
