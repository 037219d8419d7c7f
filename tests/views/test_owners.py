"""Finding a view's owner, and what becomes of an exclusive pin when that owner lets go."""

import ctypes

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import ucx_md
from support.fake_domain import Fake, Rig
from support.pages import PAGE, Pages, address_of
from support.processes import in_fork
from support.watcher import need_watcher
from ucx_md import Span


@pytest.fixture
def rig():
    with Rig(Fake(exclusive=True, cached=False, reg_alignment=1)) as rig:
        yield rig


CUTS = {
    "slice": lambda base: base[1:3, :2],
    "memoryview": lambda base: memoryview(base[1:3, :2]),
    "as_strided": lambda base: as_strided(base[1:], (2,), (4,)),
    "windows of windows": lambda base: sliding_window_view(
        sliding_window_view(base[1, 1], 3), 2, axis=0
    )[1:],
}


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_view_pins_its_whole_base_whatever_the_order_of_its_axes(rig, axes, cut):
    base = np.ones((8, 16, 32), np.float32).transpose(axes) * 2
    assert base.base is None
    with rig.register(cut(base)) as held:
        pin = rig.pin_of(held)
        assert (pin.start, pin.end - pin.start) == (base.ctypes.data, base.nbytes)
        assert held.valid and held.length < base.nbytes
    assert ucx_md.query(cut(base)).alloc_length == base.nbytes


def test_a_base_with_gaps_or_repeats_is_no_owner(rig):
    class Foreign:
        def __init__(self, array):
            self.array, self.__array_interface__ = array, array.__array_interface__

    memory = np.ones(1000, np.uint8)
    for odd in memory[::2], memory[::-1], np.broadcast_to(memory[:10], (100, 10)):
        with rig.register(np.asarray(Foreign(odd))[:5]) as held:
            pin = rig.pin_of(held)
            assert held.valid and (pin.start, pin.end) == (held.address, held.address + held.length)


@pytest.mark.parametrize(("start", "end"), [(1, 2), (1, 6), (0, 3), (0, 6)])
def test_the_next_owner_of_an_address_does_not_inherit_the_last_ones_pin(rig, start, end):
    need_watcher()
    torch, pages = pytest.importorskip("torch"), Pages(6)
    old = (ctypes.c_char * (3 * PAGE)).from_address(pages.at(1))
    new = (ctypes.c_char * ((end - start) * PAGE)).from_address(pages.at(start))
    tensor = torch.frombuffer(old, dtype=torch.uint8)
    with rig.register(tensor) as first:
        tensor.share_memory_()  # it moves, and as after a free() the pages stay mapped
        with rig.register(new) as second:
            assert rig.domain.ranges(pages) == [(start, end)] and not first.valid
            if end < 4:
                pages.replace(end, 4)
            assert second.valid


def test_owners_that_share_memory_share_its_pin(rig):
    memory = np.ones(PAGE, np.uint8)
    alias = (ctypes.c_char * 100).from_address(address_of(memory))
    with rig.register(memory) as first:
        assert rig.touch(alias) == rig.touch(Span(first.address, 8)) == rig.pin_of(first)
        assert first.valid


def test_a_set_outlives_a_strangers_page_that_a_wide_alignment_took_in():
    need_watcher()
    pages = Pages(8, alignment=8 * PAGE)
    spans = [pages.span(0, 1), pages.span(2, 3)]
    with Rig(Fake(reg_alignment=8 * PAGE)) as rig, rig.register_many(spans) as held:
        pages.replace(1, 2)
        assert held.valid
        pages.replace(2, 3)
        assert not held.valid


def test_an_array_that_keeps_only_the_buffer_outlives_its_close():
    buffer = ucx_md.alloc(PAGE, domains=())
    array = np.ndarray(4, np.uint8, buffer)
    with ucx_md.register(array, domains="host") as held:
        buffer.close()
        ucx_md.copy(array, b"kept")
        assert held.valid and held.read(0, 4) == b"kept"


def test_an_array_over_memory_that_stayed_in_the_parent_is_refused():
    array = np.asarray(ucx_md.alloc(PAGE, domains=(), inherit=False))

    def use():
        for dst, src in (array, bytes(PAGE)), (bytearray(PAGE), array.data):
            with pytest.raises(ucx_md.StaleError, match="stayed in the parent"):
                ucx_md.copy(dst, src)

    in_fork(use)
