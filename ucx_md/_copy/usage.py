"""Warnings of copies that move the bytes as asked, but probably not the values that were meant."""

import re

from ucx_md._base.log import warn_of_usage
from ucx_md._native import core

# Types that say nothing about their values: bytes, raw items, and formats that we cannot name.
_UNTYPED = re.compile(r"uint8|[<>|]?[SV]\d+|torch\.bits.*|format .*|\(\d+, 0\)")


def warn_of_mask(operation: str, view: core.View) -> None:
    if view.masked:
        warn_of_usage(
            f"{operation} ignores the mask of a {type(view.object).__name__}, and takes its "
            "masked elements like any others; pass its .data, and its .mask separately"
        )


def warn_of_values(operation: str, dst: core.View, src: core.View) -> None:
    """Warn if the destination's bytes will not mean what the source's do."""
    if not dst.length:
        return
    warn_of_mask(operation, src if src.masked else dst)
    dst_type, src_type = dst.dtype.name, src.dtype.name
    if dst_type != src_type and not (_UNTYPED.fullmatch(dst_type) or _UNTYPED.fullmatch(src_type)):
        warn_of_usage(
            f"{operation} moves bytes and converts nothing, so the source's {src_type} values "
            f"will be read as {dst_type}; convert them first, or view one side as uint8 if that "
            "is meant"
        )


def warn_of_block_order(dst: core.View, src: core.View, dst_stride: int, src_stride: int) -> None:
    """Warn if blocks that are counted in bytes do not follow a permuted view's own order."""
    if dst.contiguous and src.contiguous:
        return
    inside = []
    for side, view, step in (("dst", dst, dst_stride), ("src", src, src_stride)):
        axes = [axis for axis in zip(view.strides, view.shape, strict=True) if axis[1] > 1]
        across = sorted((axis for axis in axes if axis[0] * axis[1] > step), reverse=True)
        if axes[: len(across)] != across:
            warn_of_usage(
                f"copy_blocks counts blocks in the order of memory, but {side} is permuted (shape "
                f"{view.shape}, strides {view.strides}), so its block 1 is not {side}[1]; pass "
                "dim in place of block_bytes"
            )
            return
        inside.append(axes[len(across) :])
    sizes = [[size for _, size in axes] for axes in inside]
    orders = [sorted(range(len(axes)), key=axes.__getitem__) for axes in inside]
    if sizes[0] == sizes[1] and orders[0] != orders[1]:
        warn_of_usage(
            f"copy_blocks moves each block's bytes in order, but dst (strides {dst.strides}) and "
            f"src (strides {src.strides}) are permuted differently within a block, so the "
            "elements will change places; pass dim in place of block_bytes"
        )
