"""What the torch examples share: the device, stand-ins for a GPU's streams, and the timing."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

CUDA: bool = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
# Without a GPU a pin is an mlock, which an ordinary user may use for only a few MiB.
SMALL = "--small" in sys.argv or not CUDA
ROUNDS = 5

# On the CPU all work is done when its call returns, so events do nothing and a stream is None.
backend = torch.get_device_module(DEVICE)  # torch.cuda or torch.cpu
Way = TypeVar("Way")


def new_stream() -> Any:
    return torch.cuda.Stream() if CUDA else None


def current_stream() -> Any:
    return torch.cuda.current_stream() if CUDA else None


def order(first: Any, then: Any) -> None:
    """Make later work on the stream `then` wait for what is now queued on `first`."""
    if CUDA:
        then.wait_stream(first)


def seconds(work: Callable[[], object]) -> float:
    """Time `work` from an idle device until all that it has queued has run."""
    backend.synchronize()
    start = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - start


def compare(title: str, trial: Callable[[Way], float], ways: Mapping[str, Way]) -> None:
    """Print the median of the seconds that `trial` returns for each way. The ways take turns."""
    rounds = [[trial(way) for way in ways.values()] for _ in range(1 + ROUNDS)]
    print(f"{title} ({torch.cuda.get_device_name() if CUDA else 'CPU'}, median of {ROUNDS})")
    for name, *times in zip(ways, *rounds[1:], strict=True):  # the first round only warms up
        print(f"  {name}: {statistics.median(times) * 1e3:.2f} ms")
