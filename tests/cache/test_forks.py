"""`inherit=False` on registrations, and the warning for a fork that copies many pins."""

import ctypes
import mmap
import os
import signal
import warnings

import numpy as np
import pytest

import ucx_md
from support.fake_domain import Fake, Rig
from support.interrupts import interrupt_at
from support.pages import PAGE, Pages, address_of, anonymous, host, libc, mappings
from support.processes import in_fork, in_subprocess
from support.watcher import need_watcher
from ucx_md._native import core

MIB = 1 << 20


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


def filled(pages):
    array = np.frombuffer(anonymous(pages * PAGE), "uint8")
    array[:] = 7
    return array


def pages_in_child(address, count):
    """Return "+" for each page that a child reads as sevens, and "-" for each that is plugged."""
    report = mmap.mmap(-1, count)

    def look():
        plugs = [(start, end) for start, end, rights in mappings() if rights == "---p"]
        for page in range(count):
            at = address + page * PAGE
            if any(start <= at < end for start, end in plugs):
                report[page] = ord("-")
            else:
                report[page] = ord("+" if ctypes.string_at(at, PAGE) == b"\7" * PAGE else "?")

    in_fork(look)
    return report[:].decode()


def in_child(array):
    return pages_in_child(address_of(array), array.nbytes // PAGE)


def test_only_the_buffers_own_pages_are_left_out_and_only_until_it_is_closed():
    array = filled(6)
    with ucx_md.register(array[PAGE + 1 : 5 * PAGE - 1], inherit=False) as registration:
        assert in_child(array) == in_child(array) == "++--++"
        assert registration.valid and (array == 7).all()
    assert in_child(array) == "++++++"
    with ucx_md.register(array, inherit="yes"):
        assert in_child(array) == "++++++"


def test_a_child_that_reads_them_is_killed(rig):
    array = filled(2)

    def read():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        array.sum()

    with rig.register(array, inherit=False):
        in_fork(read, status=-signal.SIGSEGV)


def test_overlapping_registrations_each_keep_their_own_pages_out(rig):
    array = filled(6)
    low = rig.register(array[: 3 * PAGE], inherit=False)
    with rig.register(array), rig.register(array[2 * PAGE : 5 * PAGE], inherit=False):
        assert in_child(array) == "-----+"
        del low
        assert in_child(array) == "++---+"


def test_members_that_touch_are_joined_and_gaps_are_inherited(rig):
    array = filled(8)
    parts = [array[100 : 2 * PAGE], array[:100], array[3 * PAGE : 4 * PAGE], array[:0]]
    with rig.register_many(parts, inherit=False):
        assert in_child(array) == "--+-++++"
    rows = array.reshape(2, -1)
    for view, expected in (rows[:, : 2 * PAGE], "+" * 8), (rows.T[::-1], "-" * 8):
        with rig.register(view, inherit=False):
            assert in_child(array) == expected


@pytest.mark.parametrize("flags", [mmap.MAP_PRIVATE, mmap.MAP_SHARED])
def test_a_files_pages_are_left_out_too(rig, tmp_path, flags):
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(3 * PAGE)
        array = np.frombuffer(mmap.mmap(file.fileno(), 0, flags), "uint8")
    array[:] = 7
    with rig.register(array[PAGE:], inherit=False):
        assert in_child(array) == "+--"
    assert in_child(array) == "+++"


def test_pinned_pages_are_not_copied(rig):
    def anonymous_bytes():
        with open("/proc/self/smaps_rollup") as text:
            return next(int(x.split()[1]) for x in text if x.startswith("Anonymous:")) * 1024

    def check():
        assert anonymous_bytes() < in_parent - 48 * MIB
        # The most that the child has ever had, which would show a copy that was dropped again.
        with open("/proc/self/status") as text:
            peak = next(int(x.split()[1]) for x in text if x.startswith("VmHWM:")) * 1024
        assert peak < resident - 48 * MIB

    array = filled(64 * MIB // PAGE)
    with rig.register(array, inherit=False), open("/proc/self/statm") as statm:
        in_parent, resident = anonymous_bytes(), int(statm.read().split()[1]) * PAGE
        in_fork(check)


def test_the_next_owner_of_the_address_is_inherited(rig):
    need_watcher()
    pages = Pages(2)
    with rig.register(pages.span(), inherit=False):
        pages.replace()
        ctypes.memset(pages.address, 7, pages.length)
        # This fork runs no Python hook, so only the watcher can have told of the change.
        if not (pid := ctypes.PyDLL(None).fork()):
            os._exit(ctypes.string_at(pages.address, 1)[0])
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        assert pages_in_child(pages.address, 2) == "++"


def test_memory_that_its_owner_gave_up_is_inherited(rig):
    array = np.full(4 * PAGE, 7, "uint8")
    with rig.register(array, inherit=False):
        assert core.withheld_ranges()
        array.resize(PAGE, refcheck=False)  # the rest goes back to the heap
        in_fork(lambda: [bytearray(PAGE) for _ in range(1000)])
        assert not core.withheld_ranges()


def test_with_no_domain_only_an_owner_vouches_for_the_pages():
    array = filled(2)
    for buffer, expected in (array, "--"), (host(address_of(array), array.nbytes), "++"):
        with ucx_md.register(buffer, domains=(), inherit=False):
            assert in_child(array) == expected


def test_a_child_never_gives_withheld_pages_to_its_heap(rig):
    held = [rig.register(np.full(8 * PAGE, 7, "uint8"), inherit=False)]

    def reuse():
        held.pop().close()
        assert all(each.all() for each in [np.ones(8 * PAGE, "uint8") for _ in range(100)])
        in_fork(lambda: None)

    in_fork(reuse)
    held.pop().close()


def test_the_mapping_stays_whole_and_another_librarys_mark_stays(rig):
    pages = Pages(4)
    ctypes.memset(pages.address, 7, pages.length)
    with rig.register(pages.span(1, 3), inherit=False):
        assert pages_in_child(pages.address, 4) == "+--+"
        assert (pages.address, pages.at(4), "rw-p") in mappings()
        libc("madvise", pages.at(1), PAGE, mmap.MADV_DONTFORK)
        assert pages_in_child(pages.address, 4) == "+--+"

    if not (pid := ctypes.PyDLL(None).fork()):
        os._exit(ctypes.CDLL(None).msync(ctypes.c_void_p(pages.at(1)), PAGE, 1) & 1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1  # nothing is mapped there


def test_more_ranges_than_the_kernel_has_mappings_for_leave_the_child_working(rig):
    with open("/proc/sys/vm/max_map_count") as limit:
        count = int(limit.read()) // 2 + 100
    if count > 40_000:
        pytest.skip("vm.max_map_count is too high to reach quickly")
    rows = np.frombuffer(anonymous(2 * count * PAGE), "uint8").reshape(-1, PAGE)
    with ucx_md.register_many(list(rows[::2]), domains=(), inherit=False):
        assert count // 4 < len(core.withheld_ranges()) < count
        in_fork(lambda: [mmap.mmap(-1, PAGE) for _ in range(100)])


def test_a_bad_value_or_an_interrupt_leaves_nothing(rig):
    array = filled(2)
    with pytest.raises(ucx_md.InvalidParamError, match="inherit='maybe'"):
        rig.register(array, inherit="maybe")
    assert not rig.domain.pins
    rig.touch(array)
    for point in range(1000):
        if not interrupt_at(point, lambda: rig.register(array, inherit=False).close()).reached:
            break
        assert not core.withholding()
    assert point > 5


def _warnings_of_forks():
    def fork():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if not (pid := os.fork()):
                os._exit(0)
        os.waitpid(pid, 0)
        return [(str(x.message), x.filename) for x in caught if x.category is ucx_md.UsageWarning]

    locking = Fake()
    locking._md_host_pin = "mlock"
    one, other, seen = Fake(cached=False), Fake(cached=False), []
    private = np.frombuffer(anonymous(300 * MIB), "uint8")
    small, shared = private[: 256 * MIB], mmap.mmap(-1, 300 * MIB)
    for buffer, options in [
        (small, {"domains": [one, other]}),
        (shared, {"domains": one}),
        (private, {"domains": one, "inherit": False}),
        (ucx_md.alloc(300 * MIB, domains=(), inherit=False), {"domains": one}),
        (private, {"domains": locking}),
        (private, {"domains": [one, other]}),
        (private, {"domains": one}),
    ]:
        with ucx_md.register(buffer, **options):
            seen.append(fork())
    return seen


def test_a_fork_that_copies_many_pins_warns_once():
    *harmless, first, second = in_subprocess(_warnings_of_forks).value
    assert harmless == [[]] * 5 and not second
    ((message, filename),) = first
    assert "copies 300 MiB" in message and filename == __file__
    assert all(way in message for way in ("inherit=False", "shared=True", "spawn"))
