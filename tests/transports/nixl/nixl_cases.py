"""Two real NIXL agents that talk over loopback. test_nixl.py runs these."""

import contextlib
import functools
import gc
import importlib
import itertools
import math
import mmap
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import ucx_md
import ucx_md.testing
from doubles import sim_cuda
from support.interrupts import interrupt_at
from support.processes import in_fork
from ucx_md._bench import nixl as bench

SIZE = 1 << 20


class Spy:
    """An agent that notes what is registered in it, and how many threads are inside."""

    def __init__(self, agent):
        self.agent = agent
        self.calls = self.entries = self.inside = self.most_inside = 0
        self.error_after_call = None
        self.room = math.inf

    def __getattr__(self, name):
        return getattr(self.agent, name)

    def _call(self, function, descriptors, backends, sign):
        self.inside += 1
        try:
            time.sleep(0)
            self.most_inside = max(self.most_inside, self.inside)
            function(descriptors, backends=backends)
        finally:
            self.inside -= 1
        self.calls += 1
        self.entries += sign * descriptors.descCount()

    def register_memory(self, descriptors, backends=()):
        if self.entries + descriptors.descCount() > self.room:
            raise RuntimeError("NIXL_ERR_BACKEND")
        self._call(self.agent.register_memory, descriptors, backends, 1)
        if self.error_after_call:
            raise self.error_after_call

    def deregister_memory(self, descriptors, backends=()):
        self._call(self.agent.deregister_memory, descriptors, backends, -1)


@functools.cache
def pair():
    """The agent under test, and its peer."""
    agents = bench.agent(), bench.agent()
    if sim_cuda.active():
        # The backend offers GPU memory even where UCX has no CUDA.
        agents[0].backend_mems["UCX"].remove("VRAM_SEG")
    return agents


@pytest.fixture
def agent():
    spy = Spy(pair()[0])
    yield spy
    gc.collect()
    assert spy.entries == 0


@pytest.fixture
def domain(agent):
    with ucx_md.open_domain("nixl", agent=agent) as opened:
        yield opened


def by_peer(operation, local, remote):
    """Have the peer read or write memory that is registered in the agent under test."""
    owner, peer = pair()

    def describe(agent, buffer):
        info = ucx_md.query(buffer)
        segment = "DRAM" if info.mem_type == "host" else "VRAM"
        return agent.get_xfer_descs([(info.address, info.length, info.device or 0)], segment)

    with ucx_md.open_domain("nixl", agent=peer) as other, ucx_md.register(local, domains=[other]):
        bench.transfer(peer, operation, describe(peer, local), owner, describe(owner, remote))


def fetch(remote):
    local = bytearray(ucx_md.query(remote).length)
    by_peer("READ", local, remote)
    return bytes(local)


def noise(size=SIZE, seed=0):
    return numpy.random.default_rng(seed).integers(256, size=size, dtype="uint8")


class TestConformance(ucx_md.testing.DomainTests):
    domains = ("nixl",)

    def open_domain(self, name):
        return ucx_md.open_domain(name, agent=pair()[0])

    def live_handles(self, domain):
        # What the agent tells its peers has an entry for each of its registrations.
        with domain.lock:
            return len(pair()[0].get_agent_metadata())

    def read_back(self, domain, registration):
        if registration.mem_type != "host":
            return super().read_back(domain, registration)
        with domain.lock:
            return fetch(ucx_md.Span(registration.address, registration.length))


def test_a_peer_reads_and_writes_numpy_memory(domain):
    array = noise()
    with ucx_md.register(array, domains=[domain]):
        assert fetch(array) == array.tobytes()
        by_peer("WRITE", noise(seed=1), array)
        # A write is done once it is sent; a read on the same connection comes after it.
        assert fetch(array) == noise(seed=1).tobytes()
    assert numpy.array_equal(array, noise(seed=1))


