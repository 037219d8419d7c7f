"""Pin a NumPy data set where it lies, and feed its batches to a GPU with no staging copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import CUDA, DEVICE, SMALL, compare, current_stream, seconds

import ucx_md

BATCHES, BATCH_SIZE = (4, 4) if SMALL else (16, 128)
images = np.random.default_rng(0).integers(0, 256, (BATCHES, BATCH_SIZE, 3, 224, 224), np.uint8)
expected = images.reshape(BATCHES, -1).sum(axis=1).tolist()
batch = torch.empty(images.shape[1:], dtype=torch.uint8, device=DEVICE)
stream = current_stream()

# torch does best with a second, pinned copy of the whole data set.
second = torch.empty(images.shape, dtype=torch.uint8, pin_memory=CUDA)
second.copy_(torch.from_numpy(images))


def load(index: int) -> None:
    ucx_md.copy(batch, images[index], stream=stream)


def load_by_torch(index: int) -> None:
    batch.copy_(second[index], non_blocking=True)


def trial(load: Callable[[int], None]) -> float:
    totals: list[Any] = []

    def epoch() -> None:
        for index in range(BATCHES):
            load(index)
            totals.append(batch.sum())  # stands in for a training step

    elapsed = seconds(epoch)
    assert torch.stack(totals).tolist() == expected
    return elapsed


with ucx_md.register(images):
    compare(
        f"An epoch of {images.nbytes >> 20} MiB",
        trial,
        {"torch, from a pinned copy": load_by_torch, "ucx_md, in place": load},
    )
