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
    assert "ucx_md" in output and len(re.findall(r"\d ms\b", output)) >= 2, output
