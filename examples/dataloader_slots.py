"""DataLoader workers fill shared, pinned slots and send only the slots' numbers.

The usual way, each batch goes into new shared memory and is then copied again to be pinned.
"""

import itertools
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

import ucx_md

SMALL = "--small" in sys.argv
SHAPE = (4 if SMALL else 32, 3, 224, 224)
BATCHES, WORKERS, PREFETCH = 8 if SMALL else 100, 2, 2
# A loader runs this far ahead of the batch that is being used.
SLOTS = WORKERS * PREFETCH + 1


class Batches:
    """Makes a batch, and returns it; or, given a key, puts it in a slot and returns the slot."""

    def __init__(self, key: bytes | None = None) -> None:
        self.key = key
        self.slots: Any = None

    def __len__(self) -> int:
        return BATCHES

    def __getitem__(self, index: int) -> Any:
        if self.key is None:
            return torch.full(SHAPE, index, dtype=torch.uint8)
        if self.slots is None:  # once in each worker, however it was started
            self.slots = torch.from_dlpack(ucx_md.attach(self.key))
        self.slots[index % SLOTS].fill_(index)
        return index % SLOTS


def loader(batches: Any, pin_memory: bool) -> Any:
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=WORKERS,
        prefetch_factor=PREFETCH,
        persistent_workers=True,
        pin_memory=pin_memory,
    )


def epoch(batches: Iterable[Any], device: str) -> float:
    """Move each batch to the device and check it. Return the milliseconds."""
    start, seen = time.perf_counter(), itertools.count()
    for batch in batches:
        # Reading the result waits for the copy, after which the slot may be filled again.
        low, high = torch.aminmax(batch.to(device, non_blocking=True))
        assert int(low) == int(high) == next(seen)
    assert next(seen) == BATCHES
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"An epoch of {BATCHES} batches to the {device} device, best of 2")
    usual = loader(Batches(), pin_memory=device == "cuda")
    print(f"DataLoader's own batches: {min(epoch(usual, device) for _ in range(2)):.1f} ms")

    memory = ucx_md.alloc(SLOTS * torch.Size(SHAPE).numel(), shared=True)  # pinned, given a GPU
    with memory.view((SLOTS, *SHAPE), "uint8") as ring:
        slots, ours = torch.from_dlpack(ring), loader(Batches(ring.export()), pin_memory=False)
        best = min(epoch((slots[number] for number in ours), device) for _ in range(2))
    print(f"ucx_md: {best:.1f} ms")


if __name__ == "__main__":
    main()
