"""`ucx_md.testing` itself: it passes a domain unlike any built-in one, and fails faulty ones."""

import ctypes
import itertools
import mmap
import re
import subprocess
import sys

import pytest

import ucx_md
import ucx_md.testing
from support.plugins import install
from ucx_md import MdFlag, MemoryType


class Accelerator(ucx_md.MemoryDomain):
    """A memory type from outside, with advice, and a `max_reg` that splits most requests."""

    name = "accelerator"
    _ids = itertools.count(1)

    def __init__(self):
        self._allocations = {}

    def describe(self):
        rocm = {MemoryType.ROCM}
        return ucx_md.MdAttr(
            flags=MdFlag.REG | MdFlag.ALLOC | MdFlag.ADVISE | MdFlag.MEMTYPE_COPY,
            reg_mem_types=rocm,
            alloc_mem_types=rocm,
            cache_mem_types=rocm,
            detect_mem_types=rocm,
            access_mem_types=rocm | {MemoryType.HOST},
            reg_alignment=512,
            max_reg=2 * mmap.PAGESIZE,
            max_alloc=1 << 20,
        )

    def pin(self, span, access):
        assert span.length <= self.attr.max_reg
        return object()

    def unpin(self, handle):
        pass

    def advise(self, handle, span):
        assert self.identify(span.address, span.length)

    def allocate(self, length, mem_type, device, alignment):
        pages = mmap.mmap(-1, length)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._allocations[address] = pages, next(self._ids)
        return ucx_md.Region(address, length, address)

    def free(self, handle):
        del self._allocations[handle]

    def _find(self, address):
        for base, (pages, number) in list(self._allocations.items()):
            if base <= address < base + len(pages):
                return base, len(pages), number
        return None

    def identify(self, address, length):
        found = self._find(address)
        return found and ucx_md.MemInfo(
            address=address,
            length=length,
            mem_type=MemoryType.ROCM,
            device=0,
            base_address=found[0],
            alloc_length=found[1],
        )

    def buffer_id(self, address):
        found = self._find(address)
        return found and found[2]

    def copy(self, dst, src):
        ctypes.memmove(dst.address, src.address, src.length)


class TestAccelerator(ucx_md.testing.DomainTests):
    domains = ("accelerator",)

    def open_domain(self, name):
        return Accelerator()


FAULTY = """
import ctypes, os, ucx_md, ucx_md.testing

class Uncounted(ucx_md.MemoryDomain):
    # As with a bare munlock, one unpin drops pages that another pin still needs.
    name = "uncounted"

    def __init__(self):
        self.pages = set()

    def describe(self):
        flags = ucx_md.MdFlag.REG | ucx_md.MdFlag.ADVISE
        return ucx_md.MdAttr(flags=flags, reg_mem_types={"host"}, reg_alignment=4096)

    def pin(self, span, access):
        pages = set(range(span.address, span.address + span.length, 4096))
        self.pages |= pages
        return pages

    def unpin(self, handle):
        self.pages -= handle

class TestUncounted(ucx_md.testing.DomainTests):
    domains = ("uncounted",)

    def open_domain(self, name):
        return Uncounted()

    def read_back(self, domain, registration):
        assert all(region.handle <= domain.pages for region in registration.regions(domain))
        return super().read_back(domain, registration)

class Careless(ucx_md.MemoryDomain):
    name = "careless"

    def describe(self):
        flags = ucx_md.MdFlag.REG | ucx_md.MdFlag.NEED_RKEY
        return ucx_md.MdAttr(flags=flags, reg_mem_types={"host"}, rkey_packed_size=4)

    def pin(self, span, access):
        os.dup(0)
        return span

    def pin_many(self, requests):
        return [span for span, _ in reversed(requests)]

    def unpin(self, handle):
        pass

    def pack(self, handle, span):
        return bytes(5)

    def unpack(self, data, span):
        return data

    def shutdown(self):
        raise RuntimeError("cannot shut down")

class TestCareless(ucx_md.testing.DomainTests):
    domains = ("careless",)

    def open_domain(self, name):
        return Careless()

    def read_back(self, domain, registration):
        (region,) = registration.regions(domain)
        return ctypes.string_at(region.handle.address, registration.length)

class Crashing(ucx_md.MemoryDomain):
    def __init__(self):
        misspelt

class Absent(ucx_md.MemoryDomain):
    def __init__(self):
        raise ucx_md.NoDeviceError("no such hardware")

class TestInstalled(ucx_md.testing.DomainTests):
    domains = ("crashing", "unloadable", "absent")
"""
ENTRY_POINTS = (
    "crashing = test_faulty:Crashing",
    "unloadable = no_such_module:Domain",
    "absent = test_faulty:Absent",
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    install(folder, "test_faulty", FAULTY, *ENTRY_POINTS)
    cases = (
        "attributes or (Uncounted and (identical or half_overlapping)) "
        "or (Careless and (batch or descriptor or rkey_compare))"
    )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "--tb=no", "-k", cases],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return re.findall(r"(?m)^\S+::(\S+ [A-Z]+)", result.stdout)


@pytest.mark.parametrize(
    "outcome",
    [
        r"attributes.*uncounted.* FAILED",
        r"half_overlapping.* FAILED",
        r"identical.* SKIPPED",
        r"batch.* FAILED",
        r"descriptor.* FAILED",
        r"rkey_compare\[.* FAILED",
        r"attributes.*careless.* ERROR",
        r"attributes.*crashing.* ERROR",
        r"attributes.*unloadable.* ERROR",
        r"attributes.*absent.* SKIPPED",
    ],
)
def test_a_faulty_domain_fails_the_cases_that_it_breaks(outcomes, outcome):
    assert any(re.search(outcome, each) for each in outcomes), outcomes
