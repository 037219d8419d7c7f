"""Threads, fork, signals, the garbage collector and exit."""

import _thread
import atexit
import contextlib
import gc
import operator
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucx_md
from support import command
from support.fake_domain import Fake, Rig
from support.interrupts import storm
from support.pages import PAGE, Pages, anonymous
from support.processes import in_fork, in_subprocess
from support.threads import in_threads
from support.waiting import eventually
from support.watcher import need_watcher
from ucx_md._base import procfs

both_kinds = pytest.mark.parametrize("exclusive", [False, True], ids=["shared", "exclusive"])


def random_span(pages, generator):
    return pages.span(*sorted(generator.sample(range(pages.count + 1), 2)))


@contextlib.contextmanager
def held_up(domain, hook, work):
    """Run `work` on another thread, which stays inside a hook for the length of the block."""
    inside, go = threading.Event(), threading.Event()

    def wait(*_):
        setattr(domain, hook, None)
        inside.set()
        assert go.wait(60)

    setattr(domain, hook, wait)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            assert inside.wait(60)
            yield
        finally:
            go.set()
        future.result()


@both_kinds
def test_threads_share_a_small_cache(exclusive):
    pages = Pages(24)

    def work(index):
        generator = random.Random(index)
        for turn in range(300):
            span = random_span(pages, generator)
            with rig.register(span) as held:
                pins = [region.handle for region in held.regions(rig.domain)]
                assert pins[0].start <= span.address <= pins[-1].end - span.length
                if turn % 50 == 0:
                    rig.context.flush()
                assert all(pin.number in rig.domain.live for pin in pins)

    with Rig(Fake(exclusive=exclusive), max_regions=3) as rig:
        rig.domain.on_pin = rig.domain.on_unpin = lambda _: os.sched_yield()
        in_threads(6, work)
        assert rig.stats().hits + rig.stats().misses == 1800


def test_threads_may_close_one_registration_together():
    with Rig(Fake(cached=False)) as rig:
        rig.domain.on_unpin = lambda _: os.sched_yield()
        held = [rig.register(anonymous(PAGE)) for _ in range(200)]
        in_threads(4, lambda _: [each.close() for each in held])
        assert not rig.domain.live


@both_kinds
@pytest.mark.parametrize("hook", ["on_pin", "on_unpin"])
def test_a_slow_hook_holds_up_no_other_thread(exclusive, hook):
    warm, slow = anonymous(PAGE), anonymous(PAGE)
    with (
        Rig(Fake(exclusive=exclusive, cached=False)) as rig,
        rig.register(warm) as held,
        held_up(rig.domain, hook, lambda: rig.touch(slow)),
    ):
        assert rig.touch(warm) == rig.pin_of(held)
        with anonymous(PAGE) as other:  # nor a miss, nor an unmap
            rig.touch(other)


@pytest.mark.parametrize("call", ["context.flush", "context.close", "domain.close"])
def test_flush_and_close_wait_for_an_unpin_that_the_progress_thread_has_begun(call):
    need_watcher()
    pages, begun = Pages(1), threading.Event()
    with Rig() as rig:
        rig.touch(pages.span())
        rig.domain.on_unpin = lambda _: (begun.set(), time.sleep(0.05))
        pages.replace()
        assert begun.wait(60)
        operator.attrgetter(call)(rig)()
        assert not rig.domain.live


@both_kinds
def test_a_pin_waits_for_the_progress_threads_unpin_of_the_same_addresses(exclusive):
    need_watcher()
    pages, begun = Pages(2), threading.Event()
    with Rig(Fake(exclusive=exclusive)) as rig:
        rig.touch(pages.span())
        rig.domain.on_unpin = lambda _: (begun.set(), time.sleep(0.05))
        pages.replace()
        assert begun.wait(60)
        pin = rig.touch(pages.span(1))
        assert list(rig.domain.live.values()) == [pin]


def test_flush_does_not_wait_for_unpins_that_begin_after_it():
    def unpin(pin):
        # Each ends only when the next has begun, so there is never a moment without one.
        begun.append(pin)
        eventually(lambda: begun[-1] is not pin or flushed.is_set(), 60)

    def work(index):
        while index and not flushed.is_set():
            rig.touch(anonymous(PAGE))
        if not index:
            assert eventually(lambda: begun)
            rig.context.flush()
            flushed.set()

    begun, flushed = [], threading.Event()
    with Rig(Fake(cached=False)) as rig:
        rig.domain.on_unpin = unpin
        in_threads(3, work)


