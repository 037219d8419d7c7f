"""What it costs to import the package."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from ucx_md._bench.measure import Row, medians

_PROGRAM = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
_PEER = "cuda.bindings.driver"


def _import_ms(module: str, bytecode: str) -> float:
    # An installed package has its bytecode, but a checkout may not: the warm-up writes it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    command = [sys.executable, "-P", "-c", _PROGRAM.format(module)]
    return 1e3 * float(subprocess.check_output(command, env=environment).split()[-1])


def rows(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        modules = ("ucx_md", "ucx_md; ucx_md.register", _PEER)
        trials = (functools.partial(_import_ms, module, folder) for module in modules)
        ours, loaded, peer = medians(*trials, rounds=1 if quick else 9)
    yield Row("import ucx_md", ours, "ms", peer=f"import {_PEER}", peer_value=peer, target_value=30)
    yield Row("import ucx_md, and load its core at the first use of a name", loaded, "ms")
