"""Checkpoint without stopping: copy the state beside the next step, and write it on a thread."""

import copy
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from harness import DEVICE, SMALL, backend, compare, current_stream, new_stream, order, seconds

import ucx_md

LAYERS, WIDTH, TOKENS = (4, 64, 16) if SMALL else (32, 1024, 2048)

model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device=DEVICE) for _ in range(LAYERS)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
tokens, side = torch.randn(TOKENS, WIDTH, device=DEVICE), new_stream()


def train_step() -> None:
    optimizer.zero_grad()
    model(tokens).square().mean().backward()
    # Nothing may change the state while it is being copied. A model that changes buffers in its
    # forward pass, as batch normalization does, must wait before that instead.
    order(side, current_stream())
    optimizer.step()


train_step()  # the optimizer makes its state in the first step
# The optimizer's settings are left out: `copy` cannot write a number, such as a new learning rate.
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
snapshot = ucx_md.alloc_like(state)  # pinned, and used again for each checkpoint


def take_snapshot() -> ucx_md.Transfer:
    order(current_stream(), side)  # the last step has finished
    return ucx_md.copy(snapshot, state, stream=side)


def write(transfer: ucx_md.Transfer, settings: object, path: str) -> None:
    transfer.wait()
    torch.save({**snapshot, "param_groups": settings}, path)


def tensors(tree: Any) -> list[Any]:
    return [
        each for group in (tree["model"], *tree["optimizer"].values()) for each in group.values()
    ]


live, copies = tensors(state), tensors(snapshot)


def take_snapshot_by_torch() -> None:
    order(current_stream(), side)
    with backend.stream(side):
        torch._foreach_copy_(copies, live, non_blocking=True)


def check(tree: Any, expected: list[Any]) -> None:
    assert all(torch.equal(a.to(DEVICE), b) for a, b in zip(tensors(tree), expected, strict=True))
    assert not all(map(torch.equal, live, expected))  # training has gone on


def trial(take: Callable[[], object] | None) -> float:
    def step() -> None:
        if take:
            take()
        train_step()

    expected = [each.clone() for each in live]
    elapsed = seconds(step)
    if take:
        check(snapshot, expected)
    return elapsed


compare(
    f"A training step beside a snapshot of {sum(each.nbytes for each in live) / 2**20:.1f} MiB",
    trial,
    {"no snapshot": None, "torch": take_snapshot_by_torch, "ucx_md": take_snapshot},
)

with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as writer:
    path, expected = f"{folder}/checkpoint.pt", [each.clone() for each in live]
    settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
    written = writer.submit(write, take_snapshot(), settings, path)
    for _ in range(3):
        train_step()
    written.result()  # the next snapshot must wait for this
    check(torch.load(path, mmap=True), expected)
