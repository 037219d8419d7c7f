"""The conformance suite on the installed plugin, and what is special to io_uring."""

import contextlib
import mmap
import re
import resource
from pathlib import Path

import pytest
import ucx_md
import ucx_md.testing

from ucx_md_uring import UringDomain


class TestUring(ucx_md.testing.DomainTests):
    domains = ("uring",)

    def live_handles(self, domain: ucx_md.MemoryDomain) -> int:
        # The kernel lists each ring's table as "slot: 0xaddress/length". Depending on its version,
        # an empty slot is "<none>", or has a length below a page.
        lengths = []
        for info in Path("/proc/self/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):
                table = info.read_text().partition("UserBufs:")[2]
                lengths += re.findall(r"(?m)^ *\d+: 0x\w+/(\d+)$", table)
        return sum(int(length) >= mmap.PAGESIZE for length in lengths)

    def read_back(self, domain: ucx_md.MemoryDomain, registration: ucx_md.Registration) -> bytes:
        assert isinstance(domain, UringDomain)
        (region,) = registration.regions(domain)
        return domain.read(region, registration.address, registration.length)

    def test_the_kernel_keeps_the_pages_that_it_pinned(self, domain: UringDomain) -> None:
        pages = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        pages[:3] = b"old"
        span = ucx_md.Span(ucx_md.query(pages).address, len(pages))
        # The hook itself, because the core would notice the loss and drop the pin.
        slot = domain.pin(span, ucx_md.Access.READ)
        region = ucx_md.Region(span.address, span.length, slot)
        pages.madvise(mmap.MADV_DONTNEED)
        pages[:3] = b"new"
        assert domain.read(region, region.address, 3) == b"old"
        with pytest.raises(ucx_md.InvalidParamError, match="outside"):
            domain.read(region, region.address + 1, mmap.PAGESIZE)
        domain.unpin(slot)

    def test_read_only_memory_is_refused(self, domain: UringDomain) -> None:
        pages = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ)
        with pytest.raises(ucx_md.UnsupportedError, match="only writable memory"):
            ucx_md.register(pages, domains=[domain])

    @pytest.mark.usefixtures("domain")
    def test_a_full_table_makes_room_from_idle_regions_only(self) -> None:
        first, second = (mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) for _ in range(2))
        with UringDomain(slots=1) as domain, ucx_md.Context(domains=[domain]) as context:
            with context.register(first), pytest.raises(ucx_md.OutOfMemoryError, match="1 slots"):
                context.register(second)
            context.register(second).close()

    def test_the_locked_memory_limit_is_named(self, domain: UringDomain) -> None:
        pages = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE)
        before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (mmap.PAGESIZE, before[1]))
        try:
            ucx_md.register(pages, domains=[domain]).close()
        except ucx_md.OutOfMemoryError as error:
            assert (error.limit, error.requested) == ("memlock", len(pages))
        else:
            pytest.skip("CAP_IPC_LOCK lifts the limit")
        finally:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
