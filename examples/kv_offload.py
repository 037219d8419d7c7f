"""Offload scattered blocks of a paged KV cache to pinned host memory, and restore them."""

import sys
import time
from collections.abc import Callable

import torch

import ucx_md

device = "cuda" if torch.cuda.is_available() else "cpu"
# Without a GPU the host tier is locked with mlock, which an ordinary user may use for a few MiB.
layers, blocks = (2, 64) if "--small" in sys.argv or device == "cpu" else (32, 1024)
shape = (16, 8, 128)  # a block: tokens, heads, head size
caches = [  # K and V of each layer
    torch.randn(blocks, *shape, dtype=torch.bfloat16, device=device) for _ in range(2 * layers)
]
block_bytes = caches[0][0].nbytes

# A request holds a quarter of the blocks, wherever they fell, and gets scattered slots.
count = blocks // 4
held, slots = torch.randperm(blocks)[:count], torch.randperm(count)
held_on_device = held.to(device)
buffer = ucx_md.alloc(len(caches) * count * block_bytes)
tier = list(torch.from_dlpack(buffer.view((len(caches), count, *shape), "bfloat16")))


def offload() -> None:
    ucx_md.copy_blocks(tier, caches, dst_blocks=slots, src_blocks=held, block_bytes=block_bytes)


def restore() -> None:
    ucx_md.copy_blocks(caches, tier, dst_blocks=held, src_blocks=slots, block_bytes=block_bytes)


def offload_by_indexing() -> None:
    for host, cache in zip(tier, caches, strict=True):
        host[slots] = cache[held_on_device].cpu()


def restore_by_indexing() -> None:
    for host, cache in zip(tier, caches, strict=True):
        cache[held_on_device] = host[slots].to(device)


def milliseconds(work: Callable[[], None]) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def swap(out: Callable[[], None], back: Callable[[], None]) -> float:
    expected = [cache.clone() for cache in caches]
    for host in tier:
        host.zero_()
    elapsed = milliseconds(out)
    for cache in caches:
        cache[held_on_device] = 0  # another request uses the blocks
    elapsed += milliseconds(back)
    assert all(map(torch.equal, caches, expected))
    return elapsed


print(f"{len(caches) * count} blocks of {block_bytes >> 10} KiB, out and back, best of 3")
usual = min(swap(offload_by_indexing, restore_by_indexing) for _ in range(3))
print(f"torch indexing: {usual:.1f} ms")
print(f"ucx_md: {min(swap(offload, restore) for _ in range(3)):.1f} ms")
