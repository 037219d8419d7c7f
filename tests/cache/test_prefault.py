"""The pages of a large pin are faulted in before the domain is called."""

import mmap
import os

import numpy as np
import pytest

import ucx_md
from support.fake_domain import Fake, Rig
from support.pages import PAGE, Pages, address_of, anonymous, libc
from ucx_md._base import resources
from ucx_md._cache import prefault
from ucx_md._native.api import lib

MIB = 1 << 20
SIZE = 48 * MIB


@pytest.fixture
def rig(monkeypatch):
    """A rig whose domain pins as CUDA does, and records in `absent` what it would have to fault."""
    try:
        libc("madvise", 0, 0, 23)
    except OSError:
        pytest.skip("MADV_POPULATE_WRITE needs Linux 5.14")
    monkeypatch.setattr(resources, "usable_cpus", lambda: 3)
    with Rig(Fake(cached=False)) as made:
        made.absent, made.domain._md_host_pin = [], "cuda"
        made.domain.on_pin = lambda pin: made.absent.append(lib.md_maps_absent(pin.start, pin.end))
        yield made


def usage(address):
    """Return the figures of the mapping that starts at an address, in bytes."""
    with open("/proc/self/smaps") as file:
        text = file.read().partition(f"\n{address:x}-")[2].partition("VmFlags")[0]
    rows = (line.split() for line in text.splitlines() if line.endswith(" kB"))
    return {name[:-1]: int(kib) * 1024 for name, kib, _ in rows}


def test_the_range_is_resident_and_unchanged_and_its_neighbours_are_untouched(rig):
    memory = anonymous(SIZE + 8 * MIB)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(memory, "uint8")
    array[4 * MIB : -4 * MIB : MIB] = 9
    rig.touch(array[4 * MIB + 5 : -4 * MIB - 5])
    assert rig.absent == [0]
    assert lib.md_maps_absent(address_of(array), address_of(array) + len(array)) == 8 * MIB
    assert array.sum() == 9 * SIZE // MIB


@pytest.mark.parametrize("flags", [mmap.MAP_PRIVATE, mmap.MAP_SHARED])
def test_a_files_pages_are_read_but_neither_copied_nor_dirtied(rig, tmp_path, flags, monkeypatch):
    monkeypatch.setattr(prefault.host_pins, "refuses_disk_pages", lambda: False)
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(SIZE)
        os.utime(file.name, (0, 0))
        memory = mmap.mmap(file.fileno(), 0, flags)
    rig.touch(memory)
    figures = usage(address_of(memory))
    assert (rig.absent, figures["Rss"], figures["Anonymous"]) == ([0], SIZE, 0)
    assert os.stat(file.name).st_mtime == 0


def test_a_domain_that_may_not_need_the_pages_gets_none(rig):
    del rig.domain._md_host_pin
    rig.touch(anonymous(SIZE))
    assert rig.absent == [SIZE]


def test_nothing_is_faulted_past_the_memory_limit(rig, monkeypatch):
    monkeypatch.setattr(resources, "cgroup_room", lambda: resources.Room(SIZE // 2, SIZE))
    rig.touch(anonymous(SIZE))
    assert rig.absent == [SIZE]


def test_it_stops_when_others_have_taken_the_memory(rig, monkeypatch):
    rooms = iter([resources.Room(2 * SIZE, 2 * SIZE), resources.Room(0, 2 * SIZE)])
    monkeypatch.setattr(resources, "cgroup_room", lambda: next(rooms))
    monkeypatch.setattr(prefault, "_SLICE", 8 * MIB)
    rig.touch(anonymous(SIZE))
    assert 20 * MIB < rig.absent[0] <= 24 * MIB


def test_a_pin_that_is_going_to_fail_takes_no_memory_and_reports_for_itself(rig):
    pages = Pages(SIZE // PAGE)
    pages.protect(pages.count - 1, pages.count, 0)
    rig.touch(pages.span())
    assert rig.absent == [SIZE]
    with pytest.raises(ucx_md.Error):
        ucx_md.register(pages.span())