@pytest.mark.parametrize("closing", ["context", "domain"])
def test_a_close_during_a_registration_leaves_nothing_idle(closing):
    class Detector(Fake):
        def identify(self, address, length):
            getattr(rig, closing).close()
            place = {"address": address, "base_address": address, "mem_type": span.mem_type}
            return ucx_md.MemInfo(length=length, alloc_length=length, device=0, **place)

        def buffer_id(self, address):
            return 1

    span = ucx_md.Span(PAGE, PAGE, mem_type="gaudi", device=0)
    with Detector(detect_mem_types=["gaudi"]) as detector, Rig(Fake(types=["gaudi"])) as rig:
        assert detector.attr.detect_mem_types
        rig.touch(span)
        assert not rig.domain.live


@both_kinds
def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone(exclusive):
    need_watcher()
    pages = Pages(4)

    def child():
        inherited = dict(rig.domain.live)
        assert not held.valid and rig.stats() == ucx_md.Stats(0, 0, 0, 0, 0, 0)
        with pytest.raises(ucx_md.StaleError, match="parent"):
            held.read(0, 1)
        held.close()
        rig.context.flush()
        assert rig.domain.live == inherited
        pin = rig.touch(pages.span(0, 1))
        assert pin not in inherited.values() and rig.touch(pages.span(0, 1)) == pin
        pages.replace()
        assert eventually(
            lambda: rig.domain.live == inherited
        )  # by its own watcher and progress thread

    with Rig(Fake(exclusive=exclusive)) as rig, rig.register(pages.span(2)) as held:
        idle = rig.touch(pages.span(0, 1))
        in_fork(child)
        assert held.valid and rig.touch(pages.span(0, 1)) == idle


@both_kinds
@pytest.mark.parametrize("hook", ["on_pin", "on_unpin"])
def test_fork_while_another_thread_is_in_a_hook(exclusive, hook):
    data = anonymous(PAGE)

    def child():
        rig.touch(data)
        rig.context.flush()

    with Rig(Fake(exclusive=exclusive, cached=False)) as rig:  # noqa: SIM117
        with held_up(rig.domain, hook, lambda: rig.touch(data)):
            in_fork(child)


def test_fork_while_another_thread_opens_a_domain():
    class Slow(Fake):
        def describe(self):
            self.on_describe()
            return super().describe()

    slow = Slow()
    with held_up(slow, "on_describe", lambda: slow.attr):
        in_fork(lambda: Rig().touch(bytearray(8)))


def fork_among_threads():
    done, domains = threading.Event(), [Fake(), Fake(exclusive=True), "host"]

    def register():
        with anonymous(PAGE) as memory, ucx_md.register(memory, domains=domains) as held:
            assert held.valid

    def work(index):
        try:
            while index and not done.is_set():
                register()
            for _ in range(0 if index else 30):
                in_fork(register)
        finally:
            done.set()

    register()
    in_threads(3, work)


def test_fork_while_other_threads_register_and_unmap():
    in_subprocess(fork_among_threads)


def test_a_hook_that_forks_fails_only_in_the_child():
    parent, data = os.getpid(), anonymous(PAGE)

    def in_own_process():
        rig.domain.on_pin = lambda _: os.fork() and statuses.append(os.wait()[1])
        first, statuses = os.getpid(), []
        try:
            rig.touch(data)
        except ucx_md.StaleError:
            os._exit(os.getpid() == first)
        assert statuses == [0] and os.getpid() == first != parent

    with Rig() as rig:
        in_fork(in_own_process)


class Plain(Fake):
    """Its hooks have no step at which an interrupt could leave half of their work."""

    def pin(self, span, access):
        handle = object()
        self.live[handle] = None
        return handle

    def unpin(self, handle):
        del self.live[handle]


def weather_a_storm(kind):
    domain = kind if kind == "host" else Plain(exclusive=kind == "exclusive")
    context, generator = ucx_md.Context(domains=domain, max_regions=2), random.Random(1)
    pages = Pages(16)

    def work():
        with context.register(random_span(pages, generator)):
            context.register_many([random_span(pages, generator) for _ in range(2)]).close()

    work()
    sys.unraisablehook = lambda _: None  # some land in finalizers
    storm(work, generator, 1500, 3e-4)
    gc.collect()
    context.flush()
    assert not context.regions()
    assert not (procfs.table("/proc/self/status")["VmLck"] if kind == "host" else domain.live)
    work()


@pytest.mark.parametrize("kind", ["shared", "exclusive", "host"])
def test_a_storm_of_interrupts_leaks_nothing(kind):
    in_subprocess(weather_a_storm, kind)


def test_an_interrupt_in_a_pin_undoes_the_others():
    def interrupt(_):
        raise KeyboardInterrupt

    second = Fake()
    second.on_pin = interrupt
    with Rig(Fake(cached=False)) as rig:
        with pytest.raises(KeyboardInterrupt):
            rig.register(bytearray(8), domains=[rig.domain, second])
        assert rig.domain.pins and not rig.domain.live and not rig.context.regions()


