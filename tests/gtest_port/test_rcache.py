"""UCX's test_rcache.cc, on a fake backend and on every domain that caches host memory.

Left out, as they test UCX's own machinery: create_fail, unmap_dereg_with_lock, hits_slow and
enum_pfn. Where this cache differs on purpose, the case says so.
"""

import itertools
import mmap
from pathlib import Path

import pytest

import ucx_md
from support.fake_domain import READ, WRITE, Fake, Rig
from support.pages import PAGE, Pages, anonymous, host, mappings
from support.threads import in_threads
from support.waiting import eventually
from support.watcher import need_watcher

MIB = (1 << 20) // PAGE


def check_rights(pin):
    """Refuse, as a driver would, pages that lack the rights."""
    needed = {letter for letter, right in (("r", READ), ("w", WRITE)) if right in pin.access}
    for start, end, rights in mappings():
        if start < pin.end and pin.start < end and not needed <= set(rights):
            raise ucx_md.DriverError(f"{pin} covers pages that are {rights}")


def make_rig(**options):
    need_watcher()
    return Rig(Fake(reg_alignment=16), **options)


class Backed(Fake):
    """Passes each pin on to a real domain."""

    def __init__(self, real):
        super().__init__(reg_alignment=real.attr.reg_alignment)
        self._real, self._handles = real, {}

    def pin(self, span, access):
        handle = self._real.pin(span, access)
        pin = super().pin(span, access)
        self._handles[pin] = handle
        return pin

    def unpin(self, handle):
        self._real.unpin(self._handles.pop(handle))
        super().unpin(handle)


MERGING = [
    each.name
    for each in ucx_md.domains()
    if each.available and "host" in each.attr.cache_mem_types and not each.attr.exclusive
]


@pytest.fixture(params=["fake", *MERGING])
def rig(request):
    need_watcher()
    if request.param == "fake":
        with make_rig() as rig:
            yield rig
    else:
        with ucx_md.open_domain(request.param) as real, Rig(Backed(real)) as rig:
            yield rig


@pytest.fixture
def strict():
    with make_rig() as rig:
        rig.domain.on_pin = check_rights
        yield rig


def covers(pin, pages, first, end):
    return (pin.start, pin.end) == (pages.at(first), pages.at(end))


class TestRcacheBasic:
    def test_create_destroy(self):
        with Rig() as rig:
            assert rig.stats() == ucx_md.Stats(0, 0, 0, 0, 0, 0)


class TestRcache:
    def test_basic(self, rig):
        def work(_):
            pages = Pages(MIB)
            assert covers(rig.touch(pages.span()), pages, 0, MIB)

        in_threads(10, work)

    def test_get_unmapped(self, rig):
        def work(_):
            pages = Pages(MIB)
            before = rig.touch(pages.span())
            pages.replace()
            assert rig.touch(pages.span()) != before

        in_threads(6, work)

    def test_put_and_invalidate(self, rig):
        # There is no call that invalidates a region: losing a page that nobody holds does it.
        pages = Pages(2)
        for count in range(1, 100):
            pin = rig.touch(pages.span())
            held = [rig.register(pages.span(0, 1)) for _ in range(count)]
            assert {rig.pin_of(each) for each in held} == {pin}
            for index, each in enumerate(held):
                if index % 2 == 0:
                    pages.replace(1, 2)
                assert rig.touch(pages.span(0, 1)) != pin
                assert pin.number in rig.domain.live
                each.close()
            assert pin.number not in rig.domain.live

    def test_merge(self, rig):
        def work(_):
            pages = Pages(288)
            with rig.register(pages.span(0, 64)) as one, rig.register(pages.span(192)) as two:
                assert rig.touch(pages.span(0, 64)) == rig.pin_of(one)
                with rig.register(pages.span(32, 224)) as bridge:
                    merged = rig.pin_of(bridge)
                    assert merged not in (rig.pin_of(one), rig.pin_of(two))
                    assert rig.touch(pages.span(0, 64)) == merged

        in_threads(6, work)

    def test_merge_aligned(self):
        # Alignment belongs to a domain here, not to a call.
        need_watcher()
        pages = Pages(16, alignment=16 * PAGE)
        with Rig(Fake(reg_alignment=8 * PAGE)) as rig:
            parts = [pages.span(0, 4), pages.span(5, 9), pages.span(9, 13)]
            held = [rig.register(part) for part in parts]
            merged = rig.touch(pages.span(3, 13))
            assert covers(merged, pages, 0, 16)
            assert {rig.touch(part) for part in parts} == {merged}
            held.clear()

    def test_merge_inv(self, rig):
        def work(_):
            pages = Pages(20)
            first = rig.touch(pages.span(0, 10))
            assert rig.touch(pages.span(5, 20)) != first

        in_threads(6, work)

    def test_release_inuse(self, rig):
        # UCX keeps a held region pinned after its memory is freed. Here it turns stale and goes.
        def work(_):
            pages = Pages(MIB)
            with rig.register(pages.span()) as held:
                pin = rig.pin_of(held)
                pages.replace()
                assert rig.touch(pages.span()) != pin
                assert not held.valid
                assert eventually(lambda: pin.number not in rig.domain.live)

        in_threads(6, work)

    def test_merge_with_unwritable(self, strict):
        def work(_):
            pages = Pages(18)
            with strict.register(pages.span(0, 10), access=READ) as old:
                pages.protect(8, 18, mmap.PROT_WRITE)
                pin = strict.touch(pages.span(8, 18), access=WRITE)
                assert covers(pin, pages, 8, 18) and pin.access == WRITE
                assert old.valid

        in_threads(6, work)

    def test_merge_merge_unwritable(self, strict):
        def work(_):
            pages = Pages(18)
            with strict.register(pages.span(0, 10)):
                pages.protect(8, 18, mmap.PROT_READ)
                pin = strict.touch(pages.span(8, 18), access=READ)
                assert covers(pin, pages, 8, 18) and pin.access == READ

        in_threads(6, work)

    def test_merge_expand_prot(self, strict):
        def work(_):
            pages = Pages(18)
            with strict.register(pages.span(0, 10), access=READ):
                pin = strict.touch(pages.span(8, 18), access=WRITE)
                assert WRITE in pin.access and pin.end == pages.at(18)
                assert pin.start == pages.at(8) or READ in pin.access

        in_threads(6, work)

    def test_merge_invalid_prot(self, strict):
        def work(_):
            pages = Pages(18)
            strict.touch(pages.span(0, 10))
            pages.protect(0, 1, mmap.PROT_READ)
            assert covers(strict.touch(pages.span(8, 18)), pages, 8, 18)

        in_threads(6, work)

    def test_shared_region(self, rig):
        pages = Pages(3 * 64)

        def work(index):
            for turn in range(index, index + 100):
                span = pages.span(0, 128) if turn % 2 else pages.span(64, 192)
                pin = rig.touch(span)
                assert pin.start <= span.address and span.address + span.length <= pin.end

        in_threads(6, work)


