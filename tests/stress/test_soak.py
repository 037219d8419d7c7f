"""Two processes of eight threads do everything at once, and end with what they began with.

SOAK_SECONDS sets how long, and SOAK_SEED the random choices. On a real GPU, nothing else may
allocate or free its memory meanwhile.
"""

import multiprocessing
import os
import time
from collections import Counter

import pytest

from stress.soak import gauges, member

SECONDS = float(os.environ.get("SOAK_SECONDS") or 3)
SEED = int(os.environ.get("SOAK_SEED") or 0)
THREADS = 8
SETTLING = 20


@pytest.fixture
def controls():
    spawn = multiprocessing.get_context("spawn")
    twins = zip(*(spawn.Pipe() for _ in range(THREADS)), strict=True)
    near, processes = [], []
    for links in twins:
        control, far = spawn.Pipe()
        near.append(control)
        processes.append(spawn.Process(target=member.serve, args=(far, links)))
        processes[-1].start()
        for link in (far, *links):
            link.close()
    try:
        yield near
        for control, process in zip(near, processes, strict=True):
            control.send(None)
            process.join(SETTLING)
        assert [process.exitcode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def run(controls, seed, seconds) -> Counter:
    for rank, control in enumerate(controls):
        control.send((seed + rank, seconds))
    reports = [control.recv() for control in controls]
    if errors := [error for errors, _ in reports for error in errors]:
        # A thread that fails takes its twin with it.
        errors.sort(key=lambda error: "connection.py" in error)
        pytest.fail("\n".join(errors[:2]), pytrace=False)
    return sum((counts for _, counts in reports), Counter())


def read_gauges(controls) -> list[dict[str, int]]:
    for control in controls:
        control.send("gauges")
    return [control.recv() for control in controls]


def at_rest(controls) -> list[dict[str, int]]:
    """Wait until nothing more is being released in the background."""
    readings = read_gauges(controls)
    while True:
        time.sleep(1.1)  # an idle mapping may last a second
        previous, readings = readings, read_gauges(controls)
        if not any(map(gauges.growth, readings, previous)):
            return readings


@pytest.mark.timeout(SECONDS + 600)
def test_soak(controls):
    run(controls, 4 * SEED, SECONDS / 10)  # contexts, staging and helper threads are made once
    before = at_rest(controls)
    counts = run(controls, 4 * SEED + 2, SECONDS)
    deadline = time.monotonic() + SETTLING
    after = read_gauges(controls)
    while any(map(gauges.growth, before, after)) and time.monotonic() < deadline:
        time.sleep(0.2)
        after = read_gauges(controls)

    print(f"{SECONDS:g} s:", ", ".join(f"{name} {n}" for name, n in sorted(counts.items())))
    for first, last in zip(before, after, strict=True):
        print(", ".join(f"{name} {first[name]} -> {last[name]}" for name in first))
    assert list(map(gauges.growth, before, after)) == [{}, {}]
    assert all(counts[name] for name in ("exchange", "fork", "kill", "interrupt", "starved")), (
        counts
    )
    assert 0 < counts["survived"] <= counts["injected"], counts
