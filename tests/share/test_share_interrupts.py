"""Ctrl-C anywhere in export and attach strands nothing."""

import gc
import itertools
import signal
import sys
import weakref

import pytest

import ucx_md
from doubles import sim_cuda
from support.interrupts import interrupt_at
from support.sharing import KINDS, Malloc, memfd_mappings, new_stream, register
from support.waiting import eventually
from ucx_md import cuda

pytest_plugins = ["support.peer"]

MAKERS = "cuMemAddressReserve", "cuIpcOpenMemHandle", "cuMemMap", "cuMemImportFromShareableHandle"
UNDOERS = "cuMemAddressFree", "cuIpcCloseMemHandle", "cuMemUnmap", "cuMemRelease"


def outstanding():
    ucx_md.flush()
    return memfd_mappings() + sum(map(sim_cuda.calls, MAKERS)) - sum(map(sim_cuda.calls, UNDOERS))


@pytest.mark.sim_gpu
@pytest.mark.parametrize("kind", ["host", "malloc", "vmm"])
def test_an_interrupted_attach_holds_and_maps_nothing(peer, kind):
    code = """
        memory = KINDS[kind]()
        alive, registration = weakref.ref(memory), register(memory)
        del memory
        registration.export()
    """
    gc.collect()
    # The first round, which is not interrupted, starts the threads.
    for point in itertools.chain([sys.maxsize], itertools.count()):
        key, before = peer(code, kind=kind), outstanding()
        reached = interrupt_at(point, lambda key=key: ucx_md.attach(key).close()).reached
        peer("registration.close()")
        assert eventually(lambda: peer("alive() is None")), point
        assert eventually(lambda before=before: outstanding() <= before), point
        if not reached and point != sys.maxsize:
            break
    assert point > 100


@pytest.mark.sim_gpu
@pytest.mark.parametrize("kind", ["host", "malloc", "vmm"])
def test_an_interrupted_export_ends_with_its_close(kind):
    for point in itertools.chain([sys.maxsize], itertools.count()):
        memory = KINDS[kind]()
        alive = weakref.ref(memory)
        with register(memory) as registration:
            reached = interrupt_at(point, registration.export).reached
        del memory
        assert alive() is None or eventually(lambda a=alive: (gc.collect(), a())[1] is None), point
        if not reached and point != sys.maxsize:
            break
    assert point > 100


def test_an_export_that_is_interrupted_while_it_waits_for_the_gpu_is_not_left_open():
    memory, stream = Malloc(), new_stream()
    alive, registration = weakref.ref(memory), register(memory)
    with register(memory) as first:
        first.export()
    del memory
    with cuda.context(0):
        sim_cuda.stall(stream, 0.6)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            registration.export()
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timer)
    del registration
    assert eventually(lambda: (gc.collect(), alive())[1] is None)