def test_host_memory_reaches_the_agent_without_a_cuda_context(domain, agent, monkeypatch):
    def current():
        return int(ucx_md.cuda.call("cuCtxGetCurrent"))

    def noting(descriptors, backends):
        seen.append(current())
        register(descriptors, backends)

    seen, register = [], agent.register_memory
    monkeypatch.setattr(agent, "register_memory", noting)
    with ucx_md.cuda.context(), ucx_md.register(array := noise(), domains=[domain]):
        assert (seen, bool(current())) == ([0], True)
        assert not ucx_md.cuda.pinned_range(array.ctypes.data)


@pytest.mark.real_gpu
def test_a_peer_reads_cupy_memory(domain):
    cupy = pytest.importorskip("cupy")
    array = cupy.asarray(noise())
    cupy.cuda.runtime.deviceSynchronize()
    with ucx_md.register(array, domains=[domain]):
        assert fetch(array) == noise().tobytes()


@pytest.mark.sim_gpu
def test_a_refusal_is_explained_and_undoes_the_batch(agent):
    agent.backend_mems = {"UCX": ["DRAM_SEG", "VRAM_SEG"]}
    with (
        ucx_md.open_domain("nixl", agent=agent) as domain,
        ucx_md.alloc(SIZE, mem_type="cuda") as gpu,
    ):
        with pytest.raises(ucx_md.DriverError, match=r"NIXL cannot register.*NIXL_ERR_BACKEND"):
            ucx_md.register_many([noise(), gpu], domains=[domain])
        ucx_md.flush()
        assert agent.entries == 0
        with ucx_md.register(array := noise(), domains=[domain]):
            assert fetch(array) == array.tobytes()


@pytest.mark.parametrize("order", [("UCX", "POSIX"), ("POSIX", "UCX")], ids="-".join)
def test_a_refusal_by_one_of_two_backends_is_raised_and_undone_in_the_other(order, monkeypatch):
    def without_ucx(descriptors, backends=()):
        """Act as NIXL does when UCX refuses: fail only if no other backend agrees."""
        if not (others := [each for each in backends or order if each != "UCX"]):
            raise RuntimeError("NIXL_ERR_BACKEND")
        register(descriptors, backends=others)

    def holders():
        found = set()
        for backend in order:
            with contextlib.suppress(nixl.nixlNotFoundError):
                rows = [(array.ctypes.data, SIZE, 0)]
                agent.prep_xfer_dlist("", rows, "DRAM", backends=[backend]).release()
                found.add(backend)
        return found

    nixl, array = importlib.import_module("nixl"), noise()
    config = nixl.nixl_agent_config(enable_prog_thread=False, backends=list(order))
    agent = nixl.nixl_agent("-".join(order), config)
    register = agent.register_memory
    with ucx_md.open_domain("nixl", agent=agent) as domain:
        with monkeypatch.context() as patch:
            patch.setattr(agent, "register_memory", without_ucx)
            with pytest.raises(ucx_md.DriverError, match="UCX backend gave NIXL_ERR_BACKEND"):
                ucx_md.register(array, domains=[domain])
        assert not holders()
        with ucx_md.register(array, domains=[domain]):
            assert holders() == {"UCX", "POSIX"}
    assert not holders()


def test_idle_regions_make_way_when_the_agent_refuses(domain, agent):
    agent.room = 1
    first, second = (mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE) for _ in range(2))
    with ucx_md.register(first, domains=[domain]), pytest.raises(ucx_md.DriverError) as caught:
        ucx_md.register(second, domains=[domain])
    assert caught.value.status == "UCS_ERR_IO_ERROR"
    with ucx_md.register(second, domains=[domain]):
        assert fetch(second) == second[:]


def test_a_refused_bridge_undoes_its_registration(domain, agent):
    array, agent.room = noise(), 2
    with ucx_md.register(array[1000:2000], domains=[domain]):
        with pytest.raises(ucx_md.DriverError):
            ucx_md.register(array, domains=[domain])
        assert agent.entries == 1
        agent.room = 3
        with ucx_md.register(array, domains=[domain]):
            assert fetch(array[5000:6000]) == array[5000:6000].tobytes()


def test_an_agent_without_a_backend_is_refused(agent):
    agent.backend_mems = {}
    with pytest.raises(ucx_md.NoDeviceError, match="no backend"):
        ucx_md.open_domain("nixl", agent=agent)


