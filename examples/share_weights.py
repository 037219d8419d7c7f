"""Hand a torch model's weights to another process, which computes with them where they lie."""

import sys
import time
from typing import Any

import torch
import torch.multiprocessing

import ucx_md

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, WIDTH = (8, 64) if "--small" in sys.argv else (200, 1024 if DEVICE == "cuda" else 128)


def build(device: str) -> Any:
    return torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH, device=device) for _ in range(LAYERS))
    )


def checksums(model: Any) -> list[int]:
    return [each.view(torch.int32).sum().item() for each in model.state_dict().values()]


def serve(pipe: Any) -> None:
    model = build("meta")
    while (weights := pipe.recv()) is not None:
        if isinstance(weights, bytes):
            buffers = ucx_md.attach_many(weights)
            # Given the capsule, torch skips a stream handshake that attached memory does not need.
            weights = {name: torch.from_dlpack(b.__dlpack__()) for name, b in buffers.items()}
        pipe.send("arrived")
        model.load_state_dict(weights, assign=True)
        pipe.send(checksums(model))


def hand_over(pipe: Any, model: Any, ours: bool) -> float:
    """Change the weights as a training step would, send them, and return the milliseconds."""
    weights = model.state_dict()
    for tensor in weights.values():
        tensor.mul_(1.01)
    expected = checksums(model)
    start = time.perf_counter()
    if ours:
        # The receiver's views keep the weights alive after this block has closed the export.
        with ucx_md.register_many(weights, domains=()) as registrations:
            pipe.send(registrations.export())
            pipe.recv()
    else:
        pipe.send(weights)
        pipe.recv()
    elapsed = time.perf_counter() - start
    seen = pipe.recv()
    assert seen == expected
    return elapsed * 1e3


def main() -> None:
    processes = torch.multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    server = processes.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()

    model, twin = build(DEVICE), build(DEVICE)
    if DEVICE == "cpu":
        # GPU memory is shared as it is. Host memory must come from a shared allocation.
        weights = model.state_dict()
        pool = ucx_md.Pool(4 * sum(each.nbytes for each in weights.values()), shared=True)
        for name, tensor in weights.items():
            block = pool.alloc(tensor.nbytes).view(tensor.shape, tensor.dtype)
            weights[name] = torch.from_dlpack(block).copy_(tensor)
        model.load_state_dict(weights, assign=True)

    print(f"Handing over {2 * LAYERS} {DEVICE} tensors, best of 3")
    print(f"ucx_md: {min(hand_over(pipe, model, True) for _ in range(3)):.1f} ms")
    print(f"torch.multiprocessing: {min(hand_over(pipe, twin, False) for _ in range(3)):.1f} ms")
    pipe.send(None)
    server.join()


if __name__ == "__main__":
    main()
