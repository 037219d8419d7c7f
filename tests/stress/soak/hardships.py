"""What the main thread goes through: exceptions from signal handlers, and a lack of descriptors."""

import contextlib
import random
import signal
import time

import ucx_md
from stress.soak import peers
from stress.soak.faults import persist
from stress.soak.steps import PINNED, expect, pattern
from support.descriptors import only_free


def _use_every_kind_of_memory(data) -> None:
    """Nothing is closed, so that finalizers run too."""
    registration = persist(ucx_md.register, data.copy(), domains="host")
    assert registration.read(0, data.size) == data.tobytes()
    for kind in ({}, *peers.SHAREABLE):
        buffer = persist(ucx_md.alloc, data.size, **kind)
        persist(ucx_md.copy, buffer, data)
        expect(buffer, data, "memory that is used between interrupts")


def interrupt(rng: random.Random) -> None:
    """Raise from a handler at a random moment. The exception must come out, and only once."""
    kind, fired = rng.choice((KeyboardInterrupt, SystemExit, TimeoutError, ValueError)), False
    data = pattern(rng.getrandbits(32), 4096)

    def handler(*_):
        nonlocal fired
        fired = True
        raise kind("from the handler")

    # A first use imports modules, and Python's own import system does not survive such exceptions.
    _use_every_kind_of_memory(data)
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 0.02))
        while not fired:
            _use_every_kind_of_memory(data)
        time.sleep(0)
    except kind as error:
        if error.args != ("from the handler",):
            raise
    else:
        raise AssertionError(f"a signal handler's {kind.__name__} was lost")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def starve(rng: random.Random, link) -> int:
    """Share memory with ever more descriptors to spare, and count the refusals.

    The limit is the whole process's, so the other threads must have ended. The twin keeps its
    descriptors meanwhile, and so the two take turns.
    """
    offers = [peers.offer(rng, kind) for kind in peers.SHAREABLE]
    mine = rng.random(), [ticket for _, ticket in offers]
    their_turn, tickets = peers.swap(link, mine)
    refusals = []

    @contextlib.contextmanager
    def may_run_out():
        try:
            yield
        except ucx_md.OutOfMemoryError as error:
            assert error.limit == "descriptors", error
            refusals.append(str(error))

    if their_turn < mine[0]:
        peers.receive(link)
    for free in range(4):
        for kind, ticket in zip(peers.SHAREABLE, tickets, strict=True):
            with only_free(free), may_run_out():
                ucx_md.attach(ticket[0]).close()
            with only_free(free), may_run_out(), ucx_md.alloc(PINNED, **kind) as buffer:
                buffer.export()
    link.send("your turn")
    if their_turn >= mine[0]:
        peers.receive(link)
    for ticket in tickets:
        peers.accept(*ticket).close()
    peers.swap(link, "attached")
    for buffer, _ in offers:
        buffer.close()
    return len(refusals)
