"""The base class's handles: of several pins, too large, or interrupted. And its own names."""

import gc
import itertools
import random
import sys

import pytest

import ucx_md
from support.fake_domain import Fake
from support.interrupts import storm
from support.pages import PAGE, Pages
from support.processes import in_subprocess
from ucx_md import MdFlag


class Advised(Fake):
    def __init__(self, **attributes):
        flags = MdFlag.REG | MdFlag.ALLOC | MdFlag.ADVISE
        super().__init__(flags=flags, alloc_mem_types=["host"], **attributes)
        self.pages, self.advice = Pages(6), []

    def allocate(self, length, mem_type, device, alignment):
        return ucx_md.Region(self.pages.address, length, None)

    def free(self, handle):
        pass

    def advise(self, handle, span):
        self.advice.append((handle.start, span.address, span.address + span.length, handle.end))

    def pack(self, handle, span):
        return b"<%d>" % handle.start


@pytest.fixture(params=["over max_reg", "around another pin"])
def split(request):
    """A domain, and a handle of three pins of two pages each."""
    if request.param == "over max_reg":
        domain = Advised(max_reg=2 * PAGE)
        memh = domain.mem_alloc(6 * PAGE)
        yield domain, memh
        domain.mem_free(memh)
    else:
        domain = Advised(exclusive=True, cached=False)
        with ucx_md.register(domain.pages.span(2, 4), domains=[domain]):
            memh = domain.mem_reg(domain.pages.address, 6 * PAGE)
        yield domain, memh
        domain.mem_dereg(memh)
    assert not domain.live


def test_advice_goes_to_each_pin_for_its_own_part(split):
    domain, memh = split
    at = domain.pages.at
    domain.mem_advise(memh, at(3) + 1, 2 * PAGE)
    assert domain.advice == [(at(2), at(3) + 1, at(4), at(4)), (at(4), at(4), at(5) + 1, at(6))]


def test_a_key_is_packed_by_the_pin_that_holds_its_range(split):
    domain, memh = split
    for first in 0, 2, 4:
        assert b"<%d>" % domain.pages.at(first) in domain.mkey_pack(
            memh, domain.pages.at(first + 1), PAGE
        )
    with pytest.raises(ucx_md.InvalidParamError, match=f"3 pins.*first holds {2 * PAGE}"):
        domain.mkey_pack(memh)


def test_a_plugin_may_use_any_private_name_without_the_prefix():
    names = "closed close check require part allocate configure defines family lacks attr"
    assert not [
        name
        for name in dir(ucx_md.MemoryDomain)
        if name.startswith("_") and not name.startswith(("__", "_md_"))
    ]
    with Advised() as domain:
        for name in names.split():
            setattr(domain, f"_{name}", "mine")
        memh = domain.mem_alloc(PAGE)
        assert b"<%d>" % memh.address in domain.mkey_pack(memh)
        with pytest.raises(ucx_md.UnsupportedError, match="does not detect"):
            domain.mem_query(memh.address, 1)
        domain.mem_free(memh)
        with ucx_md.register(bytearray(8), domains=[domain]) as held:
            assert held.valid
    assert domain.shutdowns == 1 and not domain.live
    assert {getattr(domain, f"_{name}") for name in names.split()} == {"mine"}


def test_an_allocation_over_max_alloc_never_reaches_the_hook():
    domain = Advised(max_alloc=2 * PAGE)
    domain.mem_free(domain.mem_alloc(2 * PAGE))
    domain.allocate = None
    with pytest.raises(ucx_md.OutOfMemoryError, match="max_alloc") as caught:
        domain.mem_alloc(3 * PAGE)
    error = caught.value
    assert (error.limit, error.requested, error.total) == ("max_alloc", 3 * PAGE, 2 * PAGE)
    with pytest.raises(ucx_md.OutOfMemoryError) as caught:
        domain.mem_alloc(1 << 60)
    assert caught.value.limit in ("ram", "cgroup")


def test_more_than_a_gpu_has_is_the_gpus_limit():
    with pytest.raises(ucx_md.OutOfMemoryError) as caught:
        ucx_md.open_domain("cuda_ipc").mem_alloc(1 << 50, mem_type="cuda")
    assert caught.value.limit == "gpu"


class Counted(Advised):
    """No signal handler can run between its changes to `taken` and its returns."""

    def __init__(self):
        super().__init__()
        self.taken, self.count = {}, itertools.count()

    def allocate(self, length, mem_type, device, alignment):
        region = ucx_md.Region(self.pages.address, length, next(self.count))
        self.taken[region.handle] = True
        return region

    def unpack(self, data, span):
        handle = next(self.count)
        self.taken[handle] = True
        return handle

    def free(self, handle):
        del self.taken[handle]

    release = free


def interrupt_allocations_and_keys():
    domain, faults = Counted(), []

    def work():
        memh = domain.mem_alloc(PAGE)
        domain.rkey_release(domain.rkey_unpack(domain.mkey_pack(memh)))
        domain.mem_free(memh)

    work()
    sys.unraisablehook = lambda report: faults.append(report.exc_type)
    storm(work, random.Random(1), 3000, 2e-4)
    gc.collect()
    domain.close()
    assert not domain.taken and not domain.live and domain.shutdowns == 1
    assert set(faults) <= {KeyboardInterrupt}


def test_interrupts_drop_no_allocation_and_no_key():
    in_subprocess(interrupt_allocations_and_keys)
