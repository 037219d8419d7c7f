"""Run a model whose weights stay on the host. One layer is uploaded while another computes."""

from collections.abc import Callable
from typing import Any

import torch
from harness import DEVICE, SMALL, backend, compare, current_stream, new_stream, order, seconds

import ucx_md

LAYERS, WIDTH, TOKENS = (5, 64, 16) if SMALL else (16, 2048, 8192)
OPTIONS = {"dtype": torch.bfloat16, "device": DEVICE}
torch.set_grad_enabled(False)


def new_layer() -> Any:
    return torch.nn.Sequential(
        torch.nn.LayerNorm(WIDTH, **OPTIONS),
        torch.nn.Linear(WIDTH, 4 * WIDTH, **OPTIONS),
        torch.nn.GELU(),
        torch.nn.Linear(4 * WIDTH, WIDTH, **OPTIONS),
    )


model = [new_layer() for _ in range(LAYERS)]
tokens = expected = torch.randn(TOKENS, WIDTH, **OPTIONS)
for layer in model:
    expected = expected + layer(expected)

# All the weights go into one pinned allocation, and the GPU keeps room for two layers.
on_host = ucx_md.alloc_like([layer.state_dict() for layer in model])
ucx_md.copy(on_host, [layer.state_dict() for layer in model])
del model[2:], layer
plans = [ucx_md.CopyPlan(model[n % 2].state_dict(), on_host[n]) for n in range(LAYERS)]
lists = [(list(model[n % 2].parameters()), list(on_host[n].values())) for n in range(LAYERS)]
side, computed = new_stream(), [backend.Event(), backend.Event()]


def upload(n: int) -> None:
    plans[n].run(stream=side)


def upload_by_torch(n: int) -> None:
    with backend.stream(side):
        torch._foreach_copy_(*lists[n], non_blocking=True)


def forward(upload: Callable[[int], None]) -> Any:
    """Queue the whole pass. The CPU runs ahead, so each upload overlaps the layer before it."""
    hidden = tokens
    for n in range(LAYERS):
        computed[n % 2].wait(side)  # the layer that had this room has finished
        upload(n)
        order(side, current_stream())
        hidden = hidden + model[n % 2](hidden)
        computed[n % 2].record()
    return hidden


def trial(upload: Callable[[int], None]) -> float:
    results = []
    elapsed = seconds(lambda: results.append(forward(upload)))
    assert torch.equal(results[0], expected)
    return elapsed


size = sum(each.nbytes for weights in on_host for each in weights.values())
compare(
    f"A forward pass that uploads {size / 2**20:.1f} MiB of pinned weights",
    trial,
    {"torch": upload_by_torch, "ucx_md": upload},
)
