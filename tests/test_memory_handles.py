"""A handle from `mem_reg` or `mem_alloc` that is made of several pins."""

import pytest

import ucx_md
from support import PAGE, Fake, Pages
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