def test_views_of_a_pool_become_one_region(domain, agent):
    pool = noise((10_000, 128))
    views = list(pool)
    random.Random(0).shuffle(views)
    with ucx_md.register_many(views, domains=[domain]):
        assert (agent.calls, agent.entries) == (1, 1)
        assert fetch(pool[4321]) == pool[4321].tobytes()
        assert fetch(pool) == pool.tobytes()


def test_separate_arrays_go_in_one_batch(domain, agent):
    arrays = [noise(5000, seed) for seed in range(50)]
    with ucx_md.Context(cache=False) as context:
        with context.register_many(arrays, domains=[domain]):
            assert agent.calls == 1
            assert fetch(arrays[37]) == arrays[37].tobytes()
        assert (agent.calls, agent.entries) == (2, 0)


@pytest.mark.parametrize("access", [None, ucx_md.Access.REMOTE_WRITE], ids=str)
def test_a_repeated_registration_does_not_reach_the_agent(domain, agent, access):
    array = noise()
    with ucx_md.register(array, domains=[domain], access=access):
        for _ in range(3):
            ucx_md.register(array[100:200], domains=[domain], access=access).close()
        assert agent.calls == 1


def test_the_cache_keeps_a_region_until_its_pages_are_replaced(domain, agent):
    memory = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    ucx_md.register(memory, domains=[domain]).close()
    if not agent.entries:
        pytest.skip("nothing is kept idle without userfaultfd")
    ucx_md.register(memory, domains=[domain]).close()
    assert agent.calls == 1
    memory.madvise(mmap.MADV_DONTNEED)
    memory[:] = noise().tobytes()
    with ucx_md.register(memory, domains=[domain]):
        assert fetch(memory) == memory[:]
        assert (agent.calls, agent.entries) == (3, 1)


def test_a_registration_keeps_its_buffer_and_its_agent_alive():
    array, spy = noise(), Spy(pair()[0])
    alive = weakref.ref(array), weakref.ref(spy)
    with ucx_md.open_domain("nixl", agent=spy) as domain:
        reg = ucx_md.register(array, domains=[domain])
    del array, spy, domain
    gc.collect()
    assert all(each() is not None for each in alive)
    assert fetch(ucx_md.Span(reg.address, reg.length)) == noise().tobytes()
    reg.close()
    del reg
    gc.collect()
    assert all(each() is None for each in alive)


