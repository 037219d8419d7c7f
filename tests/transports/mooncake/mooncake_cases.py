"""Two real Mooncake engines. test_mooncake.py runs these, in a network namespace of their own."""

import contextlib
import functools
import gc
import importlib
import itertools
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import ucx_md
import ucx_md.testing
from support.interrupts import interrupt_at
from support.processes import in_fork
from support.watcher import need_watcher
from ucx_md import Access
from ucx_md._bench import mooncake as bench

SIZE = 1 << 16


class Spy:
    """An engine that notes the registrations that the real one accepted, and can refuse some."""

    def __init__(self, engine):
        self.engine = engine
        self.ranges, self.calls, self.longest = {}, 0, 2**64

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def register_memory(self, address, length):
        self.calls += 1
        status = -202 if length > self.longest else self.engine.register_memory(address, length)
        if not status:
            self.ranges[address] = length
        return status

    def unregister_memory(self, address):
        if not (status := self.engine.unregister_memory(address)):
            del self.ranges[address]
        return status


@functools.cache
def pair():
    """The engine under test, and its peer."""
    # A pooled connection that has carried a refused transfer can fail the next one too.
    os.environ["MC_TCP_ENABLE_CONNECTION_POOL"] = "0"
    return bench.engine(), bench.engine()


@pytest.fixture
def engine():
    spy = Spy(pair()[0])
    yield spy
    gc.collect()
    assert not spy.ranges


@pytest.fixture
def domain(engine):
    with ucx_md.open_domain("mooncake", engine=engine) as opened:
        yield opened


def by_peer(operation, local, remote):
    """Have the peer read or write memory of the engine under test, and return the status."""
    (owner, peer), near, far = pair(), ucx_md.query(local), ucx_md.query(remote)
    transfer = getattr(peer, f"transfer_sync_{operation}")
    with ucx_md.open_domain("mooncake", engine=peer) as own, ucx_md.register(local, domains=[own]):
        return transfer(bench.session(owner), near.address, far.address, far.length)


def fetch(remote):
    """Return the bytes that the peer reads, or None if the engine refuses."""
    local = bytearray(ucx_md.query(remote).length)
    return None if by_peer("read", local, remote) else bytes(local)


def readable(array):
    return fetch(array) == array.tobytes()


def noise(size=SIZE, seed=0):
    return numpy.random.default_rng(seed).integers(256, size=size, dtype="uint8")


class TestConformance(ucx_md.testing.DomainTests):
    domains = ("mooncake",)

    def open_domain(self, name):
        self.engine = Spy(pair()[0])
        return ucx_md.open_domain(name, engine=self.engine)

    def read_back(self, domain, registration):
        (owner, peer), local = pair(), numpy.zeros(registration.length, "uint8")
        request = local.ctypes.data, registration.address, registration.length
        # The engine refuses a transfer while another thread's overlap makes its range grow.
        with domain._table._lock:
            assert peer.transfer_sync_read(bench.session(owner), *request) == 0
        return local.tobytes()

    def live_handles(self, domain):
        return len(self.engine.ranges)


def test_mooncake_alone_refuses_overlaps_duplicates_and_transfers_across_two_ranges():
    owner, array = pair()[0], noise()
    start = array.ctypes.data
    requests = [(start, 100), (start, 100), (start + 50, 100), (start + 100, 100)]
    assert [owner.register_memory(*each) for each in requests] == [0, -7, -7, 0]
    assert readable(array[100:200]) and fetch(array[50:150]) is None
    assert owner.unregister_memory(start) == owner.unregister_memory(start + 100) == 0


def test_a_peer_reads_and_writes_until_the_close(domain):
    array = noise()
    with ucx_md.register(array, domains=[domain]):
        assert readable(array)
        assert by_peer("write", noise(seed=1), array) == 0
        assert fetch(array) == noise(seed=1).tobytes() == array.tobytes()
    assert fetch(array) is None


def test_views_that_share_storage_open_and_close_in_any_order(domain, engine):
    array = noise()
    views = [array, array[:5000], array[3000:9000], array[3000:9000]]
    for opening, closing in itertools.product(
        itertools.permutations(range(4)), [(0, 1, 2, 3), (3, 2, 1, 0)]
    ):
        opened = {}
        for index in opening:
            opened[index] = ucx_md.register(views[index], domains=[domain])
            assert all(readable(views[each]) for each in opened)
        for index in closing:
            opened.pop(index).close()
            assert all(readable(views[each]) for each in opened)
        assert not engine.ranges


