"""A feeding loop: DataLoader workers fill shared, pinned slots, and send only the slots' numbers.

The usual way, each batch goes into new shared memory and is then copied again to be pinned.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from harness import CUDA, DEVICE, SMALL, compare, current_stream, seconds
from torch.utils.data import DataLoader

import ucx_md

SHAPE, BATCHES = ((2, 3, 32, 32), 16) if SMALL else ((32, 3, 224, 224), 48)
WORKERS, PREFETCH = 2, 2
SLOTS = WORKERS * PREFETCH + 2  # those that the workers have, and two that are being uploaded


class Slots:
    """The loader's sampler. It gives out a slot only when the last upload from it has run.

    An upload may be queued behind slow kernels, long after the call that queued it has returned.
    """

    def __init__(self) -> None:
        memory = ucx_md.alloc(SLOTS * torch.Size(SHAPE).numel(), shared=True)
        self.ring = memory.view((SLOTS, *SHAPE), "uint8")
        self.batches = torch.from_dlpack(self.ring)
        self.returned: collections.deque[int] = collections.deque()
        self.uploads: dict[int, ucx_md.Transfer] = {}

    def __iter__(self) -> Iterator[tuple[int, int]]:
        self.returned = collections.deque(range(SLOTS))  # between epochs no worker has a slot
        for index in range(BATCHES):
            slot = self.returned.popleft()
            if slot in self.uploads:
                self.uploads.pop(slot).wait()
            yield index, slot

    def upload(self, batch: object, slot: int, stream: object) -> None:
        """Queue the copy of a slot to `batch`. This is the only way to return a slot."""
        self.uploads[slot] = ucx_md.copy(batch, self.batches[slot], stream=stream)
        self.returned.append(slot)


class Filler:
    """The data set. A worker makes each batch in the slot that it is given."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.batches: Any = None

    def __getitem__(self, task: tuple[int, int]) -> int:
        if self.batches is None:  # once in each worker, however it was started
            self.batches = torch.from_dlpack(ucx_md.attach(self.key))
        index, slot = task
        self.batches[slot].fill_(index)
        return slot


class UsualBatches:
    def __getitem__(self, index: int) -> Any:
        return torch.full(SHAPE, index, dtype=torch.uint8)


def new_loader(dataset: object, sampler: Iterable[object], pin_memory: bool = False) -> Any:
    return DataLoader(
        dataset,
        sampler=sampler,
        batch_size=None,
        num_workers=WORKERS,
        prefetch_factor=PREFETCH,
        persistent_workers=True,
        pin_memory=pin_memory,
    )


def feed(loader: Any) -> Iterator[Any]:
    """Yield an epoch's batches on the device. Each is a new tensor, which the caller may keep."""
    for slot in loader:
        batch = torch.empty(SHAPE, dtype=torch.uint8, device=DEVICE)
        loader.sampler.upload(batch, slot, current_stream())
        yield batch


def trial(epoch: Callable[[], Iterable[Any]]) -> float:
    seen: list[Any] = []  # nothing is read back until the epoch is over
    elapsed = seconds(lambda: seen.extend(torch.stack(batch.aminmax()) for batch in epoch()))
    assert torch.stack(seen).tolist() == [[index, index] for index in range(BATCHES)]
    return elapsed


def main() -> None:
    usual = new_loader(UsualBatches(), range(BATCHES), pin_memory=CUDA)
    slots = Slots()
    with slots.ring:  # closing it ends the export
        ours = new_loader(Filler(slots.ring.export()), slots)
        compare(
            f"An epoch of {BATCHES} batches of {slots.batches[0].nbytes >> 10} KiB",
            trial,
            {
                "torch": lambda: (batch.to(DEVICE, non_blocking=True) for batch in usual),
                "ucx_md": lambda: feed(ours),
            },
        )


if __name__ == "__main__":
    main()
