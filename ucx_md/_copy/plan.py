"""`CopyPlan`: a copy that is read and checked once, and run many times."""

from typing import Self

from ucx_md._base.errors import InvalidParamError
from ucx_md._copy import blocks, buffers
from ucx_md._copy.transfer import Transfer
from ucx_md._native import core


class CopyPlan:
    """A copy from `src` to `dst` that is read and checked once, and run many times.

    `dim`, `block_bytes`, `dst_stride`, `src_stride` and `pad` are as for `copy_blocks`. With
    neither `dim` nor `block_bytes`, each run is a `copy` of everything. The plan keeps its buffers
    alive until it is closed or collected.
    """

    __slots__ = ("__weakref__", "_pairs")
    _pairs: core.Pairs | None

    def __init__(
        self,
        dst: object,
        src: object,
        *,
        dim: int | tuple[int, int] | None = None,
        block_bytes: int | str | None = None,
        dst_stride: int | str | None = None,
        src_stride: int | str | None = None,
        pad: int | None = None,
    ) -> None:
        whole = all(each is None for each in (dim, block_bytes, dst_stride, src_stride, pad))
        strides = dst_stride, src_stride
        divided = None if whole else blocks.divide("CopyPlan", dim, block_bytes, strides, pad)
        pairs = buffers.pairs_of("CopyPlan", dst, src, divided)
        pairs.keep()
        self._pairs = pairs

    def run(
        self, *, dst_blocks: object = None, src_blocks: object = None, stream: object = None
    ) -> Transfer:
        """Copy each block in `src_blocks` to the block at the same position in `dst_blocks`.

        A side without indices counts 0, 1, 2 and so on; with none at all, everything is copied.
        Indices on the GPU are read there, in the stream's order. `stream` is as for `copy`, but may
        be capturing a graph. Returns a `Transfer`, or raises `StaleError` if a buffer's memory was
        replaced.
        """
        if (pairs := self._pairs) is None:
            raise InvalidParamError("the CopyPlan is closed")
        transfer: Transfer = pairs.run(dst_blocks, src_blocks, stream)
        return transfer

    def close(self) -> None:
        """Let go of the buffers. A queued run or a graph that still needs them keeps them."""
        self._pairs = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
