"""Raise KeyboardInterrupt inside the code under test, as Ctrl-C would."""

import itertools
import signal
import sys
from typing import NamedTuple


class Interruption(NamedTuple):
    reached: bool  # The work got as far as the chosen point.
    raised: bool  # The interrupt came out of the work.


def interrupt_at(
    point: int, work, where=lambda frame, event: True, kind=KeyboardInterrupt
) -> Interruption:
    """Call `work`, and raise an exception of `kind` inside it at the given point, counting from 0.

    A point is a place where a signal handler could run: the entry to a Python function (the event
    "call") or the return from a C function ("c_return"). Only those that `where` accepts count.
    """
    points, raised = itertools.count(), False

    def profile(frame, event, _):
        if event in ("call", "c_return") and where(frame, event) and next(points) == point:
            raise kind

    # An interrupt inside a finalizer goes to this hook. pytest's own hook would keep the
    # traceback, and with it the objects that the test expects to be freed.
    report, sys.unraisablehook = sys.unraisablehook, lambda _: None
    sys.setprofile(profile)
    try:
        work()
        for _ in range(2):  # A finalizer's interrupt is raised later, as when a loop repeats.
            pass
    except kind:
        raised = True
    finally:
        sys.setprofile(None)
        sys.unraisablehook = report
    return Interruption(next(points) > point, raised)


def storm(work, generator, count: int, longest: float) -> None:
    """Call `work` repeatedly, until it has been interrupted at `count` random moments.

    This replaces the SIGALRM handler, which pytest-timeout needs, so call it in a subprocess.
    """
    armed, caught = False, 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    while caught < count:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, longest))
            for _ in range(20):
                work()
            armed = False
        except KeyboardInterrupt:
            armed = False
            caught += 1
