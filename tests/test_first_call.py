"""A process's first call, which imports and starts things."""

import shutil
import sys
from pathlib import Path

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


def test_a_source_tree_that_hides_the_installed_package_says_so(tmp_path):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(ucx_md.__file__).parent, tmp_path / "ucx_md", ignore=built)
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from ucx_md import register"
    result = command.run(sys.executable, "-S", "-c", program, status=1)
    assert f"{tmp_path}/ucx_md is a source tree that has not been built" in result.stderr
