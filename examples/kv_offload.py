"""Offload a request's blocks of a paged KV cache, and restore them, while a model decodes."""

from collections.abc import Callable

import torch
from harness import DEVICE, SMALL, backend, compare, current_stream, new_stream, order, seconds

import ucx_md

Move = Callable[[], object]
LAYERS, BLOCKS, WIDTH, PRODUCTS = (2, 16, 64, 4) if SMALL else (32, 512, 8192, 160)
BLOCK = (16, 8, 128)  # tokens, heads, head size

# The GPU has K and V of each layer apart. A page on the host has one block of them all.
cache = torch.randn(2 * LAYERS, BLOCKS, *BLOCK, dtype=torch.bfloat16, device=DEVICE)
memory = ucx_md.alloc(cache.nbytes // 2)
pages = torch.from_dlpack(memory.view((-1, 2 * LAYERS, *BLOCK), "bfloat16"))
# The request's blocks are scattered on both sides.
count = BLOCKS // 4
blocks, slots = torch.randperm(BLOCKS)[:count], torch.randperm(len(pages))[:count]
side = new_stream()

# A plan reads and checks its tensors once. Each run brings only the indices.
to_host = ucx_md.CopyPlan(pages.unbind(1), cache.unbind(0), dim=0)
to_device = ucx_md.CopyPlan(cache.unbind(0), pages.unbind(1), dim=0)


def offload() -> None:
    to_host.run(dst_blocks=slots, src_blocks=blocks, stream=side)


def restore() -> None:
    to_device.run(dst_blocks=blocks, src_blocks=slots, stream=side)


# torch does best with wide elements, packed on the GPU, and then one copy for each page.
words, blocks_on_device = cache.flatten(2).view(torch.int64).transpose(0, 1), blocks.to(DEVICE)
packed = words.new_empty(count, *words.shape[1:])
packed_pages = list(packed)
host_pages = [pages[slot].flatten(1).view(torch.int64) for slot in slots.tolist()]


def offload_by_torch() -> None:
    with backend.stream(side):
        torch.index_select(words, 0, blocks_on_device, out=packed)
        torch._foreach_copy_(host_pages, packed_pages, non_blocking=True)


def restore_by_torch() -> None:
    with backend.stream(side):
        torch._foreach_copy_(packed_pages, host_pages, non_blocking=True)
        words.index_copy_(0, blocks_on_device, packed)


weight = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device=DEVICE)
tokens, expected = weight[:16].clone(), cache.clone()


def decode() -> None:
    """Stand in for decoding the other requests, whose time goes into reading weights."""
    for _ in range(PRODUCTS):
        torch.mm(tokens, weight)


def decode_beside(move: Move) -> None:
    order(current_stream(), side)  # the blocks have been written
    move()
    decode()
    order(side, current_stream())  # only now may the model use those blocks again


def trial(moves: tuple[Move, Move] | None) -> float:
    if moves is None:
        return (seconds(decode) + seconds(decode)) / 2
    pages.zero_()
    elapsed = seconds(lambda: decode_beside(moves[0]))
    cache[:, blocks_on_device] = 0  # another request uses the blocks
    packed.zero_()
    elapsed += seconds(lambda: decode_beside(moves[1]))
    assert torch.equal(cache, expected)
    return elapsed / 2


compare(
    f"A decoding step while {packed.nbytes / 2**20:g} MiB of blocks go out or come back",
    trial,
    {"no copy": None, "torch": (offload_by_torch, restore_by_torch), "ucx_md": (offload, restore)},
)
