"""`import ucx_md` is quiet: it loads no driver, starts nothing and changes no setting."""

import json

import pytest

from support import command
from support.paths import ROOT

PROBE = """
import gc, os, signal, sys, warnings

def state():
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "environment": dict(os.environ),
        "limits": list(open("/proc/self/limits")),
        "signals": [line for line in open("/proc/self/status") if line[:6] in ("SigBlk", "SigIgn")],
        "handlers": [str(signal.getsignal(n)) for n in sorted(signal.valid_signals())],
        "warnings": str(warnings.filters),
        "collector": [gc.isenabled(), *gc.get_threshold()],
        "hooks": str([sys.excepthook, sys.unraisablehook, sys.getswitchinterval()]),
    }

before, modules = state(), set(sys.modules)
from ucx_md import register  # a first name loads the package
after, modules = state(), sorted(set(sys.modules) - modules)
import json
print(json.dumps([before, after, modules, open("/proc/self/maps").read()]))
"""
HEAVY = ("cuda", "cffi", "numpy", "torch", "cupy", "jax", "pytest", "importlib.metadata")
SLOW = ("argparse", "ctypes", "logging", "multiprocessing", "socket", "subprocess")


@pytest.fixture(scope="module")
def probe():
    result = command.python(PROBE, UCXMD_CACHE="a bad value", UCXMD_MISSPELT="1")
    assert not result.stderr
    return json.loads(result.stdout)


def test_nothing_about_the_process_changes(probe):
    before, after, _, _ = probe
    assert after == before


def test_no_heavy_module_and_no_transport_is_imported(probe):
    modules = probe[2]
    assert "ucx_md" in modules
    unwanted = tuple(f"{name}." for name in (*HEAVY, *SLOW, "pygdrcopy", "ucx_md._cli"))
    assert [name for name in modules if f"{name}.".startswith((*unwanted, "ucx_md_"))] == []


@pytest.mark.parametrize("library", ["libcuda.so", "libgdrapi.so", "libibverbs.so"])
def test_no_driver_is_loaded(probe, library):
    assert library not in probe[3]


def test_every_package_is_marked_as_typed():
    packages = [ROOT / "ucx_md", *(path.parent for path in ROOT.glob("transports/*/__init__.py"))]
    assert len(packages) > 1
    assert [package.name for package in packages if not (package / "py.typed").exists()] == []
