"""A process's first call, which imports and starts things."""

import shutil
import sys
from pathlib import Path

import pytest

import ucx_md
from support import command
from support.plugins import install

PROGRAM = """
import os, signal, threading, time, ucx_md

def register():
    with ucx_md.register(bytearray(100), domains="slow") as held:
        assert held.valid

first, children = threading.Thread(target=register), []
first.start()
while first.is_alive() and len(children) < 10:
    children.append(os.fork())
    if not children[-1]:
        signal.alarm(30)
        register()
        os._exit(0)
    time.sleep(0.03)
assert children and not any(os.waitpid(child, 0)[1] for child in children)
"""
SLOW = """
import time, ucx_md
time.sleep(0.2)

class Slow(ucx_md.MemoryDomain):
    def describe(self):
        return ucx_md.MdAttr(flags=ucx_md.MdFlag.REG, reg_mem_types={"host"})

    def pin(self, span, access): ...
    def unpin(self, handle): ...
"""


def test_a_child_that_is_forked_meanwhile_inherits_no_half_done_import(tmp_path):
    install(tmp_path, "slow_plugin", SLOW, "slow = slow_plugin:Slow")
    command.python(PROGRAM, path=tmp_path)


@pytest.mark.parametrize("use", ["from ucx_md import register", "import ucx_md._cli"])
def test_a_source_tree_that_hides_the_installed_package_says_so(tmp_path, use):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(ucx_md.__file__).parent, tmp_path / "ucx_md", ignore=built)
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {use}"
    result = command.run(sys.executable, "-S", "-c", program, status=1)
    assert f"{tmp_path}/ucx_md is a source tree that has not been built" in result.stderr


STARTING_CUDA = """
import os, signal, sys, threading, time, ucx_md
from ucx_md import cuda

class SlowToFind:
    def find_spec(self, name, *_):
        if name == "cuda.bindings.driver":
            begun.set()
            time.sleep(0.3)

begun = threading.Event()
sys.meta_path.insert(0, SlowToFind())
threading.Thread(target=cuda.driver).start()
begun.wait()
if not os.fork():
    signal.alarm(30)
    try:
        cuda.driver()
    except ucx_md.NoDeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_fork_waits_until_another_thread_has_started_cuda():
    assert "before this process was forked" in command.python(STARTING_CUDA).stdout


CHURN = """
import gc, os, threading, time, ucx_md

class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        time.sleep(1e-5)  # lets the other threads run on, and end

def litter(depth=30):
    if depth:
        return litter(depth - 1)
    Cycle()
    time.sleep(1e-4)

def come_and_go():
    while True:
        threads = [threading.Thread(target=litter) for _ in range(8)]
        [each.start() for each in threads]
        [each.join() for each in threads]

gc.set_threshold(20)
for _ in range(2):
    threading.Thread(target=come_and_go, daemon=True).start()
for _ in range(400):
    pid = os.fork()
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
os._exit(0)
"""


def test_forks_survive_threads_that_come_and_go_and_make_garbage():
    """Reading other threads' frames in a fork hook crashes Python 3.11 here."""
    command.python(CHURN)


PLAIN_IMPORT = """
import importlib, os, signal, sys, threading, time, ucx_md

class SlowToFind:
    def find_spec(self, name, *_):
        if name == "ucx_md._base.errors" and not begun.is_set():
            begun.set()
            time.sleep(0.3)

begun = threading.Event()
sys.meta_path.insert(0, SlowToFind())
threading.Thread(target=importlib.import_module, args=["ucx_md.cuda"]).start()
begun.wait()
if not os.fork():
    signal.alarm(10)
    ucx_md.register(bytearray(100), domains="host").close()
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_a_fork_waits_for_another_threads_plain_import_of_a_public_module():
    command.python(PLAIN_IMPORT)
