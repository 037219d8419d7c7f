"""Run a function on several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor


def in_threads(count: int, work) -> list:
    """Run `work(index)` on several threads at once, and return the results."""
    start = threading.Barrier(count)

    def run(index):
        start.wait(60)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
