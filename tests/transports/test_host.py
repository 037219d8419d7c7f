"""The `host` domain, checked against what the kernel says is locked."""

import errno
import itertools
import mmap
import os
import pathlib
import random
import resource

import pytest

import ucx_md
from support.descriptors import only_free
from support.interrupts import interrupt_at
from support.pages import PAGE, Pages, anonymous, libc
from support.processes import in_fork, in_subprocess
from support.threads import in_threads
from support.watcher import need_watcher
from ucx_md_host import _intervals, _kernel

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


def test_close_has_unlocked_its_pages_whatever_other_threads_do():
    def work(_):
        pages = Pages(4)
        for _ in range(300):
            lock(pages).close()
            assert not locked(pages)

    in_threads(4, work)


@pytest.fixture(params=["PROCMAP_QUERY", "older kernel"])
def either_kernel(request, monkeypatch):
    if request.param == "older kernel":
        monkeypatch.setattr(_kernel, "query_mappings", lambda start, end: None)


@pytest.mark.parametrize("count", [24, 200])
def test_random_locks_among_the_programs_own(either_kernel, count):
    pages, choose, held = Pages(count), random.Random(count), []
    theirs = {*range(3, 9), 11, *range(count - 7, count - 2)}
    for page in theirs:
        libc("mlock", pages.at(page), PAGE)
    for step in range(200):
        if held and (step > 150 or choose.random() < 0.5):
            held.pop(choose.randrange(len(held)))[1].close()
        elif step <= 150:
            part = sorted(choose.sample(range(count + 1), 2))
            held.append((range(*part), lock(pages, *part)))
        assert locked(pages) == theirs.union(*(part for part, _ in held))


def test_the_programs_own_lock_is_found_and_kept_with_no_descriptor_free():
    pages = Pages(200)
    lock(pages).close()
    libc("mlock", pages.at(7), PAGE)
    context = ucx_md.Context(domains="host")
    with only_free(0):
        with context.register(pages.span(0, 200)):
            assert locked(pages) == set(range(200))
        assert locked(pages) == {7}


def test_a_longer_prefix_locks_only_what_is_new_or_replaced(monkeypatch):
    pages, calls, real = Pages(200), [], _kernel.call
    if _kernel.query_mappings(pages.address, pages.at(1)) is None:
        pytest.skip("needs Linux 6.11")
    monkeypatch.setattr(_kernel, "call", lambda *given: calls.append(given) or real(*given))
    with lock(pages, 0, 150), lock(pages, 0, 160):
        assert calls[-1] == ("mlock", pages.at(150), pages.at(160))
        libc("munlock", pages.at(100), PAGE)
        with lock(pages, 0, 170):
            assert locked(pages) == set(range(170))


def test_the_tree_of_locks_stays_shallow():
    def depth(tree):
        return 1 + max(depth(tree[1]), depth(tree[2])) if tree else 0

    tree = None
    for end in range(1, 4096):
        tree = _intervals.add(tree, _intervals.new(0, end))
    assert depth(tree) < 50
    assert list(_intervals.gaps(tree, 7, 5000)) == [(4095, 5000)]


def run_out_of_mappings():
    limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
    pages, filler = Pages(3), Pages(limit + 2)
    lock(pages, 1, 2).close()  # starts the threads, which need mappings too
    with pytest.raises(OSError, match="allocate memory"):
        for page in range(1, limit, 2):
            filler.protect(page, page + 1, 0)
    with pytest.raises(ucx_md.OutOfMemoryError, match=r"vm\.max_map_count") as caught:
        lock(pages, 1, 2)
    assert caught.value.limit == "mappings" and not locked(pages)
    filler.unmap(0, limit)


def test_too_many_mappings_are_named_as_the_cause():
    if int(pathlib.Path("/proc/sys/vm/max_map_count").read_text()) > 1 << 20:
        pytest.skip("vm.max_map_count is too large to reach")
    in_subprocess(run_out_of_mappings)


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


@pytest.mark.parametrize("call", ["has_locked_page", "munlock_holding_gil"])
def test_a_finalizer_can_lock_in_the_middle_of_a_change(monkeypatch, call):
    pages, inner, real = Pages(6), [], getattr(_kernel, call)

    def interrupted(*arguments):
        if not inner:
            inner.append(None)
            inner.append(lock(pages, 2, 6))
        return real(*arguments)

    monkeypatch.setattr(_kernel, call, interrupted)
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
