"""Each example runs at its small size, with and without a GPU. They check their own results."""

import importlib.util
import re
import sys

import pytest

from doubles import sim_cuda
from support import command
from support.paths import ROOT

FOLDER = ROOT / "examples"
# The RDMA write needs a device, so the tests of the ib domain run it.
COMPARISONS = sorted({path.stem for path in FOLDER.glob("*.py")} - {"quickstart", "rdma_write"})


def test_quickstart_uses_the_gpu():
    output = command.run(sys.executable, FOLDER / "quickstart.py", "--small").stdout
    assert "MiB in cuda_copy\ncopied it to cuda memory" in output
    assert output.endswith("it came back unchanged\n")


def test_quickstart_needs_no_gpu():
    output = command.run(sys.executable, FOLDER / "quickstart.py", **command.NO_GPU).stdout
    assert "MiB in host\ncopied it to host memory" in output
    assert output.endswith("it came back unchanged\n")


@pytest.mark.parametrize("name", COMPARISONS)
def test_an_example_prints_its_time_beside_the_usual_one(name):
    path = FOLDER / f"{name}.py"
    for package in re.findall(r"(?m)^(?:import|from) (torch|safetensors)\b", path.read_text()):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    # torch cannot use the simulated driver.
    variables = command.NO_GPU if sim_cuda.active() else {}
    output = command.run(sys.executable, path, "--small", **variables).stdout
    assert {"torch", "ucx_md"} <= set(re.findall(r"(?m)^  (\w+).*: [\d.]+ ms$", output)), output


def test_the_manual_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(\w+\.py)\)", (ROOT / "docs/examples.md").read_text())
    assert sorted(listed) == sorted(path.name for path in FOLDER.glob("*.py"))


# `epoch` returns how many batches arrived wrong. Without the wait, its consumer must be slow
# enough for some to do so, or the first count would prove nothing.
SLOW_CONSUMER = """
import torch, ucx_md
from dataloader_slots import BATCHES, SHAPE, Filler, Slots, feed, new_loader

slots = Slots()
loader = new_loader(Filler(slots.ring.export()), slots)
{epoch}
epoch(3)  # an epoch that is left early, with its uploads still queued
print(epoch(BATCHES), epoch(BATCHES))
ucx_md.Transfer.wait = lambda self: None
print(epoch(BATCHES))
"""
BEHIND_A_KERNEL = """
def epoch(count):
    batches = []
    for _, batch in zip(range(count), feed(loader)):
        batches.append(batch)
        torch.cuda._sleep(50_000_000)  # clock cycles
    if count == BATCHES:
        return sum(bool((each != n).any()) for n, each in enumerate(batches))
"""
BEHIND_A_STALL = """
import numpy
from cuda.bindings import driver as cu
from doubles import sim_cuda

cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
stream, seen = cu.cuStreamCreate(1)[1], numpy.empty((BATCHES, *SHAPE), "uint8")
batches = ucx_md.alloc_like(list(seen), mem_type="cuda")

def epoch(count):
    for batch, slot in zip(batches[:count], loader):
        slots.upload(batch, slot, stream)
        sim_cuda.stall(stream, 0.03)
    if count == BATCHES:
        ucx_md.copy(list(seen), batches, stream=stream).wait()
        cu.cuStreamSynchronize(stream)
        return sum(bool((each != n).any()) for n, each in enumerate(seen))
"""


@pytest.mark.parametrize(
    "epoch",
    [
        pytest.param(BEHIND_A_KERNEL, id="kernel", marks=pytest.mark.real_gpu),
        pytest.param(BEHIND_A_STALL, id="stall", marks=pytest.mark.sim_gpu),
    ],
)
def test_no_slot_is_filled_again_while_its_upload_waits_behind_a_slow_consumer(epoch):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    program, path = SLOW_CONSUMER.format(epoch=epoch), f"{FOLDER}:{ROOT / 'tests'}"
    output = command.run(sys.executable, "-c", program, "--small", path=path).stdout
    *with_the_wait, without = map(int, output.split())
    assert with_the_wait == [0, 0]
    assert without > 0
