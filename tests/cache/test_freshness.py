"""Never stale, shown with real bytes: an io_uring fixed buffer keeps its pages after an unmap.

The controls blind the watcher from outside, to show that these tests can fail.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
from collections import Counter

import pytest

import ucx_md
from support import guest, isolated
from support.pages import MAP_FIXED_NOREPLACE, PAGE, Pages, anonymous, libc, map_at
from support.paths import ROOT, TESTS
from support.processes import in_subprocess
from support.threads import in_threads
from support.watcher import meddler, meddling, need_watcher
from ucx_md._cache import watcher
from ucx_md._cli import host_checks

sys.path.append(str(ROOT / "examples" / "ucx_md_uring"))
from ucx_md_uring import UringDomain


@pytest.fixture(autouse=True)
def _need_uring():
    try:
        UringDomain(slots=1).close()
    except ucx_md.NoDeviceError as error:
        pytest.skip(str(error))


def pinned_word(context, domain, buffer, offset=0) -> int:
    """Register, and read eight bytes from the pages that the kernel holds."""
    with context.register(buffer, domains=domain) as registration:
        (region,) = registration.regions(domain)
        return int.from_bytes(domain.read(region, registration.address + offset, 8), "little")


class Snapshots(ucx_md.MemoryDomain):
    """Stands in for io_uring, whose tables of buffers need Linux 5.19. A pin keeps its bytes."""

    name = "snapshots"

    def describe(self):
        host = frozenset({ucx_md.MemoryType.HOST})
        return ucx_md.MdAttr(flags=ucx_md.MdFlag.REG, reg_mem_types=host, cache_mem_types=host)

    def pin(self, span, access):
        return ctypes.string_at(span.address, span.length)

    def unpin(self, handle):
        pass

    def read(self, region, address, length):
        return region.handle[address - region.address :][:length]


def churn(rounds: int, threads: int = 4, domain=None, read_word=pinned_word) -> Counter:
    """Free, reuse the address, register and read; count what happened."""
    domain, context = domain or UringDomain(slots=256), ucx_md.Context(max_regions=64)
    read = functools.partial(read_word, context, domain)
    last_user: dict[int, int] = {}

    def work(thread):
        seen = Counter()
        for turn in range(rounds // threads):
            word = 1 + turn * threads + thread
            with anonymous(2 * PAGE) as memory:
                memory[PAGE : PAGE + 8] = word.to_bytes(8, "little")
                address = ucx_md.query(memory).address
                seen["reused"] += address in last_user
                seen["taken over"] += last_user.get(address, thread) != thread
                last_user[address] = thread
                seen["stale"] += read(memory, PAGE) != word
                if turn % 8 == 0:
                    seen["stale"] += read(memory, PAGE) != word
                if turn % 32 == 0:
                    memory.madvise(mmap.MADV_DONTNEED)
                    seen["stale"] += read(memory, PAGE) != 0
        return seen

    with domain, context:
        seen = sum(in_threads(threads, work), Counter())
        seen["hits"], seen["invalidations"] = context.stats().hits, context.stats().invalidations
    return seen


def test_no_byte_is_stale_in_100000_rounds_on_four_threads():
    need_watcher()
    seen = churn(100_000)
    assert seen["stale"] == 0
    assert seen["reused"] > 50_000 and seen["taken over"] > 0
    assert seen["hits"] > 5_000 and seen["invalidations"] > 50_000


def churn_blind():
    assert watcher.mode()[0]
    meddling("drop_watches").value = 1
    assert churn(1000)["stale"] > 100


def test_the_same_rounds_read_stale_bytes_if_no_unmap_is_reported():
    need_watcher()
    in_subprocess(churn_blind, **meddler())


def churn_unwatched():
    seen = churn(2000)
    assert seen["reused"] > 1000 and seen["stale"] == seen["hits"] == 0


def test_without_the_watcher_nothing_is_stale_because_nothing_is_kept():
    in_subprocess(churn_unwatched, UCXMD_WATCHER="no")


def pinned_word_after_a_late_event(*arguments) -> int:
    """On Linux 5.10 the event of an earlier unmap may end a new registration, so try again."""
    for _ in range(3):
        with contextlib.suppress(ucx_md.StaleError):
            return pinned_word(*arguments)
    return pinned_word(*arguments)


def churn_on_linux_5_10():
    assert platform.release().startswith("5.10.")
    seen = churn(2400, domain=Snapshots(), read_word=pinned_word_after_a_late_event)
    print(seen)
    assert seen["reused"] > 1000 and seen["stale"] == seen["hits"] == 0
    (finding,) = host_checks.CHECKS["userfaultfd"]()
    assert finding.status == "warn" and "before Linux 5.15" in finding.detail
    # The events that such a kernel does send still end an open registration.
    memory = anonymous(PAGE)
    with ucx_md.register(memory, domains=Snapshots()) as registration:
        memory.madvise(mmap.MADV_DONTNEED)
        assert not registration.valid


@pytest.mark.timeout(700)
def test_no_byte_is_stale_on_linux_5_10_where_one_unmap_can_hide_another():
    if reason := guest.lacking(guest.LINUX_5_10):
        isolated.missing("guest", reason)
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    program = f"import runpy; runpy.run_path({__file__!r})['churn_on_linux_5_10']()"
    status, output = guest.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        variables={"PYTHONPATH": path},
        timeout=600,
        kernel=guest.LINUX_5_10,
    )
    print(output)
    assert status == 0, "the rounds failed in the guest; see their output"


def stale_rounds(replace, rounds=20) -> int:
    domain, context, pages = UringDomain(slots=64), ucx_md.Context(), Pages(1)
    word, stale = ctypes.c_uint64.from_address(pages.address), 0
    for turn in range(1, rounds + 1):
        pinned_word(context, domain, pages.span())
        assert context.stats().regions == 1
        finish = replace(pages)
        word.value = turn
        stale += pinned_word(context, domain, pages.span()) != turn
        finish()
        context.flush()
    return stale


def race_with_the_handler(delay):
    def replace(pages):
        pages.replace()  # returns when the event is read, which is before it is handled
        return lambda: None

    assert watcher.mode()[0]
    meddling("sleep_unhandled").value = delay
    assert stale_rounds(replace) == 0
    assert meddling("count").value >= 20


def test_an_event_that_is_read_but_not_yet_handled_holds_up_the_lookup():
    need_watcher()
    in_subprocess(race_with_the_handler, 5000, **meddler())


def race_with_the_unmap(delay, blind):
    def replace(pages):
        unmapper = threading.Thread(target=libc, args=("munmap", pages.address, PAGE))
        unmapper.start()
        while True:  # the address is free well before that call returns
            try:
                map_at(pages.address, PAGE, MAP_FIXED_NOREPLACE)
                return unmapper.join
            except FileExistsError:
                pass

    assert watcher.mode()[0]
    meddling("sleep_unread").value = delay
    meddling("hide_unmaps").value = blind
    assert bool(stale_rounds(replace, rounds=10)) == blind
    assert meddling("count").value >= 10


@pytest.mark.parametrize("delay", [8000, 60_000], ids=["waited out", "too late to wait for"])
def test_an_address_that_is_reused_before_its_event_is_read_misses(delay):
    need_watcher()
    in_subprocess(race_with_the_unmap, delay, False, **meddler())


def test_the_same_race_reads_stale_bytes_if_the_kernel_hides_the_unmap():
    need_watcher()
    in_subprocess(race_with_the_unmap, 60_000, True, **meddler())