class TestRcacheNoRegister:
    def test_register_failure(self, strict):
        def work(_):
            pages = Pages(MIB)
            pages.protect(0, MIB, mmap.PROT_READ)
            with pytest.raises(ucx_md.DriverError) as caught:
                strict.register(pages.span())
            assert caught.value.status == "UCS_ERR_IO_ERROR"

        in_threads(10, work)
        assert not strict.domain.pins and strict.stats().regions == 0

    def test_merge_invalid_prot_slow(self, strict):
        # UCX loses the old region in the failed merge. Here a failure changes nothing.
        def work(_):
            pages = Pages(18)
            old = strict.touch(pages.span(0, 10))
            pages.protect(0, 10, mmap.PROT_READ)
            with pytest.raises(ucx_md.DriverError):
                strict.register(pages.span(8, 18), access=WRITE)
            assert old.number in strict.domain.live

        in_threads(5, work)


class TestRcacheWithLimit:
    @pytest.fixture
    def rig(self):
        with make_rig(max_regions=2, max_bytes=1000) as rig:
            yield rig

    def test_by_count(self, rig):
        pages = Pages(3)
        spans = [host(pages.at(index), 32) for index in range(3)]
        pins = [rig.touch(span) for span in spans]
        assert rig.stats().regions == 2
        assert [rig.touch(span) for span in spans[1:]] == pins[1:]
        assert rig.touch(spans[0]) != pins[0]
        assert rig.stats().regions == 2

    def test_by_size(self, rig):
        pages = Pages(2)
        for index in range(2):
            rig.touch(host(pages.at(index), 600))
            assert rig.stats().regions == 1

    def test_by_size_inuse(self, rig):
        pages = Pages(2)
        with rig.register(host(pages.at(0), 600)):
            rig.touch(host(pages.at(1), 600))
            assert rig.stats().regions == 2


class TestRcacheStats:
    def test_basic(self, rig):
        pages = Pages(1)
        with rig.register(pages.span()), rig.register(pages.span()):
            pass
        assert rig.stats() == ucx_md.Stats(1, 1, 0, 0, 1, PAGE)
        assert len(rig.domain.pins) == len(rig.domain.live) == 1

    def test_unmap_dereg(self, rig):
        pages = Pages(256)
        rig.touch(pages.span())
        pages.unmap()
        assert rig.stats() == ucx_md.Stats(0, 1, 0, 1, 0, 0)
        assert eventually(lambda: not rig.domain.live)

    def test_merge(self, rig):
        pages = Pages(3)
        rig.touch(pages.span(0, 2))
        rig.touch(pages.span(1, 3))
        assert rig.stats() == ucx_md.Stats(0, 2, 0, 0, 1, 3 * PAGE)


class TestRcacheInvQGrowth:
    def test_inv_q_bounded_with_interval_tree(self, strict):
        def resident():
            return int(Path("/proc/self/statm").read_text().split()[1]) * PAGE

        memory = anonymous(2 * PAGE)
        first = memoryview(memory)[:PAGE]
        kept, before = strict.touch(first), resident()
        for _ in itertools.repeat(None, 40_000):  # which allocates no integers
            memory.madvise(mmap.MADV_DONTNEED, PAGE, PAGE)
        assert resident() - before < 512 << 10
        assert strict.touch(first) == kept
