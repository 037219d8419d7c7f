"""The C's includes and symbols run one way. `lint-imports` checks the same of the Python."""

import graphlib
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.paths import ROOT

MD = ROOT / "md"
# Lowest first. Folders in one layer may not use one another.
LAYERS = [
    ["base"],
    ["cuda"],
    ["cache", "memory", "copy"],
    ["py/base"],
    ["py/cuda"],
    ["py/memory"],
    ["py/views"],
    ["py/cache"],
    ["py/copy"],
    ["py", ".", "gdr", "host_pin", "ipc", "verbs"],
]
HEIGHTS = {MD / folder: height for height, layer in enumerate(LAYERS) for folder in layer}


def upward(uses: dict[Path, set[Path]]) -> list[str]:
    return [
        f"{user.relative_to(MD)} uses {used.relative_to(MD)}"
        for user, all_used in uses.items()
        for used in all_used
        if used.parent != user.parent and HEIGHTS[used.parent] >= HEIGHTS[user.parent]
    ]


def includes() -> dict[Path, set[Path]]:
    return {
        path: {
            (path.parent / name).resolve() if (path.parent / name).exists() else MD / name
            for name in re.findall(r'#include "(.+)"', path.read_text())
        }
        for path in MD.rglob("*.[ch]")
    }


def symbols(scratch: Path) -> dict[Path, set[Path]]:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-c", "-D_GNU_SOURCE", f"-I{MD}"]
    compiler += [f"-I{sysconfig.get_path('include')}", "-o", scratch / "unit.o"]
    defined, needed = {}, {}
    for source in MD.rglob("*.c"):
        subprocess.run([*compiler, source], check=True)
        listing = subprocess.check_output(["nm", "-gP", scratch / "unit.o"], text=True)
        kinds = dict(line.split()[:2] for line in listing.splitlines())
        defined |= {name: source for name, kind in kinds.items() if kind != "U"}
        needed[source] = {name for name, kind in kinds.items() if kind == "U"}
    return {user: {defined[n] for n in names & defined.keys()} for user, names in needed.items()}


@pytest.mark.parametrize("kind", ["includes", "symbols"])
def test_the_c_uses_only_what_is_below_it(kind, tmp_path):
    uses = includes() if kind == "includes" else symbols(tmp_path)
    assert sum(map(len, uses.values())) > 50
    assert upward(uses) == []
    graphlib.TopologicalSorter(uses).prepare()  # this raises on a cycle


@pytest.mark.parametrize("folder", ["ucx_md", "md", "tests"])
def test_few_files_lie_loose(folder):
    loose = [each for each in (ROOT / folder).iterdir() if each.suffix in (".py", ".c", ".h")]
    assert len(loose) <= 14