def test_a_buffer_across_two_open_ones_gets_a_region_of_its_own(domain):
    array = noise()
    across = array[SIZE // 4 : -SIZE // 4]
    with (
        ucx_md.register(array[: SIZE // 2], domains=[domain]),
        ucx_md.register(array[SIZE // 2 :], domains=[domain]),
        ucx_md.register(across, domains=[domain]) as reg,
    ):
        assert len(reg.regions(domain)) == 1
        assert fetch(across) == across.tobytes()


def test_a_small_region_does_not_hide_the_one_around_it(domain, agent):
    array = noise()
    small = ucx_md.register(array[1000:2000], domains=[domain])
    with ucx_md.register(array, domains=[domain]):
        assert fetch(array[5000:6000]) == array[5000:6000].tobytes()
        small.close()
        ucx_md.flush()
        assert agent.entries == 1
        assert fetch(array[5000:6000]) == array[5000:6000].tobytes()


def test_closing_a_nested_region_looks_at_no_other(domain, agent, monkeypatch):
    pool, looked_at = noise((200, 64)), []
    needed = domain._table._needed_bridges
    with ucx_md.Context(domains=[domain], cache=False) as context:
        views = [context.register(row) for row in pool]
        with context.register(pool):
            monkeypatch.setattr(
                domain._table, "_needed_bridges", lambda: looked_at.extend(n := needed()) or n
            )
            for view in views:
                view.close()
            assert (len(looked_at), agent.entries) == (len(views), 1)


def test_every_open_buffer_stays_reachable_however_they_overlap(domain, agent):
    array, choices, opened = noise(64), random.Random(0), []
    for _ in range(400):
        if len(opened) > choices.randrange(12):
            closing = opened[:: choices.randrange(1, 9)]
            for handle in closing:
                opened.remove(handle)
            domain.unpin_many(closing)
        else:
            start = choices.randrange(0, 64, 8)
            span = ucx_md.Span(array.ctypes.data + start, choices.randrange(8, 65 - start, 8))
            opened += domain.pin_many([(span, ucx_md.Access.READ)] * choices.randrange(1, 3))
        for each in opened:
            for start in range(each.start, each.end, 4):
                agent.prep_xfer_dlist("", [(start, each.end - start, 0)], "DRAM").release()
    domain.unpin_many(opened)


def test_calls_into_an_agent_are_serialised_across_its_domains(domain, agent):
    def churn(through):
        with ucx_md.Context(cache=False) as context:
            for _ in range(200):
                context.register(bytearray(100), domains=[through]).close()

    with ucx_md.open_domain("nixl", agent=agent) as twin, ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, [domain, twin] * 2))
    assert (agent.most_inside, agent.entries) == (1, 0)


def test_a_finalizer_leaves_its_work_to_whoever_holds_the_lock(domain, agent):
    with ucx_md.Context(cache=False) as context:
        with domain.lock:
            last = [context.register(noise(), domains=[domain])]
            dropping = threading.Thread(target=last.clear)
            dropping.start()
            dropping.join(10)
            assert not dropping.is_alive()
            assert agent.entries == 1
        assert agent.entries == 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, RuntimeError])
def test_an_interrupt_leaves_nothing_registered(domain, agent, kind):
    agent.error_after_call = kind
    with pytest.raises(kind):
        ucx_md.register(noise(), domains=[domain])
    assert (agent.calls, agent.entries) == (2, 0)


def in_the_package_or_nixl(frame, event):
    """Accept those calls, but not the entries that the core repeats after a signal."""
    if event == "call" and frame.f_code.co_name in ("unpin", "unpin_many", "deregister_memory"):
        return False
    return frame.f_globals["__name__"].startswith(("ucx_md_nixl", "nixl_cu", "nixl."))


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_no_interrupt_is_lost_or_leaves_an_entry_behind(kind):
    def cycle():
        # The array's tail needs a bridge, and equal handles need a call each.
        try:
            context.register(array).close()
        finally:
            domain.unpin_many(handles)

    def knows(view):
        with contextlib.suppress(importlib.import_module("nixl").nixlNotFoundError):
            agent.prep_xfer_dlist("", [(view.ctypes.data, len(view), 0)], "DRAM").release()
            return True
        return False

    agent, array, apart = bench.agent(), noise(), noise()
    twice = [(ucx_md.Span(apart.ctypes.data, SIZE), ucx_md.Access.READ)] * 2
    with (
        ucx_md.open_domain("nixl", agent=agent) as domain,
        ucx_md.Context(domains=[domain], cache=False) as context,
    ):
        for at in itertools.count():
            with context.register(array[1000:2000]):
                handles = domain.pin_many(twice)
                reached, raised = interrupt_at(at, cycle, in_the_package_or_nixl, kind)
                assert raised == reached, at
                assert knows(array[1000:2000]), at
            assert not any(map(knows, [array[:9], array[1000:2000], array[-9:], apart])), at
            if not reached:
                break
    assert at > 50


def test_an_interrupted_release_is_finished(domain, agent, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with ucx_md.Context(domains=[domain], cache=False) as context:
        reg = context.register(noise())
        monkeypatch.setitem(vars(agent), "get_reg_descs", interrupt)
        with pytest.raises(KeyboardInterrupt):
            reg.close()
        assert agent.entries == 0


def test_a_forked_child_leaves_the_agent_alone(domain, agent):
    array = noise()
    with ucx_md.register(array, domains=[domain]) as reg:

        def child():
            reg.close()
            with pytest.raises(ucx_md.UnsupportedError, match="parent process"):
                ucx_md.register(array, domains=[domain])
            assert agent.calls == 1

        in_fork(child)
        assert fetch(array) == array.tobytes()


def test_the_benchmark_measures_both_sides():
    rows = [row for row in bench.rows(quick=True) if not row.skipped]
    assert all(row.value > 0 and row.peer_value > 0 for row in rows)
    assert rows[2].peer == "NIXL, given the pool once"
