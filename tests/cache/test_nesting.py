"""Many registrations over the same bytes: a miss checks few of them, and still finds the stale."""

import ctypes

import numpy as np
import pytest

import ucx_md
from support.driver import CHUNK
from support.fake_domain import Fake, Rig
from support.pages import PAGE, Pages, anonymous
from support.processes import in_subprocess
from ucx_md import Span


def hit_the_members_of_a_set():
    memory = anonymous(4 * PAGE)
    parts = [(ctypes.c_char * 64).from_buffer(memory, 64 * each) for each in range(200)]
    with Rig() as rig, rig.register_many(parts[::2]):
        assert len(rig.domain.pins) == 1
        assert {rig.touch(each) for each in parts[::2]} == {rig.domain.pins[0]}
        assert rig.touch(parts[1]) != rig.domain.pins[0]  # no member vouches for a gap


def test_without_the_watcher_the_members_of_a_set_hit():
    in_subprocess(hit_the_members_of_a_set, UCXMD_WATCHER="no")


def lose_nested_regions(closed):
    array, beside = np.zeros(64 * PAGE, np.uint8), []
    same_bytes = Span(array.ctypes.data, PAGE, mem_type="host")
    with Rig() as rig:
        held = [rig.register(array[: pages * PAGE]) for pages in range(2, 42)]
        assert len(rig.domain.live) == 40
        for index in closed:
            held[index].close()
        rig.domain.on_pin = lambda _: beside.append(len(rig.domain.live))
        array.resize(63 * PAGE, refcheck=False)
        rig.touch(same_bytes)
        assert beside == [0]


@pytest.mark.parametrize("closed", [[], [39], [20, 19, 0], [38, 39, 37]])
def test_without_the_watcher_stale_nested_regions_go_before_a_new_pin(closed):
    in_subprocess(lose_nested_regions, closed, UCXMD_WATCHER="no")


@pytest.mark.parametrize("closed", [[], [39], [20, 19, 0]])
def test_stale_nested_gpu_regions_go_before_a_new_pin(gpu, closed):
    address, beside = gpu.alloc(CHUNK), []
    with Rig(Fake(types=["cuda"], cached=False)) as rig:
        held = [rig.register(Span(address, pages * PAGE)) for pages in range(1, 41)]
        for index in closed:
            held[index].close()
        gpu.free(address)
        if gpu.alloc(CHUNK) != address:
            pytest.skip("the driver did not reuse the address")
        rig.domain.on_pin = lambda _: beside.append(len(rig.domain.live))
        rig.touch(Span(address, 50 * PAGE))
        assert beside == [0] and not any(each.valid for each in held)


def test_a_nested_region_serves_hits_after_the_outer_ones_close():
    memory = memoryview(anonymous(20 * PAGE))
    with Rig(Fake(cached=False)) as rig, rig.register(memory[:PAGE]) as first:
        for outer in [rig.register(memory[: pages * PAGE]) for pages in range(2, 21)]:
            outer.close()
        assert rig.touch(memory[:PAGE]) == rig.pin_of(first)


def test_prefixes_of_gpu_memory_take_one_region_each_in_cuda_copy(gpu):
    address = gpu.alloc(CHUNK)
    with ucx_md.Context(domains="cuda_copy") as context:
        held = [context.register(Span(address, length)) for length in range(100, 2000, 100)]
        assert {len(each.regions("cuda_copy")) for each in held} == {1}


def test_running_out_evicts_the_idle_regions_of_every_context():
    pages, domain = Pages(6), Fake(capacity=2)
    contexts = [ucx_md.Context(domains=domain) for _ in range(3)]
    for index, context in enumerate(contexts):
        context.register(pages.span(2 * index, 2 * index + 1)).close()
    assert [each.stats().regions for each in contexts[:2]] == [0, 0]
    domain.close()
