"""What a thread does with another process: its twin, a forked child, or one that it kills."""

import multiprocessing
import os
import random
import signal
import time
import traceback
import warnings

import numpy as np
import pytest

import ucx_md
from stress.soak.faults import persist
from stress.soak.steps import PINNED, expect, pattern

PATIENCE = 120
SHAREABLE = (
    {"mem_type": "host", "shared": True},
    {"mem_type": "cuda", "shared": True},
    {"mem_type": "cuda"},
)


def receive(link):
    assert link.poll(PATIENCE), f"no word from the other process in {PATIENCE} s"
    return link.recv()


def swap(link, message):
    link.send(message)
    return receive(link)


def offer(rng: random.Random, kind: dict):
    """Export a pattern. Return the buffer, and what a peer needs to check it."""
    seed, size = rng.getrandbits(32), rng.randint(1, PINNED)
    buffer = persist(ucx_md.alloc, size, **kind)
    persist(ucx_md.copy, buffer, pattern(seed, size))
    return buffer, (persist(buffer.export), seed, size)


def accept(key: bytes, seed: int, size: int):
    view = persist(ucx_md.attach, key)
    expect(view, pattern(seed, size), "an attached buffer")
    return view


def refused(key: bytes) -> None:
    """Check that attaching `key` fails, allowing time for its export's close to take effect."""
    deadline = time.monotonic() + PATIENCE
    with pytest.raises((ucx_md.StaleError, ucx_md.UnreachableError)):
        while time.monotonic() < deadline:
            persist(ucx_md.attach, key).close()
            time.sleep(0.01)


def exchange(rng: random.Random, link) -> None:
    """Each twin reads and overwrites the other's buffer, and then outlives its export."""
    mine, (key, seed, size) = offer(rng, rng.choice(SHAREABLE))
    their_key, their_seed, their_size = swap(link, (key, seed, size))
    with accept(their_key, their_seed, their_size) as theirs:
        answer = pattern(their_seed + 1, their_size)
        persist(ucx_md.copy, theirs, answer)
        swap(link, "written")
        expect(mine, pattern(seed + 1, size), "the twin's write")
        mine.close()
        del mine
        swap(link, "closed")
        expect(theirs, answer, "a view whose export was closed")
    refused(their_key)


def fork(rng: random.Random) -> None:
    """A child can register and copy for itself, and leaves its parent's pin alone."""
    data = pattern(rng.getrandbits(32), PINNED)
    array = data.copy()
    with persist(ucx_md.register, array) as registration:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                registration.close()
                own = np.zeros_like(data)
                with ucx_md.register(own):
                    ucx_md.copy(own, array)
                assert np.array_equal(own, data)
                array[:] = 0
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status == 0, f"the forked child ended with {status}"
        assert registration.valid
        with persist(ucx_md.alloc, PINNED, mem_type="cuda") as gpu:
            persist(ucx_md.copy, gpu, array)
            expect(gpu, data, "a pin that lived through a fork")


def _victim(link, seed: int) -> None:
    rng = random.Random(seed)
    offers = [offer(rng, kind) for kind in SHAREABLE[:2]]
    views = [accept(*each) for each in swap(link, [ticket for _, ticket in offers])]
    swap(link, len(views))


def kill(rng: random.Random) -> None:
    """Kill a process that holds our buffers while we hold some of its own."""
    spawn = multiprocessing.get_context("spawn")
    link, far = spawn.Pipe()
    victim = spawn.Process(target=_victim, args=(far, rng.getrandbits(32)), daemon=True)
    victim.start()
    far.close()
    try:
        offers = [offer(rng, kind) for kind in SHAREABLE]
        tickets = swap(link, [ticket for _, ticket in offers])
        views = [accept(*ticket) for ticket in tickets]
        assert receive(link) == len(offers)
    finally:
        victim.kill()
        victim.join()
        victim.close()
        link.close()
    for view, (key, seed, size) in zip(views, tickets, strict=True):
        expect(view, pattern(seed, size), "a dead exporter's buffer")
        view.close()
        refused(key)
    for buffer, (_, seed, size) in offers:
        expect(buffer, pattern(seed, size), "a dead importer's buffer")
        buffer.close()
