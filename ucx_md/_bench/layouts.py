"""Measure copies of what programs hold: many small tensors, strided views and state dicts."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import ucx_md
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.link import LINK, WAYS, Link, ends
from ucx_md._bench.measure import Row, Work, check, compare, medians, rate_row, timed
from ucx_md._copy.engine import thread_limit
from ucx_md._views import trees
from ucx_md.limits import format_size

_KIB, _GIB = 1 << 10, 1 << 30
_FOREACH = "torch._foreach_copy_"


def rows(quick: bool) -> Iterator[Row]:
    numpy = importlib.import_module("numpy")
    shrink = 16 if quick else 1
    yield _short_rows(numpy, (1 << 22) // shrink)
    if not (torch := peers.cuda_torch()):
        yield Row("layouts on a GPU", skipped="no torch that sees a GPU")
        return
    link = Link(torch)
    yield from _small_pinned(torch, link, 2000 // shrink)
    yield _within_gpu(torch, 384 // shrink)
    yield from _small_pageable(torch, link, 2000 // shrink)
    yield from _column_shard(torch, link, (1 << 17) // shrink)
    yield from _transpose(torch, link, _GIB // shrink)
    yield from _untouched(numpy, torch, link, _GIB // shrink)
    yield from _snapshot(torch, link, max(24 // shrink, 1))


def _short_rows(numpy: Any, count: int) -> Row:
    src = numpy.random.default_rng(0).integers(2**31, size=(count, 16), dtype="int32")[:, 4:8]
    dst = numpy.zeros((count, 8), "int32")[:, :4]
    ucx_md.copy(dst, src)
    check(numpy.array_equal(dst, src), "a copy of short rows")
    ours, theirs = compare(lambda: ucx_md.copy(dst, src), lambda: numpy.copyto(dst, src))
    name = f"host to host, {count:,} rows of 16 bytes"
    more = {"target_ratio": 1 / 3, "threads": thread_limit()}
    return rate_row(name, dst.nbytes, ours, "numpy.copyto", theirs, **more)


def _noise(torch: Any, *shape: int) -> Any:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def _tensors(torch: Any, tree: Any) -> list[Any]:
    return [leaf for _, leaf in trees.leaves("bench", tree) if isinstance(leaf, torch.Tensor)]


def _works(torch: Any, dst: Any, src: Any) -> tuple[Work, Work]:
    """Return our copy and torch's, having checked ours. Torch is given its lists ready."""
    dsts, srcs = _tensors(torch, dst), _tensors(torch, src)
    for each in dsts:
        each.zero_()
    ucx_md.copy(dst, src)
    pairs = zip(dsts, srcs, strict=True)
    check(all(torch.equal(a.cuda(), b.cuda()) for a, b in pairs), "a copy of tensors")

    def by_torch() -> None:
        torch._foreach_copy_(dsts, srcs, non_blocking=True)
        torch.cuda.synchronize()

    return functools.partial(ucx_md.copy, dst, src), by_torch


def _across_link(
    torch: Any,
    link: Link,
    name: str,
    way: str,
    sides: tuple[Any, Any],
    of_link: float | None = None,
    of_torch: float | None = None,
    **more: Any,
) -> Iterator[Row]:
    """Yield the rows of one copy between `sides`, the GPU's and the host's, against both peers."""
    ours, by_torch = _works(torch, *ends(way, *sides))
    size = sum(each.nbytes for each in _tensors(torch, sides[0]))
    name = f"{name}, {way}"
    seconds, bare = compare(ours, link.copy(way), rounds=11)
    yield rate_row(name, size, seconds, LINK, bare * size / link.size, target_ratio=of_link, **more)
    seconds, theirs = compare(ours, by_torch, rounds=3 if size >= link.size else 11)
    yield rate_row(name, size, seconds, _FOREACH, theirs, target_ratio=of_torch, **more)