def test_every_open_range_stays_reachable_through_two_domains_of_one_engine(domain, engine):
    array, choices, opened = noise(256), random.Random(0), []
    with ucx_md.open_domain("mooncake", engine=engine) as twin:
        for _ in range(300):
            if len(opened) > choices.randrange(10):
                opened.pop(choices.randrange(len(opened)))[1].close()
            else:
                view = array[choices.randrange(0, 256, 8) :][: choices.randrange(8, 72, 8)]
                access = choices.choice([None, Access.READ])
                through = choices.choice([domain, twin])
                opened.append((view, ucx_md.register(view, domains=[through], access=access)))
            assert all(readable(view) for view, _ in opened)
        opened.clear()


def test_only_the_bytes_asked_for_are_open_to_peers(domain):
    array = noise()
    with ucx_md.register(array[100:200], domains=[domain]):
        assert readable(array[100:200])
        assert fetch(array[99:200]) is fetch(array[100:201]) is None


def test_a_range_that_is_in_use_is_left_alone_unless_it_must_grow(domain, engine):
    array = noise()
    with contextlib.ExitStack() as stack:
        stack.enter_context(ucx_md.register(array[:1000], domains=[domain]))
        inner = domain.mem_reg(array.ctypes.data + 10, 10)
        stack.callback(domain.mem_dereg, inner)
        assert engine.calls == 1
        stack.enter_context(ucx_md.register(array[1000:2000], domains=[domain]))
        assert (engine.calls, len(engine.ranges)) == (2, 2)
        ucx_md.register(array[500:1500], domains=[domain]).close()
        assert (engine.calls, engine.ranges) == (3, {array.ctypes.data: 2000})


def test_a_buffer_that_open_ones_cover_between_them_changes_nothing(domain, engine):
    array = noise()
    with (
        ucx_md.register(array[:1000], domains=[domain]),
        ucx_md.register(array[900:2000], domains=[domain]) as middle,
        ucx_md.register(array[1900:3000], domains=[domain]),
    ):
        calls = engine.calls
        with ucx_md.register(array[500:2500], domains=[domain]):
            assert readable(array[500:2500]) and engine.calls == calls
        # No open buffer vouches for the middle's pages now.
        middle.close()
        with ucx_md.register(array[500:2500], domains=[domain]):
            assert readable(array[500:2500]) and engine.calls > calls


def test_with_the_owners_extent_no_view_makes_a_range_grow(domain, engine):
    array = noise()
    with (
        ucx_md.register(array[:1000], domains=[domain], extent="owner"),
        ucx_md.register(array[500:], domains=[domain], extent="owner"),
    ):
        assert readable(array) and engine.calls == 1


def test_views_of_a_pool_become_one_range(domain, engine):
    pool = noise((10_000, 128))
    views = list(pool)
    random.Random(0).shuffle(views)
    with ucx_md.register_many(views, domains=[domain]):
        assert engine.calls == 1
        assert readable(pool[4321]) and readable(pool)


@pytest.mark.parametrize("still_open", [False, True])
def test_replaced_pages_are_registered_again_though_a_range_covers_them(domain, engine, still_open):
    need_watcher()
    memory = mmap.mmap(-1, 4 * SIZE, flags=mmap.MAP_PRIVATE)
    array = numpy.frombuffer(memory, "uint8")
    with (
        ucx_md.register(array[:100], domains=[domain]),
        ucx_md.register(array, domains=[domain]) as whole,
    ):
        if not still_open:
            whole.close()
        memory.madvise(mmap.MADV_DONTNEED, SIZE, SIZE)
        before = engine.calls
        with ucx_md.register(array[SIZE : 2 * SIZE], domains=[domain]):
            # TCP would read the new pages in any case, but an RDMA card would not.
            assert engine.calls > before
            assert engine.ranges[array.ctypes.data + SIZE] == SIZE
            assert readable(array[:100])


def test_a_refusal_leaves_the_overlapped_registrations_working(domain, engine):
    array, engine.longest = noise(), 1000
    with ucx_md.register_many([array[:100], noise(100)], domains=[domain]):
        before = dict(engine.ranges)
        with pytest.raises(ucx_md.DriverError, match=f"{SIZE} bytes at 0x.*status -202"):
            ucx_md.register(array, domains=[domain])
        assert engine.ranges == before and readable(array[:100])


