"""A signal handler's exception reaches the program, whatever its class, and leaves nothing held."""

import contextlib
import ctypes
import functools
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import ucx_md
from support.interrupts import interrupt_at
from support.processes import in_subprocess
from ucx_md import cuda, peers
from ucx_md._base import loading, procfs, threads
from ucx_md._views import torch_fields
from ucx_md_host import _kernel


def raising(signum, frame):
    raise TimeoutError


def replacing_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


def deleting_its_arguments(kind, signum, frame):
    del signum, frame
    raise kind


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (raising, TimeoutError),
        (replacing_itself, TimeoutError),
        (functools.partial(deleting_its_arguments, ValueError), ValueError),
        (lambda *_: sys.exit(3), SystemExit),
        (signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_an_interrupt_inside_a_finalizer_is_raised_after_it(handler, kind):
    undo, taken = ucx_md.UndoStack(), []
    undo.call(int, undo=taken.append)
    undo.call(int, undo=lambda _: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind):
            del undo
            time.sleep(0)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert taken == [0]


def test_a_finalizers_own_failure_is_only_reported(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    undo = ucx_md.UndoStack()
    undo.call(int, undo=lambda zero: 1 / zero)
    del undo
    time.sleep(0)
    assert reported == [ZeroDivisionError]


def count_lost(work, kind, rounds):
    """Raise once from a timer inside `work`, `rounds` times. Count how often nothing came out."""
    fired, lost, generator = False, 0, random.Random(0)

    def handler(*_):
        nonlocal fired
        fired = True
        raise kind

    work()
    began = time.perf_counter()
    work()
    longest = min(time.perf_counter() - began, 0.002)
    signal.signal(signal.SIGALRM, handler)
    for _ in range(rounds):
        fired = False
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 2 * longest))
            while not fired:
                work()
            time.sleep(0)
            lost += 1
        except kind:
            pass
    return lost


def finishes_on_another_thread(work):
    done = threading.Event()
    threading.Thread(target=lambda: (work(), done.set()), daemon=True).start()
    return done.wait(20)


def in_a_gpu_context():
    with cuda.context(0):
        pass


def refuse_an_entry():
    with contextlib.suppress(TypeError):
        ucx_md.register_many([bytearray(8), object()])


WORK = {
    "refusal": refuse_an_entry,
    "alloc": lambda: ucx_md.alloc(4096),
    "shared": lambda: ucx_md.alloc(4096, shared=True, domains="host"),
    "gpu": lambda: ucx_md.alloc(4096, mem_type="cuda").record_stream(0),
    "register": lambda: ucx_md.register(bytearray(64), domains="host"),
    "offer": lambda: peers.Offer(os.dup),
    "context": in_a_gpu_context,
}


def interrupt_often(name):
    lost = [count_lost(WORK[name], kind, 200) for kind in (SystemExit, TimeoutError)]
    assert finishes_on_another_thread(WORK[name])  # it would wait for a lock that was left held
    return lost, int(cuda.call("cuCtxGetCurrent"))


@pytest.mark.parametrize("name", WORK)
def test_no_interrupt_is_lost(name):
    assert in_subprocess(interrupt_often, name).value == ([0, 0], 0)


def test_an_interrupt_is_not_taken_for_a_missing_file_or_an_unusual_torch(monkeypatch):
    def interrupt(*_):
        signal.raise_signal(signal.SIGUSR1)

    pytest.importorskip("torch")
    monkeypatch.setattr(procfs, "open", interrupt, raising=False)
    monkeypatch.setattr(torch_fields, "_lazy_bits", interrupt)
    previous = signal.signal(signal.SIGUSR1, raising)
    try:
        for work in lambda: procfs.count_lines("/proc/self/maps"), torch_fields.find.__wrapped__:
            with pytest.raises(TimeoutError):
                work()
    finally:
        signal.signal(signal.SIGUSR1, previous)


class StopError(TimeoutError, ValueError, RuntimeError):
    """What a handler might raise, and what a library raises when a probe fails."""


def reading(name):
    array = np.zeros(8, np.float32)
    if name == "dlpack":
        return ucx_md.query, SimpleNamespace(__dlpack__=lambda **given: array.__dlpack__(**given))
    if name == "cuda interface":
        return ucx_md.query, SimpleNamespace(__cuda_array_interface__=array.__array_interface__)
    if name == "mappings":
        return _kernel.uniform_parts, 0, 1 << 20
    return ucx_md.alloc_like, [array]


@pytest.mark.parametrize("name", ["dlpack", "cuda interface", "mappings", "alloc_like"])
def test_an_interrupt_at_any_point_is_not_taken_for_a_failed_probe(name):
    work = functools.partial(*reading(name))
    work()
    for point in itertools.count():
        outcome = interrupt_at(point, work, kind=StopError)
        if not outcome.reached:
            break
        assert outcome.raised, point
    assert point > 3


def interrupt_a_lock():
    lock = threads.RLock()

    def work():
        with lock:
            pass

    return count_lost(work, KeyboardInterrupt, 1000), lock._is_owned()


def test_no_interrupt_leaves_a_lock_held():
    assert in_subprocess(interrupt_a_lock).value == (0, False)


def fork():
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if not pid:
        os._exit(0)


def interrupt_forks():
    offer = peers.Offer(lambda _: os.open(os.devnull, os.O_RDONLY))
    parent, caught = os.getpid(), 0
    signal.signal(signal.SIGUSR1, raising)
    # The signal arrives just before our hooks, which were registered earlier. They are followed by
    # those of other libraries, such as `logging`.
    kill = ctypes.CDLL(None).kill
    os.register_at_fork(before=functools.partial(kill, parent, signal.SIGUSR1))
    for _ in range(3):
        try:
            fork()
        except TimeoutError:
            if os.getpid() != parent:
                os._exit(1)
            caught += 1
        assert os.wait()[1] == 0
    os.close(peers.fetch(offer.ticket))  # the exporter still answers
    return caught, finishes_on_another_thread(lambda: loading.load(int))


def test_an_interrupt_during_fork_reaches_only_the_parent_and_leaves_nothing_locked():
    assert in_subprocess(interrupt_forks).value == (3, True)
