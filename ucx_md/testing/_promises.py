"""Check the promises of `register` on one domain."""

import contextlib
import gc
import itertools
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucx_md
from ucx_md import Access, Context, MdAttr, MdFlag, MemoryDomain, MemoryType, Registration, Span
from ucx_md.testing._base import (
    Base,
    fill,
    in_child,
    page_of,
    reads_back,
    reg_types,
    require,
    rounds,
)
from ucx_md.testing._buffers import Memory, part, span_of
from ucx_md.testing._ledger import Ledger

# Offsets and lengths, in eighths of a page.
_LAYOUTS = {
    "identical": [(8, 16), (8, 16)],
    "nested": [(0, 32), (8, 16), (11, 2)],
    "half_overlapping": [(0, 16), (8, 16), (15, 17)],
    "same_page": [(9, 1), (10, 1), (13, 2)],
}


def _filled(domain: MemoryDomain, memory: Memory, pages: int) -> Iterator[Span]:
    """Yield some pages of random bytes, in each type of memory that the domain registers."""
    for mem_type in reg_types(domain, memory):
        span = memory.allocate(pages * page_of(domain), mem_type)
        fill(domain, span)
        yield span


class _Refusing(MemoryDomain):
    name = "refusing"

    def describe(self) -> MdAttr:
        return MdAttr(flags=MdFlag.REG, reg_mem_types=frozenset(MemoryType))

    def pin(self, span: Span, access: Access) -> object:
        raise ucx_md.DriverError("this domain refuses everything")


