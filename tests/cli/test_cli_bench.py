"""`ucx-md bench`: its verdicts, its timing helpers, and groups that fail."""

import gc
import json

import pytest

import ucx_md
from support import command
from ucx_md._bench import growth, measure
from ucx_md._bench.measure import Row

STAND_INS = """
import os, signal, sys, types

def group(rows):
    sys.modules[f"ucx_md._bench.{rows.__name__}"] = types.SimpleNamespace(rows=rows)

@group
def copies(quick):
    from ucx_md._bench.measure import Row
    print("a library's chatter")
    yield Row("up", 40.0, "GB/s", peer="torch", peer_value=8.0, higher_is_better=True,
              target_ratio=4, series="up", size=1 if quick else 2)
    yield Row("hit", 2.0, "us", target_value=1.5, note="a remark")
    yield Row("down", skipped="no GPU")

@group
def gdr(quick):
    from ucx_md._bench.measure import Row, check
    yield Row("before the error", 1.0, "us")
    check(False, "a write")

@group
def nixl(quick):
    from ucx_md._bench.measure import Row
    yield Row("before the crash", 1.0, "us")
    os.kill(os.getpid(), signal.SIGKILL)

@group
def sharing(quick):
    sys.modules["numpy"] = None
    import numpy

sys.modules["ucx_md._bench.mpi"] = types.SimpleNamespace(run=lambda *given: print(*given) or 3)
"""


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STAND_INS)
    return lambda *arguments, status=0: command.ucx_md(
        "bench", *arguments, status=status, path=tmp_path, **command.NO_GPU
    )


@pytest.mark.parametrize(
    ("fields", "ratio", "met"),
    [
        ({"peer_value": 8, "target_ratio": 4}, 4, True),
        ({"peer_value": 8, "target_ratio": 4.1}, 4, False),
        ({"peer_value": 8, "target_ratio": 0.25, "higher_is_better": True}, 0.25, True),
        ({"peer_value": 8, "target_ratio": 0.3, "higher_is_better": True}, 0.25, False),
        ({"target_value": 2}, None, True),
        ({"target_value": 1}, None, False),
        ({"target_value": 3, "higher_is_better": True}, None, False),
        ({"peer_value": 1, "target_difference": 1}, 0.5, True),
        ({"peer_value": 1, "target_difference": 0.5}, 0.5, False),
        ({"peer_value": 4, "target_difference": 1, "higher_is_better": True}, 0.5, False),
        ({"target_ratio": 4}, None, None),
        ({"peer_value": 8}, 4, None),
    ],
)
def test_verdicts(fields, ratio, met):
    row = Row("work", 2, "us", **fields)
    assert (row.ratio, row.met) == (ratio, met)


def test_trials_take_turns_and_the_warm_up_is_left_out():
    order = []

    def trial(name, *samples):
        remaining = iter(samples)
        return lambda: order.append(name) or next(remaining)

    trials = trial("a", 99, 1, 2, 9), trial("b", 99, 7, 5, 6)
    assert measure.medians(*trials, rounds=3) == [2, 6]
    assert "".join(order) == "baabbaab"


def test_timing_repeats_the_work_and_restores_the_collector():
    calls = []
    (seconds,) = measure.compare(lambda: calls.append(gc.isenabled()), calls=5, rounds=2)
    assert calls == [False] * 15 and seconds > 0
    with pytest.raises(ZeroDivisionError):
        measure.timed(lambda: 1 / 0)
    assert gc.isenabled()


def test_each_figure_stands_beside_its_baseline_and_target(bench):
    result = bench("copies", "sharing")
    assert result.stdout.startswith("Machine: ") and "no GPU\nVersions: linux " in result.stdout
    assert result.stdout.endswith(
        "[1/2] copies\n"
        "  met    up: 40 GB/s | torch: 8 GB/s (5x) | target: 4x\n"
        "  MISSED hit: 2 us | target: at most 1.5 us | a remark\n"
        "  skip   down: no GPU\n"
        "\n[2/2] sharing\n"
        "  skip   sharing: it needs NumPy: pip install numpy\n"
        "\n1 of 2 targets met\n"
    )
    assert "[2/2] sharing" in result.stderr


def test_a_group_that_fails_or_dies_loses_no_row(bench):
    result = bench("gdr, nixl", "copies", "--json", "--quick", status=1)
    report = json.loads(result.stdout)
    names = [row["name"] for row in report["rows"]]
    assert names == ["before the error", "before the crash", "up", "hit", "down"]
    expected = {"group": "copies", "ratio": 5, "met": True, "series": "up", "size": 1}
    assert report["rows"][2].items() >= expected.items()
    assert report["failures"] == [
        {"group": "gdr", "error": "RuntimeError: wrong bytes after a write"},
        {"group": "nixl", "error": "its process was killed: Killed"},
    ]
    assert report["quick"] and report["machine"]["versions"].keys() >= {"ucx_md", "python"}
    assert "failed: gdr, nixl" in result.stderr


def test_one_log_of_both_streams_has_each_heading_once():
    shell = "sh", "-c", '"$@" 2>&1', "sh"
    log = command.run(*shell, *command.UCX_MD, "bench", "gdr", "--quick", **command.NO_GPU).stdout
    assert log.count("[1/1] gdr") == 1


def test_a_bad_option_ends_it_before_any_group_runs():
    result = command.ucx_md("bench", status=2, UCXMD_COPY_THREADS="many")
    assert "UCXMD_COPY_THREADS='many': use a whole number" in result.stderr and not result.stdout


def test_mpi_gets_its_arguments_and_gives_the_status(bench):
    assert bench("--mpi", "--pairs", "6", "--json", status=3).stdout == "6 False True\n"


def test_the_import_is_measured():
    row, _ = json.loads(command.ucx_md("bench", "startup", "--quick", "--json").stdout)["rows"]
    assert row["value"] > 0 and row["peer_value"] > 0 and row["target_value"] == 30


@pytest.mark.parametrize(("name", "_", "case"), growth._cases, ids=[c[0] for c in growth._cases])
def test_each_growth_case_gives_a_row_at_two_sizes(name, _, case):
    row = growth._measure(name, 2, case)
    assert (row.name, row.peer) == (f"{name}, each of 20", "each of 2")
    assert row.value > 0 and row.peer_value > 0


def test_a_copy_to_a_list_that_leaves_one_out_gives_no_figure(monkeypatch):
    copy = ucx_md.copy
    monkeypatch.setattr(ucx_md, "copy", lambda dst, src: copy(dst[:-1], src[:-1]))
    with pytest.raises(RuntimeError, match="wrong bytes"):
        growth._one_source(3)
