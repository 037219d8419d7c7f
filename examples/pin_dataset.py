"""Pin a NumPy data set where it lies, and feed its batches to a GPU with no staging copy."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch

import ucx_md

device = "cuda" if torch.cuda.is_available() else "cpu"
# Without a GPU the pin is an mlock, which an ordinary user may use for only a few MiB.
batches, batch_size = (4, 4) if "--small" in sys.argv or device == "cpu" else (32, 256)
images = np.random.default_rng(0).integers(0, 256, (batches, batch_size, 3, 224, 224), np.uint8)
batch = torch.empty(images.shape[1:], dtype=torch.uint8, device=device)
stream = torch.cuda.current_stream() if device == "cuda" else None
expected = images.reshape(batches, -1).sum(axis=1).tolist()


def epoch(load: Callable[[int], object]) -> float:
    """Sum each batch, as a stand-in for a training step, and return the milliseconds."""
    start = time.perf_counter()
    totals = []
    for index in range(batches):
        load(index)
        totals.append(batch.sum())
    results = torch.stack(totals).tolist()
    elapsed = time.perf_counter() - start
    assert results == expected
    return elapsed * 1e3


def usual(index: int) -> None:
    source = torch.from_numpy(images[index])
    batch.copy_(source.pin_memory() if device == "cuda" else source, non_blocking=True)


def ours(index: int) -> None:
    ucx_md.copy(batch, images[index], stream=stream)


label = "pin_memory() and copy_()" if device == "cuda" else "copy_()"
print(f"An epoch of {images.nbytes >> 20} MiB to the {device} device, best of 3")
print(f"{label}: {min(epoch(usual) for _ in range(3)):.1f} ms")
with ucx_md.register(images):
    print(f"ucx_md: {min(epoch(ours) for _ in range(3)):.1f} ms")
