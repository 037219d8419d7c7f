"""Real UCX in the same process as this package."""

from pathlib import Path

import pytest

from support import command, isolated, uct
from support.paths import TESTS
from support.watcher import need_watcher

FRESHNESS = """
import ctypes, runpy, sys
from support import uct

def munmap_code():
    return ctypes.string_at(ctypes.CDLL("libc.so.6").munmap, 16)

def ucx():
    assert ("ucx_md" in sys.modules) == {ours_first}
    unpatched = munmap_code()
    uct.start_hooks()
    assert munmap_code() != unpatched, "UCX did not install its hooks"

if not {ours_first}:
    ucx()
freshness = runpy.run_path({freshness!r})
try:
    freshness["churn"](8)  # This starts the watcher.
except sys.modules["ucx_md"].NoDeviceError as error:
    print("cannot run:", error)
    sys.exit()
if {ours_first}:
    ucx()
seen = freshness["churn"](4000)
assert seen["stale"] == 0, seen
assert seen["reused"] > 2000 and seen["hits"] > 200 and seen["invalidations"] > 2000, seen
"""


def test_we_differ_from_ucx_only_as_documented():
    uct.need()
    isolated.run_cases(Path(__file__).with_name("ucx_cases.py"), **uct.VARIABLES)


@pytest.mark.parametrize("ours_first", [True, False], ids=["ucx_md first", "UCX first"])
def test_no_byte_is_stale_under_ucxs_memory_hooks(ours_first):
    uct.need()
    need_watcher()
    freshness = str(TESTS / "cache" / "test_freshness.py")
    program = FRESHNESS.format(ours_first=ours_first, freshness=freshness)
    output = command.python(program, path=TESTS, **uct.VARIABLES).stdout
    if output.startswith("cannot run:"):
        pytest.skip(output.strip())
