"""`register_many`: the fewest pins, in batches where the domain has them, all or nothing."""

import random

import numpy as np
import pytest

import ucx_md
from support.fake_domain import READ, READ_WRITE, Fake, Rig
from support.pages import PAGE, Pages, anonymous, host
from support.watcher import need_watcher


class Batching(Fake):
    def __init__(self, **options):
        super().__init__(**options)
        self.batches = []

    def pin_many(self, requests):
        self.batches.append(len(requests))
        pins = []
        try:
            for request in requests:
                pins.append(self.pin(*request))
        except ucx_md.Error:
            for pin in pins:
                self.unpin(pin)
            raise
        return pins

    def unpin_many(self, handles):
        self.batches.append(-len(handles))
        for handle in handles:
            self.unpin(handle)


def apart(pages):
    return [pages.span(index, index + 1) for index in range(0, pages.count, 2)]


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("width", [100, 10], ids=["touching", "with gaps"])
def test_ten_thousand_views_of_one_buffer_cost_one_pin(exclusive, width):
    base = np.zeros((10_000, 100), np.uint8)
    views = list(base[:, :width])
    random.Random(0).shuffle(views)
    with Rig(Fake(exclusive=exclusive, reg_alignment=1)) as rig, rig.register_many(views) as held:
        assert len(held) == 10_000 and len(rig.domain.pins) == 1 and held.valid
        assert len(held.ranges) == (1 if width == 100 else 10_000)
        assert rig.touch(views[0]) == rig.pin_of(held)


def test_a_state_dict_with_tied_weights():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).bfloat16()
    model[1].weight = model[0].weight
    state = model.state_dict()
    with Rig(Fake(reg_alignment=1)) as rig, rig.register_many(state) as held:
        assert len(held) == 4
        assert sum(each.length for each in held.ranges) == 2 * (64 + 8 + 8)
        assert sum(each.length for each in held.regions(rig.domain)) == 2 * (64 + 8 + 8)


def test_one_freed_storage_makes_the_set_stale():
    torch = pytest.importorskip("torch")
    first, second = torch.ones(100), torch.ones(100)
    with Rig() as rig, rig.register_many([*first.split(10), *second.split(10)]) as held:
        assert held.valid
        second.untyped_storage().resize_(0)
        assert not held.valid


def test_each_view_is_checked_against_an_owner_that_they_share():
    base = np.zeros(1 << 20, np.uint8)
    beyond = base[1000:]
    base.resize(10, refcheck=False)
    with Rig() as rig, pytest.raises(ucx_md.StaleError):
        rig.register_many([base[:5], beyond])


def test_ranges_are_merged_and_sorted():
    pages = Pages(1)
    parts = [(100, 10), (0, 10), (10, 5), (12, 1), (50, 0), (105, 20)]
    spans = (host(pages.address + offset, length) for offset, length in parts)
    with Rig() as rig, rig.register_many(spans) as held:
        merged = [(each.address - pages.address, each.length) for each in held.ranges]
        assert merged == [(0, 15), (100, 25)]


@pytest.mark.filterwarnings("ignore:remote rights have no effect")
@pytest.mark.parametrize("options", [{"extent": "exact"}, {"access": ucx_md.Access.REMOTE_READ}])
def test_gaps_stay_unpinned_if_exact_or_open_to_a_peer(options):
    base = np.zeros(100, np.uint8)
    with Rig(Fake(reg_alignment=1)) as rig, rig.register_many([base[:9], base[50:]], **options):
        assert [pin.end - pin.start for pin in rig.domain.pins] == [9, 50]


def test_a_large_gap_stays_unpinned():
    base = np.zeros(1 << 20, np.uint8)
    with Rig() as rig, rig.register_many([base[:10], base[-10:]]):
        assert len(rig.domain.pins) == 2


def test_read_only_buffers_keep_their_rights():
    buffers = [bytes(5 * PAGE), bytearray(5 * PAGE)]
    with Rig(Fake(reg_alignment=1)) as rig, rig.register_many(buffers):
        assert {pin.access for pin in rig.domain.pins} == {READ, READ_WRITE}


def test_an_owner_over_max_reg_is_pinned_once_for_all_of_its_views():
    base = np.frombuffer(anonymous(4 * PAGE), np.uint8)
    with Rig(Batching(max_reg=PAGE)) as rig, rig.register_many(np.split(base, 64), extent="owner"):
        assert len(rig.domain.pins) == 4


@pytest.mark.parametrize("buffers", [[], {}, [b"", np.zeros(0)]], ids=repr)
def test_an_empty_set_reaches_no_domain(buffers):
    with Rig() as rig, rig.register_many(buffers) as held:
        assert held.valid and held.ranges == () and not rig.domain.pins


@pytest.mark.parametrize(
    "buffers", [b"ab", np.zeros((2, 2)), anonymous(PAGE), host(1, 1), [b"a", {7}], [7], None]
)
def test_what_is_no_collection_of_buffers_is_a_type_error(buffers):
    with Rig() as rig, pytest.raises(TypeError):
        rig.register_many(buffers)


def test_batches_leave_out_what_is_already_pinned():
    need_watcher()
    pages = Pages(20)
    with Rig(Batching(cached=False)) as rig, rig.register(pages.span(0, 1)):
        rig.register_many(apart(pages)).close()
        assert rig.domain.batches == [9, -9]


@pytest.mark.parametrize("kind", [Fake, Batching])
def test_a_failure_half_way_leaves_nothing(kind):
    pages = Pages(20)
    with Rig(kind(capacity=5, cached=False)) as rig:
        with pytest.raises(ucx_md.OutOfMemoryError):
            rig.register_many(apart(pages))
        assert len(rig.domain.pins) == 5 and not rig.domain.live and not rig.context.regions()


def test_a_batch_is_tried_again_after_making_room():
    pages, other = Pages(10), Pages(1)
    with Rig(Batching(capacity=5)) as rig:
        rig.touch(other.span())
        with rig.register_many(apart(pages)) as held:
            assert len(held.regions(rig.domain)) == 5


def test_a_batch_with_too_few_handles_is_an_error():
    class Forgetful(Batching):
        def pin_many(self, requests):
            return []

    pages = Pages(4)
    with Rig(Forgetful()) as rig, pytest.raises(TypeError, match="0 handles for 2 spans"):
        rig.register_many(apart(pages))
