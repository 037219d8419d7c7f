"""One of the two processes. Each of its threads has a twin in the other."""

import faulthandler
import random
import sys
import threading
import time
import traceback
from collections import Counter

from stress.soak import faults, gauges, hardships, peers, steps


class Run:
    """A stretch of work. Every thread does every step at least once."""

    def __init__(self, links, seed: int, seconds: float) -> None:
        self.links, self.rng = links, random.Random(seed)
        self.deadline = time.monotonic() + seconds
        self.shared = steps.Shared()
        self.done: list[str] = []
        self.errors: list[str] = []

    def over(self) -> bool:
        return bool(self.errors) or time.monotonic() > self.deadline

    def do(self, step, *args) -> None:
        step(*args)
        self.done.append(step.__name__)

    def work(self, rng: random.Random, link) -> None:
        mine = steps.Steps(rng, self.shared)
        # Every thread starts with a large copy, so that the warm-up starts as many copy threads
        # as any later run needs.
        large = steps.pattern(rng.getrandbits(32), steps.PAGEABLE)
        mine.through_the_gpu(large, large, "pageable memory")
        stop = False
        while not stop:
            for step in rng.sample(mine.all(), len(mine.all())):
                if rng.random() < 0.2:
                    faults.inject(rng)
                self.do(step)
            self.do(peers.exchange, rng, link)
            over = self.over()
            stop = peers.swap(link, over) or over

    def disturb(self, rng: random.Random) -> None:
        while True:
            for step in (peers.fork, peers.kill, peers.fork):
                self.do(step, rng)
            if self.over():
                return

    def endure_signals(self, rng: random.Random) -> None:
        while True:
            self.do(hardships.interrupt, rng)
            if self.over():
                return

    def starve(self, rng: random.Random, link) -> None:
        self.done += ["starved"] * hardships.starve(rng, link)

    def guarded(self, job, rng: random.Random, *links) -> None:
        try:
            job(rng, *links)
        except BaseException:
            self.errors.append(traceback.format_exc())
            for link in links:
                link.close()  # Otherwise the twin would go on waiting for this thread.

    def __call__(self) -> tuple[list[str], Counter]:
        jobs = [(self.disturb,), *((self.work, link) for link in self.links)]
        threads = [
            threading.Thread(
                target=self.guarded, args=(job, random.Random(self.rng.random()), *more)
            )
            for job, *more in jobs
        ]
        for thread in threads:
            thread.start()
        self.guarded(self.endure_signals, self.rng)  # handlers run only on the main thread
        for thread in threads:
            thread.join()
        faults.clear()
        self.guarded(self.starve, self.rng, self.links[0])
        self.shared.close()
        counts = Counter(self.done, injected=len(faults.injected), survived=len(faults.survived))
        faults.injected.clear()
        faults.survived.clear()
        return self.errors, counts


def serve(control, links) -> None:
    """Take orders: (seed, seconds) to run, "gauges", or None to exit."""
    faulthandler.enable()
    sys.unraisablehook = lambda report: unraisable.append(repr(report.exc_value))
    unraisable: list[str] = []
    faults.install()
    gauges.prepare()
    while order := control.recv():
        if order == "gauges":
            control.send(gauges.read())
            continue
        faulthandler.dump_traceback_later(order[1] + 1.5 * peers.PATIENCE, exit=True)
        errors, counts = Run(links, *order)()
        faulthandler.cancel_dump_traceback_later()
        control.send((errors + unraisable, counts))
    assert not unraisable, unraisable
