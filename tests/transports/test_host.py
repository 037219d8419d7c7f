"""The `host` domain, checked against what the kernel says is locked."""

import errno
import itertools
import mmap
import os
import random
import resource

import pytest

import ucx_md
from support.interrupts import interrupt_at
from support.pages import PAGE, Pages, anonymous, libc
from support.processes import in_fork, in_subprocess
from support.threads import in_threads
from support.watcher import need_watcher
from ucx_md_host import _locks

pytestmark = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="AddressSanitizer makes mlock do nothing"
)


def locked(pages: Pages) -> set[int]:
    def is_locked(page):
        try:
            libc("msync", pages.at(page), PAGE, 2)  # MS_INVALIDATE
        except OSError as error:
            return error.errno == errno.EBUSY
        return False

    return set(filter(is_locked, range(pages.count)))


def lock(pages, first=0, end=None):
    # A context of its own, so that the counting is the domain's and not the cache's.
    return ucx_md.Context(domains="host").register(pages.span(first, end))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4), 2)))
def test_a_page_is_locked_while_any_registration_covers_it(order):
    pages, parts = Pages(8), [(0, 4), (0, 4), (1, 2), (3, 7)]
    held = {index: lock(pages, *part) for index, part in enumerate(parts)}
    for index in dict.fromkeys([*order, *range(4)]):
        held.pop(index).close()
        assert locked(pages) == {page for each in held for page in range(*parts[each])}


def test_two_buffers_in_one_page():
    pages = Pages(1)
    with ucx_md.Context(domains="host").register(ucx_md.Span(pages.address, 8)):
        ucx_md.Context(domains="host").register(ucx_md.Span(pages.address + 64, 8)).close()
        assert locked(pages) == {0}
    assert not locked(pages)


def test_the_counts_hold_under_threads():
    pages = Pages(16)

    def work(index):
        choose = random.Random(index).sample
        for _ in range(200):
            first, end = sorted(choose(range(17), 2))
            with lock(pages, first, end):
                assert locked(pages) >= set(range(first, end))

    in_threads(4, work)
    assert not locked(pages)


def test_the_programs_own_lock_is_left_alone():
    pages = Pages(6)
    libc("mlock", pages.at(2), 2 * PAGE)
    with lock(pages):
        assert locked(pages) == set(range(6))
    assert locked(pages) == {2, 3}


def test_the_rest_is_unlocked_after_a_partial_unmap():
    pages = Pages(6)
    with lock(pages):
        pages.unmap(2, 3)
    ucx_md.flush()
    assert not locked(pages)


def test_replaced_pages_are_locked_again():
    pages = Pages(2)
    with lock(pages):
        pages.replace()
        with lock(pages):
            assert locked(pages) == {0, 1}


def test_nothing_stays_locked_unless_asked_for():
    need_watcher()
    memory, pages = anonymous(PAGE), Pages(1)
    ucx_md.register(memory, domains="host").close()
    memory.madvise(mmap.MADV_DONTNEED)  # which a lock would refuse
    with ucx_md.open_domain("host", keep_idle=True) as domain:
        ucx_md.register(pages.span(), domains=domain).close()
        assert locked(pages) == {0}
    assert not locked(pages)


def test_a_range_that_cannot_be_locked_leaves_no_lock():
    pages = Pages(4)
    pages.protect(3, 4, 0)
    with pytest.raises(ucx_md.DriverError, match="inaccessible"):
        lock(pages, 2, 4)
    pages.unmap(1, 2)
    with pytest.raises(ucx_md.InvalidParamError, match="not all of them are mapped"):
        lock(pages, 0, 3)
    assert not locked(pages)


@pytest.mark.parametrize("call", ["msync", "munlock"])
def test_a_finalizer_can_lock_in_the_middle_of_a_change(monkeypatch, call):
    pages, inner, real = Pages(6), [], _locks._call

    def interrupted(function, *arguments):
        if function == call and not inner:
            inner.append(None)
            inner.append(lock(pages, 2, 6))
        return real(function, *arguments)

    monkeypatch.setattr(_locks, "_call", interrupted)
    lock(pages, 0, 4).close()
    assert locked(pages) == {2, 3, 4, 5}
    inner.pop().close()
    assert not locked(pages)


def test_a_forked_child_counts_from_nothing():
    pages = Pages(2)

    def child():
        with lock(pages):
            assert locked(pages) == {0, 1}
        assert not locked(pages)

    with lock(pages):
        in_fork(child)
        assert locked(pages) == {0, 1}


def exceed_the_limit():
    pages, idle = Pages(32), Pages(12)
    keeping = ucx_md.open_domain("host", keep_idle=True)
    lock(pages, 0, 1).close()  # imports what is needed, while the files can be read
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (16 * PAGE, 16 * PAGE))
    if not os.getuid():
        os.setuid(65534)
    ucx_md.register(idle.span(), domains=keeping).close()
    with lock(pages, 0, 8), pytest.raises(ucx_md.OutOfMemoryError) as caught:
        lock(pages, 8, 32)
    error = caught.value
    assert (error.limit, error.requested, error.available) == ("memlock", 24 * PAGE, 8 * PAGE)
    assert all(word in str(error) for word in ("ulimit -l", "Docker", "Kubernetes")), error
    assert not locked(pages) and not locked(idle)


def test_the_locked_memory_limit_evicts_and_then_says_how_to_raise_it():
    in_subprocess(exceed_the_limit)


def test_an_interrupted_pin_leaves_nothing_locked_while_its_traceback_lives():
    pages, errors = Pages(2), []

    def cycle():
        try:
            domain.unpin(domain.pin(pages.span(), ucx_md.Access.READ))
        except KeyboardInterrupt as error:
            errors.append(error)

    def in_pin(frame, event):
        return frame.f_code.co_name == "pin" or "acquire" in frame.f_code.co_name

    with ucx_md.open_domain("host") as domain:
        for point in itertools.count():
            if not interrupt_at(point, cycle, in_pin).reached:
                break
            assert not locked(pages), point
    assert len(errors) >= 3