class Promises(Base):
    @pytest.fixture(name="context", params=["cache", "no_cache"])
    def _context(self, request: pytest.FixtureRequest, domain: MemoryDomain) -> Iterator[Context]:
        with Context(domains=[domain], cache=request.param == "cache") as context:
            yield context

    def _check(self, domain: MemoryDomain, ledger: Ledger, registration: Registration) -> None:
        """Check that every byte is under a live pin, and reads the same through the domain."""
        assert registration.valid
        span = span_of(registration, registration.mem_type)
        covered = span.address
        for region in registration.regions(domain):
            assert region.address <= covered < region.address + region.length
            assert ledger.is_pinned(region.handle)
            covered = region.address + region.length
        assert covered >= span.address + span.length
        self._check_bytes(domain, registration)

    def test_the_attributes_agree_with_the_hooks(self, domain: MemoryDomain) -> None:
        attr = domain.attr
        claims = {
            ("pin", "unpin"): MdFlag.REG in attr.flags,
            ("allocate", "free"): MdFlag.ALLOC in attr.flags,
            ("pack", "unpack"): MdFlag.NEED_RKEY in attr.flags,
            ("pack", "unpack", "pointer"): MdFlag.RKEY_PTR in attr.flags,
            ("advise",): MdFlag.ADVISE in attr.flags,
            ("copy",): MdFlag.MEMTYPE_COPY in attr.flags,
            ("identify",): bool(attr.detect_mem_types),
            ("export_dmabuf",): bool(attr.dmabuf_mem_types),
        }
        needed = {hook for hooks, claimed in claims.items() if claimed for hook in hooks}
        assert not {hook for hook in needed if not domain._md_defines(hook)}, "hooks are missing"
        assert (MdFlag.REG in attr.flags) == bool(attr.reg_mem_types)
        assert (MdFlag.ALLOC in attr.flags) == bool(attr.alloc_mem_types and attr.max_alloc)

    @pytest.mark.parametrize("layout", _LAYOUTS)
    @reads_back
    def test_overlaps_close_in_any_order(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context, layout: str
    ) -> None:
        eighth = page_of(domain) // 8
        for mem_type in reg_types(domain, memory):
            whole = memory.allocate(32 * eighth, mem_type)
            parts = [part(whole, offset * eighth, n * eighth) for offset, n in _LAYOUTS[layout]]
            orders = itertools.permutations(range(len(parts)))
            for spans, order in itertools.product((parts, parts[::-1]), orders):
                with contextlib.ExitStack() as stack:
                    opened = [stack.enter_context(context.register(span)) for span in spans]
                    for closed, index in enumerate(order):
                        fill(domain, whole)
                        for each in order[closed:]:
                            self._check(domain, ledger, opened[each])
                        opened[index].close()
                        assert not opened[index].valid
                context.flush()
                assert not ledger.live

    @reads_back
    def test_only_the_aligned_request_is_pinned(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        alignment, page = domain.attr.reg_alignment, page_of(domain)
        for whole in _filled(domain, memory, 4):
            for offset, length in ((page, page), (page + 16, 1), (2 * page - 16, 32)):
                span = part(whole, offset, length)
                ledger.spans.clear()
                with context.register(span) as registration:
                    assert (registration.address, registration.length) == (span.address, length)
                    self._check(domain, ledger, registration)
                start, size = ucx_md.align_ptr_range(span.address, length, alignment)
                assert min(each.address for each in ledger.spans) == start
                assert sum(each.length for each in ledger.spans) == size
                context.flush()

    def test_mem_reg_refuses_what_is_not_aligned(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        alignment = domain.attr.reg_alignment
        if alignment == 1:
            pytest.skip(f"{domain.name} needs no alignment")
        span = memory.allocate(2 * alignment, reg_types(domain, memory)[0])
        for address, length in ((span.address + 1, alignment), (span.address, alignment + 1)):
            with pytest.raises(ucx_md.InvalidParamError, match=str(alignment)):
                domain.mem_reg(address, length)

    def test_another_type_is_refused(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.REG)
        others = {MemoryType.HOST, MemoryType.CUDA} - domain.attr.reg_mem_types
        for mem_type in memory.types(others, "refuse"):
            with pytest.raises(ucx_md.UnsupportedError, match=mem_type):
                ucx_md.register(memory.allocate(1, mem_type), domains=[domain])

    def test_several_domains_are_all_or_nothing(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        for mem_type in reg_types(domain, memory):
            span = memory.allocate(page_of(domain), mem_type)
            for domains in itertools.permutations([domain, _Refusing()]):
                with pytest.raises(ucx_md.DriverError, match="refuses everything"):
                    context.register(span, domains=list(domains))
                context.flush()
                assert not ledger.live

    @reads_back
    def test_a_view_of_an_open_registration_costs_no_pin(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        for whole in _filled(domain, memory, 4):
            with context.register(whole):
                ledger.spans.clear()
                with context.register(part(whole, page_of(domain) + 3, 100)) as view:
                    self._check(domain, ledger, view)
                assert not ledger.spans

    @reads_back
    def test_a_batch_gives_each_buffer_its_own_pin(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        page = page_of(domain)
        for whole in _filled(domain, memory, 9):
            spans = [part(whole, index * page + 5, page - 9) for index in (4, 0, 8)]
            with context.register_many(spans):
                ledger.spans.clear()
                for span in spans:
                    with context.register(span) as registration:
                        self._check(domain, ledger, registration)
                assert not ledger.spans
            context.flush()
            assert not ledger.live

    def test_closing_gives_back_every_descriptor(
        self, domain: MemoryDomain, domain_name: str, memory: Memory
    ) -> None:
        types = reg_types(domain, memory) if MdFlag.REG in domain.attr.flags else []
        spans = [memory.allocate(page_of(domain), mem_type) for mem_type in types]

        def open_after(cycles: int) -> int:
            for _ in range(cycles):
                with self.open_domain(domain_name) as fresh:
                    ucx_md.register_many(spans, domains=[fresh]).close()
            return len(os.listdir("/proc/self/fd"))

        # Count after one cycle, because libraries open some descriptors once and keep them.
        before = open_after(1)
        if open_after(4) >= before + 4:
            gc.collect()
            assert open_after(0) < before + 4

    @reads_back
    def test_a_reused_address_is_pinned_afresh(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        for mem_type in reg_types(domain, memory):
            for _ in range(5):
                span = memory.allocate(2 * page_of(domain), mem_type)
                fill(domain, span)
                ledger.spans.clear()
                with context.register(span) as registration:
                    self._check(domain, ledger, registration)
                assert ledger.spans
                memory.free(span)

    @reads_back
    def test_a_forked_child_leaves_the_parent_alone(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        def child() -> None:
            pinned = len(ledger.live)
            assert not registration.valid
            registration.close()
            assert len(ledger.live) == pinned
            # A domain may refuse to work in a child, but must not spoil its parent's pins.
            if MemoryType.HOST in domain.attr.reg_mem_types:
                with contextlib.suppress(ucx_md.Error):
                    ucx_md.register(memory.allocate(page_of(domain)), domains=[domain]).close()
            domain.close()

        for mem_type in reg_types(domain, memory):
            span = memory.allocate(page_of(domain), mem_type)
            with context.register(span) as registration:
                in_child(child)
                fill(domain, span)
                self._check(domain, ledger, registration)

    @reads_back
    def test_threads_register_at_once(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory, context: Context
    ) -> None:
        def work(whole: Span, seed: int) -> None:
            ranges = random.Random(seed)
            for _ in rounds(50, 0.5):
                offset = ranges.randrange(whole.length)
                span = part(whole, offset, ranges.randint(1, whole.length - offset))
                with context.register(span) as registration:
                    self._check(domain, ledger, registration)
                if not ranges.randrange(4):
                    context.flush()

        for whole in _filled(domain, memory, 8):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(work, [whole] * 4, range(4)))

    @reads_back
    def test_open_registrations_outlive_the_domain(
        self, domain: MemoryDomain, ledger: Ledger, memory: Memory
    ) -> None:
        spans = list(_filled(domain, memory, 1))
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(ucx_md.register(s, domains=[domain])) for s in spans]
            domain.close()
            domain.close()
            with pytest.raises(ucx_md.InvalidParamError, match="closed"):
                ucx_md.register(spans[0], domains=[domain])
            for registration in opened:
                self._check(domain, ledger, registration)
        assert not ledger.live
