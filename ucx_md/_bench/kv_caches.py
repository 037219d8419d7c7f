"""Two KV caches, and three ways to move their blocks: ours, the driver's batch call and torch's."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import ucx_md
from ucx_md._bench.link import BATCH, batch_copy, ends
from ucx_md._bench.measure import Work, check

BLOCK = 32 << 10
OURS, TORCH = "ucx_md", "torch's indexing"


class Cache(ABC):
    """The GPU has `[layer, block, word]` and the host `[page, layer, word]`. Half of the blocks
    move, `size` bytes in all, between places that are random on both sides."""

    name: str
    layers: int
    target: float  # the share of the link that the blocks must reach beside a decode

    def __init__(self, torch: Any, size: int, stream: Any) -> None:
        self.torch, self.size, self.stream = torch, size, stream
        count, words = size // BLOCK // self.layers, BLOCK // 8
        self.gpu = torch.randint(1 << 62, (self.layers, 2 * count, words), device="cuda")
        self.host = torch.empty(2 * count, self.layers, words, dtype=torch.int64, pin_memory=True)
        self.blocks, self.pages = (torch.randperm(2 * count)[:count] for _ in range(2))
        self.blocks_on_gpu = self.blocks.cuda()
        self.packed = torch.empty(count, self.layers, words, dtype=torch.int64, device="cuda")

    def movers(self, way: str) -> dict[str, Work]:
        """Return each way of queueing the move on the stream, having checked it."""
        torch = self.torch
        plan = ucx_md.CopyPlan(*ends(way, self.gpu.unbind(0), self.host.unbind(1)), dim=0)
        to, of = ends(way, self.blocks, self.pages)
        layers = torch.arange(self.layers)
        gpu = self.gpu.data_ptr() + (self.blocks[:, None] + layers * self.gpu.shape[1]) * BLOCK
        host = self.host.data_ptr() + (self.pages[:, None] * self.layers + layers) * BLOCK
        dsts, srcs = ends(way, gpu.flatten().numpy(), host.flatten().numpy())
        sizes = torch.full((gpu.numel(),), BLOCK).numpy()
        found = {
            OURS: functools.partial(plan.run, dst_blocks=to, src_blocks=of, stream=self.stream),
            BATCH: batch_copy(dsts, srcs, sizes, self.stream.cuda_stream),
            TORCH: self.upload_by_torch if way == "upload" else self.download_by_torch,
        }
        movers = {name: mover for name, mover in found.items() if mover}
        for name, mover in movers.items():
            self.host.copy_(torch.randint_like(self.gpu, 1 << 62).view_as(self.host))
            with torch.cuda.stream(self.stream):
                mover()
            self.stream.synchronize()
            moved = self.gpu[:, self.blocks_on_gpu].transpose(0, 1)
            check(torch.equal(moved, self.host.cuda()[self.pages]), f"{name}: {self.name}, {way}")
        return movers

    def gather(self) -> None:
        self.torch.index_select(self.gpu.transpose(0, 1), 0, self.blocks_on_gpu, out=self.packed)

    def scatter(self) -> None:
        self.gpu.index_copy_(1, self.blocks_on_gpu, self.packed.transpose(0, 1))

    @abstractmethod
    def upload_by_torch(self) -> None: ...

    @abstractmethod
    def download_by_torch(self) -> None: ...


class Scattered(Cache):
    """No two blocks are neighbours, so torch packs them on the CPU and makes one copy."""

    name, layers, target = "32 KiB blocks scattered on both sides", 1, 0.65

    @functools.cached_property
    def staging(self) -> Any:
        return self.torch.empty_like(self.packed, device="cpu", pin_memory=True)

    def upload_by_torch(self) -> None:
        self.torch.index_select(self.host, 0, self.pages, out=self.staging)
        self.packed.copy_(self.staging)
        self.scatter()

    def download_by_torch(self) -> None:
        self.gather()
        self.staging.copy_(self.packed)
        self.host.index_copy_(0, self.pages, self.staging)


class Paged(Cache):
    """A host page has one block of every layer, so torch makes one copy for each page."""

    name, layers, target = "64 layers and 2 MiB host pages", 64, 0.8

    @functools.cached_property
    def sides(self) -> tuple[list[Any], list[Any]]:
        return list(self.packed), [self.host[page] for page in self.pages.tolist()]

    def upload_by_torch(self) -> None:
        self.torch._foreach_copy_(*self.sides, non_blocking=True)
        self.scatter()

    def download_by_torch(self) -> None:
        self.gather()
        self.torch._foreach_copy_(*reversed(self.sides), non_blocking=True)