def _small_pinned(torch: Any, link: Link, count: int) -> Iterator[Row]:
    on_gpu = [_noise(torch, 8 * _KIB) for _ in range(count)]
    sides = on_gpu, [each.cpu().pin_memory() for each in on_gpu]
    name = f"{count:,} pinned tensors of 8 KiB"
    return _across_link(torch, link, name, "upload", sides, of_torch=2, key=Key.MANY_PINNED)


def _within_gpu(torch: Any, count: int) -> Row:
    src = [_noise(torch, 4 * _KIB << i % 14) for i in range(count)]
    ours, theirs = compare(*_works(torch, [torch.empty_like(each) for each in src], src), rounds=21)
    name, size = f"{count} tensors of 4 KiB to 32 MiB, within the GPU", sum(map(len, src))
    return rate_row(name, size, ours, _FOREACH, theirs, target_ratio=0.9, key=Key.WITHIN_GPU)


def _small_pageable(torch: Any, link: Link, count: int) -> Iterator[Row]:
    on_gpu = [_noise(torch, 256 * _KIB) for _ in range(count)]
    name = f"{count:,} pageable tensors of 256 KiB"
    sides = on_gpu, [each.cpu() for each in on_gpu]
    return _across_link(
        torch, link, name, "upload", sides, 0.6, threads=thread_limit(), key=Key.MANY_PAGEABLE
    )


def _column_shard(torch: Any, link: Link, count: int) -> Iterator[Row]:
    whole = torch.empty(count, 8 * _KIB, dtype=torch.uint8, pin_memory=True)
    whole.copy_(_noise(torch, *whole.shape))
    sides = _noise(torch, count, 2 * _KIB), whole[:, 2 * _KIB : 4 * _KIB]
    name = "a pinned column shard, rows of 2 KiB"
    for way in WAYS:
        yield from _across_link(torch, link, name, way, sides, 0.9, key=Key.COLUMN_SHARD)


def _transpose(torch: Any, link: Link, size: int) -> Iterator[Row]:
    host = _noise(torch, size >> 15, 1 << 15).view(torch.int16).cpu().T
    sides = torch.empty(host.shape, dtype=host.dtype, device="cuda"), host
    name = f"a pageable {format_size(size)} transpose of 2-byte elements"
    return _across_link(
        torch, link, name, "upload", sides, 0.6, threads=thread_limit(), key=Key.TRANSPOSE
    )


def _untouched(numpy: Any, torch: Any, link: Link, size: int) -> Iterator[Row]:
    src = _noise(torch, size)
    ucx_md.copy(witness := numpy.empty(size, "uint8"), src)
    check(torch.equal(torch.from_numpy(witness).cuda(), src), "a download into a new array")

    def ours() -> float:
        return timed(functools.partial(ucx_md.copy, numpy.empty(size, "uint8"), src))

    def by_torch() -> float:
        return timed(functools.partial(torch.from_numpy(numpy.empty(size, "uint8")).copy_, src))

    seconds, bare, theirs = medians(ours, lambda: timed(link.copy("download")), by_torch, rounds=5)
    name = f"{format_size(size)} into a new numpy.empty, download"
    more = {"threads": thread_limit(), "key": Key.NEW_ARRAY}
    yield rate_row(name, size, seconds, LINK, bare * size / link.size, target_ratio=0.35, **more)
    yield rate_row(name, size, seconds, "torch copy_", theirs, **more)


def _snapshot(torch: Any, link: Link, layers: int) -> Iterator[Row]:
    layer = functools.partial(torch.nn.TransformerEncoderLayer, 1024, 16, 4096, device="cuda")
    model = torch.nn.Sequential(*(layer() for _ in range(layers)))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    size = sum(each.nbytes for each in _tensors(torch, state))
    name = f"weights and AdamW state, {size / 1e9:.1f} GB in alloc_like"
    snapshot = ucx_md.alloc_like(state)
    for way in reversed(WAYS):
        yield from _across_link(torch, link, name, way, (state, snapshot), 0.9, key=Key.SNAPSHOT)
