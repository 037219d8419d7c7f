"""Weight sync: after each training step, a server process copies the trainer's weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing
from harness import CUDA, DEVICE, SMALL, backend, compare, seconds

import ucx_md

Weights = dict[str, Any]
Connect = Callable[[Weights, Any], Callable[[], object]]
LAYERS, WIDTH = (8, 64) if SMALL else (200, 1024)


def connect(own: Weights, key: bytes) -> Callable[[], object]:
    """In the server, map the trainer's weights, and return the call that copies them."""
    return ucx_md.CopyPlan(own, ucx_md.attach_many(key)).run


def connect_by_torch(own: Weights, theirs: Weights) -> Callable[[], object]:
    return functools.partial(torch._foreach_copy_, list(own.values()), list(theirs.values()))


def new_weights() -> Weights:
    layers = (torch.nn.Linear(WIDTH, WIDTH, device=DEVICE) for _ in range(LAYERS))
    return dict(torch.nn.Sequential(*layers).state_dict())


def checksums(weights: Weights) -> Any:
    return torch.stack([each.view(torch.int32).sum() for each in weights.values()]).tolist()


def serve(pipe: Any, connect: Connect) -> None:
    own = new_weights()
    while (message := pipe.recv()) != "stop":
        if message == "check":
            pipe.send(checksums(own))
            continue
        if message != "sync":
            pull = connect(own, message)
        pull()
        backend.synchronize()  # the trainer may change its weights once it has the answer
        pipe.send("done")


class Trainer:
    """Has weights, and a server that it sends them to with `torch.multiprocessing`."""

    def __init__(self, connect: Connect) -> None:
        processes = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = processes.Pipe()
        self.server = processes.Process(target=serve, args=(theirs, connect), daemon=True)
        self.server.start()
        theirs.close()

    @functools.cached_property
    def weights(self) -> Weights:
        return new_weights()

    def ask(self, message: object) -> Any:
        backend.synchronize()  # the weights are final before the server reads them
        self.pipe.send(message)
        return self.pipe.recv()

    def share(self) -> None:
        """Sync weights that the server may not have seen. It keeps them mapped afterwards."""
        self.ask(self.weights)

    def sync(self) -> None:
        self.ask("sync")


class KeyTrainer(Trainer):
    """Sends one key for all the weights."""

    def share(self) -> None:
        # The server's plan keeps the weights mapped after this block has closed the export.
        with ucx_md.register_many(self.weights, domains=()) as registrations:
            self.ask(registrations.export())


def trial(trainer: Trainer, *, again: bool) -> float:
    torch._foreach_add_(list(trainer.weights.values()), 0.01)  # stands in for a training step
    elapsed = seconds(trainer.share if again else trainer.sync)
    assert trainer.ask("check") == checksums(trainer.weights)
    return elapsed


def main() -> None:
    trainers = {"torch": Trainer(connect_by_torch), "ucx_md": (ours := KeyTrainer(connect))}
    if not CUDA:  # GPU memory is shared as it is, but host memory must be allocated for that
        ours.weights = ucx_md.alloc_like(ours.weights, shared=True)
    size = sum(each.nbytes for each in ours.weights.values())
    title = f"Syncing {2 * LAYERS} tensors, {size / 2**20:.1f} MiB"
    compare(f"{title}, shared again each time", functools.partial(trial, again=True), trainers)
    compare(f"{title}, shared once", functools.partial(trial, again=False), trainers)
    for trainer in trainers.values():
        trainer.pipe.send("stop")
    for trainer in trainers.values():
        trainer.server.join()


if __name__ == "__main__":
    main()
