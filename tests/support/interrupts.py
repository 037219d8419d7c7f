"""Raise KeyboardInterrupt inside the code under test, as Ctrl-C would."""

import signal


def storm(work, generator, count: int, longest: float) -> None:
    """Interrupt `work` at `count` random moments. It takes SIGALRM, so use it in a child."""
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
