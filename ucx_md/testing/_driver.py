"""Check that a domain's hooks reach its driver, and that what they return is true."""

import gc
import itertools
from collections.abc import Callable

import pytest

import ucx_md
from ucx_md import MdFlag, MemoryDomain, MemoryType, Span
from ucx_md.testing._base import Base, may_need_no_pin, page_of, reg_types, require
from ucx_md.testing._buffers import Memory, handles, part

_PLACES = pytest.mark.parametrize("place", ["host", "device"])


def _with_retries(check: Callable[..., None], *args: object) -> None:
    """Run a check of the driver's count, and fail only if it fails three times.

    The count may be that of the whole process, where an earlier test's garbage can be released
    at any moment. A driver may also keep something from its first call.
    """
    for _ in range(2):
        try:
            return check(*args)
        except AssertionError:
            gc.collect()
    return check(*args)


class DriverCases(Base):
    def _counter(self, domain: MemoryDomain, claim: str) -> Callable[[], int]:
        """Return a function that gives the driver's count, or skip and name the unchecked claim."""

        def count() -> int:
            number = self.live_handles(domain)
            if number is None:
                pytest.skip(f"unverified: that {domain.name} {claim}; override live_handles")
            return number

        count()  # skip now, while the case holds nothing that would be reported as a leak
        return count

    def _pinnable(
        self, domain: MemoryDomain, memory: Memory, place: str, count: Callable[[], int]
    ) -> list[Span]:
        """Return three pages of each type in `place` whose pins the driver must count."""
        types = [t for t in reg_types(domain, memory) if (t == "host") == (place == "host")]
        if not types:
            pytest.skip(f"no {place} memory here that {domain.name} can register")
        spans = []
        for mem_type in types:
            span = memory.allocate(3 * page_of(domain), mem_type)
            before = count()
            with ucx_md.Context(domains=[domain], cache=False) as context, context.register(span):
                if count() > before or not may_need_no_pin(domain, mem_type):
                    spans.append(span)
        if not spans:
            pytest.skip(
                f"unverified: the pins of {' and '.join(types)} memory in {domain.name}, which "
                "its driver does not count; without NEED_MEMH, device memory may need none"
            )
        return spans

    @_PLACES
    @pytest.mark.parametrize("size", [1, 2], ids=["single", "batch"])
    def test_the_driver_holds_a_pin_until_it_is_released(
        self, domain: MemoryDomain, memory: Memory, place: str, size: int
    ) -> None:
        count = self._counter(domain, "pins and unpins in its driver")

        def check(mem_type: MemoryType) -> None:
            # Each attempt takes new memory, because a pin that was leaked may hide a second one.
            page = page_of(domain)
            spans = [_pages(memory.allocate(3 * page, mem_type), page, 0, 1) for _ in range(size)]
            before = count()
            with ucx_md.Context(domains=[domain]) as context, context.register_many(spans):
                held = count()
            assert held > before, f"pinning {mem_type} memory took nothing from the driver"
            assert count() == before, f"the driver still holds a pin of {mem_type} memory"

        for span in self._pinnable(domain, memory, place, count):
            _with_retries(check, span.mem_type)

    @_PLACES
    def test_the_driver_keeps_a_pin_when_an_overlapping_one_goes(
        self, domain: MemoryDomain, memory: Memory, place: str
    ) -> None:
        count = self._counter(domain, "keeps overlapping pins apart")
        page = page_of(domain)
        pages = min(2, domain.attr.max_reg // page)

        def check(kept: Span, other: Span) -> None:
            memh = domain.mem_reg(kept.address, kept.length)
            alone = count()
            domain.mem_dereg(domain.mem_reg(other.address, other.length))
            left = count()
            domain.mem_dereg(memh)
            assert left >= alone, "releasing one pin took away part of another"

        for whole in self._pinnable(domain, memory, place, count):
            if not pages:
                pytest.skip(f"{domain.name} pins less than a page at a time")
            for first in (0, 1):
                _with_retries(
                    check, _pages(whole, page, 0, pages), _pages(whole, page, first, pages)
                )

    def test_the_driver_holds_an_allocation_until_it_is_freed(self, domain: MemoryDomain) -> None:
        require(domain, MdFlag.ALLOC)
        count = self._counter(domain, "frees what it allocates")

        def check(mem_type: MemoryType) -> None:
            before, page = count(), page_of(domain)
            # `mem_alloc` would also pin the memory, and the pin would be counted.
            memh = domain._md_allocate(min(page, domain.attr.max_alloc), mem_type, None, page)
            held = count()
            domain.mem_free(memh)
            assert held > before, f"allocating {mem_type} memory took nothing from the driver"
            assert count() == before, f"the driver still holds the {mem_type} memory that was freed"

        for mem_type in sorted(domain.attr.alloc_mem_types):
            _with_retries(check, mem_type)

    def test_the_driver_holds_a_mapping_until_its_key_is_released(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        require(domain, MdFlag.RKEY_PTR)
        count, counted = self._counter(domain, "unmaps what it unpacks"), []

        def check(key: bytes) -> None:
            before, rkey = count(), domain.rkey_unpack(key)
            domain.rkey_ptr(rkey)
            counted.append(count() > before)
            domain.rkey_release(rkey)
            assert count() == before, "the driver still holds the mapping of a released key"

        for memh, _, release in handles(domain, memory, page_of(domain)):
            _with_retries(check, domain.mkey_pack(memh))
            release(memh)
        if not any(counted):
            pytest.skip(
                f"unverified: that {domain.name} unmaps what it unpacks; live_handles did not "
                "rise for a key of this process's own"
            )

    def test_allocations_are_aligned_and_apart(self, domain: MemoryDomain) -> None:
        require(domain, MdFlag.ALLOC)
        page = page_of(domain)
        length = min(2 * page, domain.attr.max_alloc)
        for mem_type in sorted(domain.attr.alloc_mem_types):
            made = [domain._md_allocate(length, mem_type, None, page) for _ in range(4)]
            ranges = sorted((memh.address, memh.length) for memh in made)
            for memh in made:
                domain.mem_free(memh)
            assert all(address % page == 0 and size >= length for address, size in ranges)
            for (address, size), (following, _) in itertools.pairwise(ranges):
                assert address + size <= following, "two live allocations overlap"

    def test_each_allocation_has_a_new_buffer_id(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        if not domain._md_defines("buffer_id"):
            pytest.skip(f"{domain.name} gives no buffer ids")
        ids = []
        for mem_type in memory.types(domain.attr.detect_mem_types, "detect"):
            for _ in range(4):
                span = memory.allocate(page_of(domain), mem_type)
                base = domain.mem_query(span.address, span.length).base_address
                number = domain.buffer_id(base)
                assert domain.buffer_id(base) == number
                memory.free(span)
                # Memory that is still detected went back to a pool, and may keep its id.
                if number is not None and domain.identify(base, 1) is None:
                    ids.append(number)
        if not ids:
            pytest.skip(
                f"unverified: the buffer ids of {domain.name}, as no memory with one was freed"
            )
        assert len(set(ids)) == len(ids), "an id was given to two allocations"


def _pages(whole: Span, page: int, first: int, count: int) -> Span:
    return part(whole, first * page, count * page)
