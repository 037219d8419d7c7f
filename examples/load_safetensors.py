"""Load one tensor-parallel rank's share of a model, from several safetensors files."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from harness import CUDA, DEVICE, SMALL, compare, seconds

import ucx_md

Weights = dict[str, Any]
FILES, LAYERS_IN_FILE, WIDTH = (2, 2, 64) if SMALL else (4, 3, 2048)
RANK, RANKS = 1, 2


def share_of(weights: Weights) -> Weights:
    """Return views of this rank's rows of each `up`, and of its columns of each `down`."""
    return {
        name: weight.chunk(RANKS, dim=1 if name.endswith("down") else 0)[RANK]
        for name, weight in weights.items()
    }


def mapped(folder: str) -> Weights:
    """Map the files. No weight is read until it is copied."""
    files = map(safetensors.torch.load_file, sorted(Path(folder).glob("*.safetensors")))
    return {name: weight for file in files for name, weight in file.items()}


def load(parameters: Weights, views: Weights) -> None:
    ucx_md.copy(parameters, views)  # matched by name, whatever the strides


def load_by_torch(parameters: Weights, views: Weights) -> None:
    for name, view in views.items():
        parameters[name].copy_(view)


def load_by_torch_pinned(parameters: Weights, views: Weights) -> None:
    for name, view in views.items():
        staging = torch.empty(view.shape, dtype=view.dtype, pin_memory=CUDA).copy_(view)
        parameters[name].copy_(staging, non_blocking=True)


def save(folder: str) -> Weights:
    """Write a model of random weights, and return it."""
    model = {}
    for file in range(FILES):
        weights = {
            f"layers.{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
            for layer in range(file * LAYERS_IN_FILE, (file + 1) * LAYERS_IN_FILE)
            for name, shape in (("up", (4 * WIDTH, WIDTH)), ("down", (WIDTH, 4 * WIDTH)))
        }
        safetensors.torch.save_file(weights, f"{folder}/model-{file}.safetensors")
        model.update(weights)
    return model


def trial(load: Callable[[Weights, Weights], None]) -> float:
    parameters = {name: each.new_zeros(each.shape) for name, each in expected.items()}
    elapsed = seconds(lambda: load(parameters, share_of(mapped(folder))))
    assert all(torch.equal(parameters[name], expected[name]) for name in expected)
    return elapsed


with tempfile.TemporaryDirectory() as folder:
    expected = share_of(save(folder))
    size = sum(each.nbytes for each in expected.values())
    compare(
        f"Loading {size / 2**20:g} MiB from {FILES} files in the page cache",
        trial,
        {"torch": load_by_torch, "torch, pinned staging": load_by_torch_pinned, "ucx_md": load},
    )
