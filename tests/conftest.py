"""Choose between the real CUDA driver and its double, and report what each domain ran on.

This folder is on `sys.path`, so a subject's folder must have no `__init__.py`: with one, `copy`
would hide the standard library's module. Nor may a folder be named after a namespace package such
as `cuda`, because it would become part of that package.
"""

import os
import signal
import subprocess
import sys

import pytest

from doubles import sim_cuda, sim_gdrapi

_PROBE = """
import ctypes, sys
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
sys.exit(bool(failed or not count.value or hasattr(driver, "sim_fail")))
"""


def _has_gpu() -> bool:
    # The probe runs in another process, because the double cannot replace a loaded driver.
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, check=False)
    return probe.returncode == 0


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: needs a real GPU; skipped on the double")
    config.addinivalue_line("markers", "sim_gpu: needs the simulated driver; skipped on a GPU")
    # These options are meant for this run, and not for the runs of pytest that tests start.
    os.environ.pop("PYTEST_ADDOPTS", None)
    # A shell starts background jobs with Ctrl-C ignored, but some tests must receive it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    choice = os.environ.get("TEST_CUDA", "")
    if choice not in ("", "real", "sim"):
        raise pytest.UsageError(f"TEST_CUDA={choice}: use real or sim, or leave it unset")
    if choice == "sim" or not _has_gpu():
        if choice == "real":
            raise pytest.UsageError("TEST_CUDA=real, but the CUDA driver finds no GPU")
        # This variable selects among the machine's own GPUs, and would hide the simulated ones.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        sim_cuda.install()
    sim_gdrapi.install()


def pytest_report_header():
    return f"CUDA driver: {'simulated' if sim_cuda.active() else 'real'}"


def pytest_collection_modifyitems(items):
    marker, reason = (
        ("real_gpu", "needs a real GPU")
        if sim_cuda.active()
        else ("sim_gpu", "needs the simulated CUDA driver")
    )
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _clear_injected_failures():
    yield
    if sim_cuda.active():
        sim_cuda.clear_failures()


@pytest.fixture
def gpu():
    """A `Gpu` for device 0. What it hands out is released once all queued work has run."""
    # These imports must wait until `pytest_configure` has chosen the driver.
    from cuda.bindings import driver as cu

    from support.driver import Gpu, ok

    with Gpu() as opened:
        # A real context takes a large part of a second to make, so later tests share this one.
        ok(cu.cuDevicePrimaryCtxRetain(0))
        yield opened
        ok(cu.cuCtxSynchronize())
        # The tests of the bare driver never import the package.
        if "ucx_md" in sys.modules:
            from ucx_md._cache import progress

            progress.poll()


def _ran_on(domain) -> str:
    if not domain.available:
        return f"did not run: {domain.reason}"
    if domain.name.startswith("ib:rxe"):
        return "ran on Soft-RoCE"
    stand_ins = []
    if domain.name in ("cuda_copy", "cuda_ipc", "gdr_copy") and sim_cuda.active():
        stand_ins.append("libcuda")
    if domain.name == "gdr_copy" and sim_gdrapi.active():
        stand_ins.append("libgdrapi")
    return f"ran on a double of {' and '.join(stand_ins)}" if stand_ins else "ran on real hardware"


def pytest_terminal_summary(terminalreporter):
    # A run that never imported the package has used no domain.
    ucx_md = sys.modules.get("ucx_md")
    if ucx_md is None or terminalreporter.config.option.collectonly:
        return
    terminalreporter.section("memory domains")
    # Tests that use a domain in another process say so with `record_property`.
    apart = [
        pair for each in terminalreporter.getreports("passed") for pair in each.user_properties
    ]
    for domain in ucx_md.domains():
        places = " and on ".join(place for name, place in apart if name == domain.name)
        verdict = f"ran on {places}" if places and not domain.available else _ran_on(domain)
        terminalreporter.line(f"{domain.name:<12} {verdict}")
