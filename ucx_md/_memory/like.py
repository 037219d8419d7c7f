"""`alloc_like`: laying out the buffers of a tree in one allocation."""

import math
import sys
from collections.abc import Callable
from typing import Any

from ucx_md._base.errors import UnsupportedError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.ranges import dense_strides
from ucx_md._base.types import CUDA_TYPES, MemoryType
from ucx_md._memory.allocation import MIN_ALIGNMENT, checked_alignment, round_up
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._views import trees


def alloc_like(alloc: Callable[..., Buffer], tree: object, options: dict[str, Any]) -> Any:
    """Implement `ucx_md.alloc_like` and `Context.alloc_like`, with the `alloc` that each uses."""
    alignment = max(checked_alignment(options.get("alignment")), MIN_ALIGNMENT)
    leaves, outline = trees.flatten("alloc_like", trees.listed(tree))

    def name_leaf(error: Exception, number: int) -> None:
        reraise_interrupt(error)
        place = outline.place(number)
        trees.name_leaf(error, f"leaf {place} of alloc_like" if place else "alloc_like")

    views: list[core.View] = []
    try:
        for leaf in leaves:
            views.append(core.inspect(leaf))
    except Exception as error:
        name_leaf(error, len(views))
        raise
    offsets, nbytes = _lay_out(views, alignment)
    made: list[object] = []
    firsts: dict[object, int] = {}  # the number of the first leaf in each place
    with alloc(nbytes, **options) as whole:
        try:
            for leaf, view, offset in zip(leaves, views, offsets, strict=True):
                # Tied leaves become one object, since torch.save tells a tie by its storage.
                make = _maker(leaf, whole.mem_type)
                place = make, offset, getattr(leaf, "dtype", None)  # DLPack calls uint4 uint8
                first = firsts.setdefault(place, len(made)) if view.length else len(made)
                made.append(made[first] if first < len(made) else make(view, whole, offset))
            return outline.fill(made)
        except Exception as error:
            if len(made) < len(leaves):
                name_leaf(error, len(made))
            raise
        finally:
            made.clear()  # a traceback must not keep the memory


def _nbytes(view: core.View) -> int:
    return math.prod(view.shape) * view.itemsize


def _lay_out(views: list[core.View], alignment: int) -> tuple[list[int], int]:
    """Return each leaf's offset, which is the same for tied leaves, and the size of them all."""
    placed: dict[object, int] = {}
    offsets, end = [], 0
    for view in views:
        identity = view.mem_type, view.device, view.first, view.shape, view.strides, view.dtype
        if not view.length:
            placed[identity] = 0
        elif identity not in placed:
            placed[identity] = round_up(end, alignment)
            end = placed[identity] + _nbytes(view)
        offsets.append(placed[identity])
    return offsets, end


def _strides(view: core.View) -> tuple[int, ...]:
    """Return a leaf's own strides if they are dense, in any order of dimensions; else C order's."""
    expected = view.itemsize
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size != 1 and (stride != expected or not size):
            return tuple(dense_strides(view.shape, view.itemsize))
        expected *= size
    return view.strides


def _maker(leaf: object, mem_type: MemoryType) -> Callable[[core.View, Buffer, int], object]:
    """Return the function that makes a leaf's counterpart, at an offset of the allocation."""
    if isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _tensor_like
    is_array = isinstance(leaf, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return _array_like if is_array and mem_type is MemoryType.HOST else _buffer_like


def _tensor_like(view: core.View, whole: Buffer, offset: int) -> object:
    torch, dtype = sys.modules["torch"], view.object.dtype
    if whole.mem_type in CUDA_TYPES and not torch.cuda.is_available():
        raise UnsupportedError(
            f"this torch has no CUDA, so it cannot have a tensor in {whole.mem_type} memory; "
            "install a CUDA build of torch, or allocate host memory"
        )
    if not view.length:  # torch.save would take an empty storage for the one at the same address
        device = "cpu" if whole.device is None else whole.device
        return torch.empty(view.shape, dtype=dtype, device=device)
    # Each tensor gets a storage of just its own bytes, because torch.save writes a storage whole,
    # and refuses one that has tensors of different types.
    flat = torch.from_dlpack(whole._derive(offset, (_nbytes(view),), (1,), "uint8"))
    strides = [stride // view.itemsize for stride in _strides(view)]
    return flat.view(dtype).as_strided(view.shape, strides).detach()


def _array_like(view: core.View, whole: Buffer, offset: int) -> object:
    own = whole._derive(offset, (_nbytes(view),), (1,), "uint8")
    return sys.modules["numpy"].ndarray(view.shape, view.object.dtype, own, 0, _strides(view))


def _buffer_like(view: core.View, whole: Buffer, offset: int) -> object:
    if view.dtype.bits:
        return whole._derive(offset, view.shape, _strides(view), view.dtype)
    # A Buffer cannot have this type, so the bytes of an element become one more dimension.
    shape = *view.shape, view.itemsize
    return whole._derive(offset, shape, dense_strides(shape, 1), "uint8")