def test_a_range_that_could_not_be_restored_is_reported_and_not_trusted(domain, engine, caplog):
    array = noise()
    with ucx_md.register(array[:100], domains=[domain]):
        engine.longest = 0
        with pytest.raises(ucx_md.DriverError):
            ucx_md.register(array, domains=[domain])
        assert "lost its place in the engine" in caplog.text
        engine.longest = SIZE
        memh = domain.mem_reg(array.ctypes.data, 10)
        assert readable(array[:100])
        domain.mem_dereg(memh)


def test_the_users_own_registration_is_named_and_left_alone(domain):
    owner, array = pair()[0], noise()
    assert owner.register_memory(array.ctypes.data, 100) == 0
    with pytest.raises(ucx_md.InvalidParamError, match="registered in the engine directly"):
        ucx_md.register(array, domains=[domain])
    assert readable(array[:100])
    assert owner.unregister_memory(array.ctypes.data) == 0


def test_an_engine_that_is_not_initialised_is_refused():
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    with pytest.raises(ucx_md.InvalidParamError, match=r"engine\.initialize"):
        ucx_md.open_domain("mooncake", engine=engine)


def test_gpu_memory_needs_a_build_with_cuda(domain, engine):
    if hasattr(engine, "transfer_write_on_cuda"):
        pytest.skip("this Mooncake was built with CUDA")
    with ucx_md.alloc(SIZE, mem_type="cuda") as gpu:
        with pytest.raises(ucx_md.UnsupportedError, match="built without CUDA"):
            ucx_md.register(gpu, domains=[domain])
        engine.transfer_write_on_cuda = None
        with (
            ucx_md.open_domain("mooncake", engine=engine) as able,
            ucx_md.register(gpu, domains=[able]),
        ):
            assert engine.ranges == {gpu.address: SIZE}


def test_a_registration_keeps_its_buffer_and_its_engine_alive():
    array, spy = noise(), Spy(pair()[0])
    alive = weakref.ref(array), weakref.ref(spy)
    with ucx_md.open_domain("mooncake", engine=spy) as domain:
        reg = ucx_md.register(array, domains=[domain])
    del array, spy, domain
    gc.collect()
    assert fetch(ucx_md.Span(reg.address, reg.length)) == noise().tobytes()
    del reg
    gc.collect()
    assert all(each() is None for each in alive)


def test_threads_register_overlapping_views(domain):
    array = noise(1000)

    def churn(seed):
        choices = random.Random(seed)
        for _ in range(300):
            ucx_md.register(array[choices.randrange(900) :][:100], domains=[domain]).close()

    with ucx_md.register(array[400:500], domains=[domain]), ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
        assert readable(array[400:500])


def in_the_package(frame, event):
    """Accept the package's calls, but not the entries that the core repeats after a signal."""
    if event == "call" and frame.f_code.co_name in ("unpin", "unregister"):
        return False
    return "ucx_md_mooncake" in frame.f_code.co_filename


def test_no_interrupt_loses_an_open_range_or_leaks_a_closed_one():
    array, apart = noise(), noise()

    def cycle():
        ucx_md.register(array, domains=[domain]).close()
        ucx_md.register(apart, domains=[domain]).close()

    with ucx_md.open_domain("mooncake", engine=pair()[0]) as domain:
        for at in itertools.count():
            with ucx_md.register(array[:100], domains=[domain]):
                raised = interrupt_at(at, cycle, in_the_package).raised
                assert readable(array[:100]) and fetch(apart) is None
            assert fetch(array[:100]) is None
            if not raised:
                break
    assert at > 20


def test_a_forked_child_leaves_the_engine_alone(domain, engine):
    def child():
        reg.close()
        with pytest.raises(ucx_md.UnsupportedError, match="parent process"):
            ucx_md.register(array, domains=[domain])
        assert (engine.calls, len(engine.ranges)) == (1, 1)

    with ucx_md.register(array := noise(), domains=[domain]) as reg:
        in_fork(child)
        assert readable(array)


def test_the_benchmark_measures_both_sides():
    views, pool = bench.rows(quick=True)
    assert views.value > 0 and views.peer_value > pool.peer_value > 0
