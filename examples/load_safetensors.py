"""Load a safetensors file to a GPU straight from its read-only memory mapping."""

import json
import mmap
import sys
import tempfile
import time
from collections.abc import Callable

import safetensors.torch
import torch

import ucx_md

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}
Weights = dict[str, torch.Tensor]

device = "cuda" if torch.cuda.is_available() else "cpu"


def ours(path: str) -> Weights:
    weights = {}
    with open(path, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:start]))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        begin, end = (start + offset for offset in entry["data_offsets"])
        raw = torch.empty(end - begin, dtype=torch.uint8, device=device)
        ucx_md.copy(raw, data[begin:end])
        weights[name] = raw.view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return weights


def usual(path: str) -> Weights:
    # On the CPU load_file only maps the file, so make it read the bytes as well.
    weights = safetensors.torch.load_file(path, device=device)
    return weights if device == "cuda" else {name: each.clone() for name, each in weights.items()}


def milliseconds(load: Callable[[str], Weights], path: str, expected: Weights) -> float:
    start = time.perf_counter()
    weights = load(path)
    if device == "cuda":
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name], expected[name]) for name in expected)
    return elapsed * 1e3


layers, width = (4, 256) if "--small" in sys.argv else (16, 4096 if device == "cuda" else 1024)
model = {
    f"layers.{index}.weight": torch.randn(2 * width, width, dtype=torch.bfloat16, device=device)
    for index in range(layers)
}
with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/model.safetensors"
    safetensors.torch.save_file(model, path)
    size = sum(each.nbytes for each in model.values())
    print(f"{size >> 20} MiB from the page cache to the {device} device, best of 3")
    for label, load in (("safetensors.torch.load_file", usual), ("ucx_md", ours)):
        print(f"{label}: {min(milliseconds(load, path, model) for _ in range(3)):.1f} ms")
