"""`ucx-md bench`: run each group in a fresh process, and print its rows as they come."""

import contextlib
import dataclasses
import importlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from ucx_md import limits
from ucx_md._base.errors import UnsupportedError
from ucx_md._bench.measure import Row
from ucx_md._cli import machine, output, worker

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def measure(group: str, quick: bool) -> Iterator[dict[str, Any]]:
    """Yield a group's rows. This runs in the worker."""
    try:
        for row in importlib.import_module(f"ucx_md._bench.{group}").rows(quick):
            yield dataclasses.asdict(row)
    except ModuleNotFoundError as error:
        if error.name != "numpy":
            raise
        yield dataclasses.asdict(Row(group, skipped="it needs NumPy: pip install numpy"))


def _figure(value: float, unit: str = "") -> str:
    number = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()


def _target(row: Row) -> str | None:
    if row.target_value is not None:
        bound = "at least" if row.higher_is_better else "at most"
        return f"{bound} {_figure(row.target_value, row.unit)}"
    if row.target_difference is not None:
        return f"within {_figure(row.target_difference, row.unit)}"
    return None if row.target_ratio is None else f"{_figure(row.target_ratio)}x"


def _print_row(row: Row, file: TextIO | None) -> None:
    if row.value is None:
        output.line(f"  {'skip':<7}", f"{row.name}: {row.skipped}", file=file)
        return
    verdict = _VERDICTS[row.met]
    parts = [f"{row.name}: {_figure(row.value, row.unit)}"]
    if row.threads and row.threads > 1:
        parts[0] += f" on up to {row.threads} threads"
    if row.peer_value is not None:
        ratio = "" if row.ratio is None else f" ({_figure(row.ratio)}x)"
        parts.append(f"{row.peer}: {_figure(row.peer_value, row.unit)}{ratio}")
    if target := _target(row):
        parts.append(f"target: {target}")
    if row.note:
        parts.append(row.note)
    output.line(f"  {verdict:<7}", " | ".join(parts), verdict=verdict, file=file)


def _print_machine(facts: dict[str, Any], file: TextIO | None) -> None:
    hardware = [f"{facts['usable_cpus']} CPUs of {facts['cpu']}"]
    if facts["ram"]:
        hardware.append(f"{limits.format_size(facts['ram'])} of RAM")
    gpus = [f"{count} x {name}" for name, count in Counter(facts["gpus"]).items()]
    output.line("Machine:  ", ", ".join(hardware + (gpus or ["no GPU"])), file=file)
    versions = (f"{name} {number}" for name, number in facts["versions"].items())
    output.line("Versions: ", ", ".join(versions), file=file)
    output.line("Ratios:   ", "above 1x, ucx_md is better than its baseline", file=file)


def run(groups: Sequence[str], quick: bool, as_json: bool) -> int:
    # With --json the table is the progress report.
    table = sys.stderr if as_json else sys.stdout
    facts = machine.describe()
    _print_machine(facts, table)
    rows, failures = [], []
    for number, group in enumerate(groups, 1):
        output.line(file=table)
        heading = f"[{number}/{len(groups)}] {group}"
        output.line(heading, file=table)
        if not as_json and output.stdout_is_out_of_sight():
            output.line(heading, file=sys.stderr)
        try:
            with contextlib.closing(worker.results(__name__, "measure", group, quick)) as results:
                for fields in results:
                    row = Row(**fields)
                    _print_row(row, table)
                    rows.append({"group": group, **fields, "ratio": row.ratio, "met": row.met})
        except worker.WorkerError as error:
            output.line(f"  {'FAIL':<7}", f"{group}: {error}", verdict="FAIL", file=table)
            failures.append({"group": group, "error": str(error)})
    met = [row["met"] for row in rows if row["met"] is not None]
    summary = f"{sum(met)} of {len(met)} targets met"
    if quick:
        summary += " (they are set for the full sizes, not for --quick)"
    if failures:
        summary += f"; failed: {', '.join(failure['group'] for failure in failures)}"
    output.line(file=table)
    output.line(text=summary, file=table)
    if as_json:
        output.as_json({"machine": facts, "quick": quick, "rows": rows, "failures": failures})
    return 1 if failures else 0


def run_mpi(pairs: int | None, quick: bool, as_json: bool) -> int:
    try:
        return int(importlib.import_module("ucx_md._bench.mpi").run(pairs, quick, as_json))
    except ModuleNotFoundError as error:
        if error.name not in ("numpy", "mpi4py"):
            raise
        raise UnsupportedError(
            f"bench --mpi needs {error.name}: pip install {error.name}"
        ) from None
