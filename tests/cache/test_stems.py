"""Growing prefixes and suffixes in an exclusive domain, which share references to its pins."""

import gc
import random

import numpy as np
import pytest

import ucx_md
from support.fake_domain import Fake, Rig
from support.pages import MAP_FIXED, PAGE, address_of, anonymous, map_at
from support.watcher import need_watcher

STEP = 64


@pytest.fixture
def rig():
    with Rig(Fake(exclusive=True, cached=False, reg_alignment=1)) as rig:
        yield rig


def prefixes(rig, array, counts):
    return [rig.register(array[: count * STEP], extent="exact") for count in counts]


@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_longest_open_prefix_is_pinned(rig, seed):
    array, choose, held, longest = np.zeros(1 << 16, np.uint8), random.Random(seed), [], 0
    for step in range(400):
        if held and (step > 250 or (step > 50 and choose.random() < 0.4)):
            held.pop(choose.choice([0, -1, choose.randrange(len(held))])).close()
        elif step <= 250:
            count = longest // STEP + choose.choice([1, 1, 1, 1, 2, 0, -3] if step > 50 else [1])
            held += prefixes(rig, array, [count])
            regions = held[-1].regions(rig.domain)
            assert all(each.handle.number in rig.domain.live for each in regions)
            assert sum(each.length for each in regions) >= count * STEP
        longest = max((each.length for each in held), default=0)
        pins = sorted((pin.start, pin.end) for pin in rig.domain.live.values())
        assert sum(end - start for start, end in pins) >= longest
        assert all(start < address_of(array) + longest for start, _ in pins)
    for each in held:
        each.close()


def test_references_grow_with_the_pins_and_not_with_their_square(rig):
    held = prefixes(rig, np.zeros(1 << 20, np.uint8), range(1, 10_001))
    assert sum(each.holders for each in rig.context.regions()) < 11_000
    assert len(held[-1].regions(rig.domain)) == 10_000
    del held  # the last to go frees a chain of 10,000 stems
    assert not rig.domain.live


def test_suffixes_share_references_too_and_each_has_exactly_its_own_bytes(rig):
    array = np.zeros(1 << 16, np.uint8)
    held = [rig.register(array[-count * STEP :], extent="exact") for count in range(1, 501)]
    assert sum(each.holders for each in rig.context.regions()) < 1_100
    # These are longer at the other end, shorter, and longer at both ends.
    held += [rig.register(part, extent="exact") for part in (array[:-1], array[-99:], array)]
    while held:
        with held.pop(len(held) // 2) as each:
            cursor = each.regions(rig.domain)[0].address
            assert cursor <= each.address
            for region in each.regions(rig.domain):
                assert region.address == cursor and region.handle.number in rig.domain.live
                cursor += region.length
            assert cursor >= each.address + each.length
    assert not rig.domain.live


def test_a_lost_pin_is_not_handed_on(rig):
    need_watcher()
    memory = anonymous(4 * PAGE)
    array = np.frombuffer(memory, np.uint8)
    held = prefixes(rig, array, range(1, 200))
    map_at(address_of(array) + PAGE, PAGE, MAP_FIXED)
    (longer,) = prefixes(rig, array, [200])
    with longer:
        assert held[40].valid and not held[-1].valid and longer.valid
        assert sum(each.length for each in longer.regions(rig.domain)) == 200 * STEP
    for each in held:
        each.close()


def test_a_failed_pin_or_a_cycle_leaves_no_stem_open(rig):
    def refuse(pin):
        raise ucx_md.DriverError("refused")

    array = np.zeros(1 << 16, np.uint8)
    held = prefixes(rig, array, range(1, 50))
    rig.domain.on_pin = refuse
    with pytest.raises(ucx_md.DriverError):
        prefixes(rig, array, [60])
    held.append(held)
    del held
    gc.collect()
    assert not rig.domain.live
