"""Measure what it costs to import the package."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, medians

_PROGRAM = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
_PEER = "import cuda.bindings.driver"


def _import_ms(statement: str, bytecode: str) -> float:
    # An installed package has its bytecode, but a checkout may not: the warm-up writes it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    command = [sys.executable, "-P", "-c", _PROGRAM.format(statement)]
    return 1e3 * float(subprocess.check_output(command, env=environment).split()[-1])


def rows(quick: bool) -> Iterator[Row]:
    statements = ("import ucx_md", "from ucx_md import register", _PEER)
    with tempfile.TemporaryDirectory() as folder:
        trials = (functools.partial(_import_ms, each, folder) for each in statements)
        bare, loaded, peer = medians(*trials, rounds=1 if quick else 5)
    yield Row(statements[0], bare, "ms", peer=_PEER, peer_value=peer, target_value=30)
    note = "the first name used loads the package"
    yield Row(
        statements[1], loaded, "ms", peer=_PEER, peer_value=peer, note=note, key=Key.FIRST_USE
    )