def test_waiting_for_another_threads_pin_can_be_interrupted():
    data = anonymous(PAGE)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with (
            Rig(Fake(exclusive=True)) as rig,
            held_up(rig.domain, "on_pin", lambda: rig.touch(data)),
            pytest.raises(KeyboardInterrupt),
        ):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            rig.register(data)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def collect_everywhere():
    """Collect at every allocation, with garbage whose finalizers register and close."""
    domains = [Fake(), Fake(exclusive=True), "host"]
    context, finalized = ucx_md.Context(domains=domains, max_regions=2), []

    class Garbage:
        def __init__(self):
            self.cycle, self.held = self, context.register(anonymous(PAGE))

        def __del__(self):
            finalized.append(context.register(anonymous(PAGE)).valid)

    def litter(phase, _):
        if phase == "start" and stock and generator.random() < 0.05:
            stock.pop()

    generator, pages = random.Random(2), Pages(8)
    context.register(pages.span()).close()
    gc.collect()
    gc.freeze()
    gc.disable()
    stock = [Garbage() for _ in range(200)]
    gc.callbacks.append(litter)
    gc.set_threshold(1, 1, 1)
    gc.enable()
    while stock:
        with context.register(random_span(pages, generator)) as held:
            assert held.valid and held.regions("host") and context.regions()
        gc.collect()
    gc.collect()
    context.flush()
    assert finalized == [True] * 200 and not context.regions()
    assert not any(domain.live or domain.faults for domain in domains[:2])


def test_finalizers_may_run_anywhere_in_our_calls():
    assert not in_subprocess(collect_everywhere).stderr


def test_a_finalizer_inside_a_hook_does_not_wait_for_the_hooks_lock():
    lock = threading.Lock()

    def pin(_):
        with lock:
            garbage.clear()

    def unpin(_):
        assert lock.acquire(timeout=5)
        lock.release()

    with Rig(Fake(cached=False)) as rig:
        garbage = [rig.register(anonymous(PAGE))]
        rig.domain.on_pin, rig.domain.on_unpin = pin, unpin
        rig.touch(anonymous(PAGE))
        assert eventually(lambda: not rig.domain.live)


def test_a_hook_that_registers_its_own_exclusive_range_gets_an_error_not_a_hang():
    data = anonymous(PAGE)
    with Rig(Fake(exclusive=True)) as rig:
        rig.domain.on_pin = lambda _: rig.register(data)
        with pytest.raises(ucx_md.UnsupportedError, match="in the middle"):
            rig.register(data)


def free_a_deep_nest():
    """CPython puts off deep deallocations; meanwhile a finalizer looks at the same memory."""

    class Onlooker:
        def __del__(self):
            rig.touch(memoryview(data)[:1], access=ucx_md.Access.WRITE)

    data = anonymous(PAGE)
    with Rig() as rig:
        for depth in range(40, 60):
            nest = rig.register(data, access=ucx_md.Access.READ)
            for _ in range(depth):
                nest = [nest]
            nest = [Onlooker(), nest]
            del nest
            assert not rig.domain.live


def test_a_registration_that_awaits_its_finalizer_is_not_revived():
    in_subprocess(free_a_deep_nest, UCXMD_WATCHER="no", PYTHONMALLOC="debug")


def register_with_no_thread_to_be_had():
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    real, _thread.start_new_thread = _thread.start_new_thread, refuse
    with Rig() as rig:
        rig.touch(bytearray(8))
        _thread.start_new_thread = real
        rig.touch(memory := anonymous(PAGE))
        rig.context.flush()
        rig.touch(memory)
        memory.close()
        assert eventually(lambda: not rig.domain.live)


def test_the_progress_thread_starts_later_if_it_cannot_start_now():
    in_subprocess(register_with_no_thread_to_be_had)


def test_a_program_may_exit_before_the_progress_thread_has_run():
    program = "import ucx_md; ucx_md.register(b'', domains=()).close()"
    for _ in range(5):
        assert not command.python(program, PYTHONMALLOC="debug").stderr


def leave_things_open():
    domain, data = Fake(exclusive=True, cached=False), anonymous(PAGE)
    context = ucx_md.Context(domains=[domain, "host"])

    class Late:
        def __del__(self, write=os.write, error=ucx_md.Error):
            self.held.close()
            try:  # noqa: SIM105
                context.register(data, domains=domain)
            except (error, ImportError):
                pass
            write(1, b"late\n")

    def churn():
        while True:
            context.register(anonymous(PAGE)).close()

    sys.late = Late()
    sys.late.held = context.register(data)
    sys.kept = [context.register(anonymous(PAGE)), ucx_md.register(bytearray(PAGE))]
    atexit.register(lambda: print(context.register(bytearray(8), domains="host").valid, flush=True))
    threading.Thread(target=churn, daemon=True).start()
    time.sleep(0.05)


def test_exit_is_quiet_with_registrations_open_and_a_thread_at_work():
    result = in_subprocess(leave_things_open)
    assert (result.stdout, result.stderr) == ("True\nlate\n", "")
