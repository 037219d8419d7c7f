"""Nothing hangs under gevent, in a subinterpreter, or while Python exits."""

import importlib.util

import pytest

import ucx_md
from support import command, isolated


def need_gevent():
    if not importlib.util.find_spec("gevent"):
        isolated.missing("gevent", "gevent is not installed")


GEVENT = """
import faulthandler
faulthandler.dump_traceback_later(40, exit=True)
{before}
from gevent import monkey
monkey.patch_all()
import os, time, gevent, ucx_md
from ucx_md import peers
from ucx_md._cache import progress

def work(number):
    data, back = bytearray([number]) * 4096, bytearray(4096)
    with ucx_md.register(data), ucx_md.register(back, domains="host"):
        time.sleep(0.01)
        with ucx_md.alloc(4096, shared=True) as shared:
            ucx_md.copy(shared, data)
            with ucx_md.attach(shared.export()) as view:
                ucx_md.copy(back, view)
    return back == data

assert [each.get() for each in [gevent.spawn(work, n) for n in range(1, 4)]] == [True] * 3
ran = []
progress.defer(lambda: not ran.append(True))
while not ran:  # this loop never yields to a coroutine, so only a real thread can end it
    pass
"""


@pytest.mark.parametrize("before", ["", "from ucx_md import register"])
def test_gevent_may_patch_everything(before):
    need_gevent()
    assert command.python(GEVENT.format(before=before)).stderr == ""


GREENLETS_ATTACH = """
from gevent import monkey
monkey.patch_all()
import gevent, ucx_md
views = [each.get() for each in [gevent.spawn(ucx_md.attach, {key!r}) for _ in range(4)]]
back = bytearray(2 << 20)
ucx_md.copy(back, views[0])
print(len({{view.address for view in views}}), set(back))
"""


def test_greenlets_that_attach_at_once_share_one_mapping():
    need_gevent()
    with ucx_md.alloc("2M", mem_type="cuda", shared=True) as buffer:
        ucx_md.copy(buffer, b"\7" * (2 << 20))
        assert command.python(GREENLETS_ATTACH.format(key=buffer.export())).stdout == "1 {7}\n"


SUBINTERPRETER = """
import faulthandler, _testcapi
faulthandler.dump_traceback_later(40, exit=True)
use = "import ucx_md; ucx_md.register(bytearray(8), domains='host').close()"
if {main_first}:
    exec(use)
assert _testcapi.run_in_subinterp(use) == -1
exec(use)
"""


@pytest.mark.parametrize("main_first", [False, True])
def test_a_subinterpreter_is_refused_and_the_main_one_goes_on(main_first):
    pytest.importorskip("_testcapi")
    refusal = command.python(SUBINTERPRETER.format(main_first=main_first)).stderr
    assert "ImportError: ucx_md cannot be used in a subinterpreter" in refusal


AT_EXIT = """
import faulthandler, os, sys, threading, time, types, ucx_md
from ucx_md_host import _locks
faulthandler.dump_traceback_later(40, exit=True)

class Late:
    def __del__(self, register=ucx_md.register, write=os.write):
        with register(bytearray(8), domains="host") as registration:
            write(1, b"%d" % registration.valid)

def stop_inside(frame, event, _):
    if frame.f_code is _locks._count.__code__:
        inside.set()
        time.sleep(1000)

def daemon():
    sys.setprofile(stop_inside)
    ucx_md.register(bytearray(8), domains="host")

inside = threading.Event()
threading.Thread(target=daemon, daemon=True).start()
inside.wait()
sys.modules["holder"] = types.ModuleType("holder")
sys.modules["holder"].late = Late()
"""


def test_a_finalizer_registers_at_exit_while_a_daemon_thread_is_inside_register():
    assert command.python(AT_EXIT).stdout == "1"
