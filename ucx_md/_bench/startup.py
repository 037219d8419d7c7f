"""What it costs to import the package."""

import functools
import subprocess
import sys
from collections.abc import Iterator

from ucx_md._bench.measure import Row, medians

_PROGRAM = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def _import_ms(module: str) -> float:
    command = [sys.executable, "-P", "-c", _PROGRAM.format(module)]
    return 1e3 * float(subprocess.check_output(command).split()[-1])


def rows(quick: bool) -> Iterator[Row]:
    peer = "cuda.bindings.driver"
    trials = (functools.partial(_import_ms, module) for module in ("ucx_md", peer))
    ours, theirs = medians(*trials, rounds=1 if quick else 7)
    yield Row(
        "import ucx_md", ours, "ms", peer=f"import {peer}", peer_value=theirs, target_value=30
    )
