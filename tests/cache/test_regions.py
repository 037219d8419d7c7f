"""`regions` of a registration and of one member of a set, and remote rights that give no key."""

import ctypes
import warnings

import numpy as np
import pytest

import ucx_md
from support.driver import CHUNK
from support.fake_domain import READ, READ_WRITE, Fake, Rig
from support.pages import PAGE, Pages, address_of, anonymous
from support.watcher import need_watcher
from ucx_md import Access, InvalidParamError, MdFlag, Region, Span, StaleError
from ucx_md._native import core


def test_regions_are_the_public_class_by_any_spelling_of_the_domain():
    pages, domain = Pages(5), Fake(max_reg=2 * PAGE)
    short, domain.name = domain.name, f"{domain.name}:port"
    with Rig(domain) as rig, rig.register(pages.span()) as held:
        expected = tuple(Region(pin.start, pin.end - pin.start, pin) for pin in domain.pins)
        assert len(expected) == 3
        assert held.regions(domain) == held.regions(domain=domain.name) == expected
        assert held.regions(short) == expected
        for wrong in short[:-1], "", 3:
            with pytest.raises(InvalidParamError, match="not registered in"):
                held.regions(wrong)
        for call in held.regions, lambda: held.regions(name=short):
            with pytest.raises(TypeError, match="domain"):
                call()
    with pytest.raises(InvalidParamError, match="closed"):
        held.regions(domain)


def test_a_region_that_was_listed_before_is_not_listed_once_stale():
    need_watcher()
    pages = Pages(1)
    with Rig() as rig, rig.register(pages.span()) as held:
        (old,) = held.regions(rig.domain)
        pages.replace()
        with pytest.raises(StaleError):
            held.regions(rig.domain)
        assert rig.touch(pages.span()) != old.handle


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_member_gets_exactly_the_regions_that_cover_it(exclusive):
    pages = Pages(12)
    members = [pages.span(0, 1), pages.span(2, 7), pages.span(9, 10)]
    with Rig(Fake(exclusive=exclusive, max_reg=2 * PAGE)) as rig:
        with rig.register_many(members) as held:

            def covering(buffer):
                found = held.regions(rig.domain, buffer)
                return [(each.address - pages.address) // PAGE for each in found]

            assert [covering(each) for each in members] == [[0], [2, 4, 6], [9]]
            assert covering(pages.span(5, 7)) == [4, 6] and covering(b"") == []
            assert len(held.regions(rig.domain)) == 5
            for stranger in pages.span(1, 2), pages.span(0, 3), pages.span(9, 11):
                with pytest.raises(InvalidParamError, match="not among this set's buffers"):
                    covering(stranger)
        with pytest.raises(InvalidParamError, match="closed"):
            covering(members[0])


def test_a_member_gets_the_region_with_its_own_rights():
    memory = anonymous(4 * PAGE)
    readable = memoryview(memory).toreadonly()
    writable = (ctypes.c_char * PAGE).from_buffer(memory, PAGE)
    with Rig(Fake(cached=False)) as rig, rig.register_many([readable, writable]) as held:
        for member, access in (readable, READ), (writable, READ_WRITE):
            assert [each.access for each in held.regions(rig.domain, member)] == [access]


def test_a_member_whose_pages_were_replaced_has_no_regions():
    need_watcher()
    pages = Pages(3)
    with Rig() as rig, rig.register_many([pages.span(0, 1), pages.span(2, 3)]) as held:
        assert held.regions(rig.domain, pages.span(2, 3))
        pages.replace(2, 3)
        with pytest.raises(StaleError):
            held.regions(rig.domain, pages.span(2, 3))


def test_a_member_whose_owner_moved_has_no_regions():
    array = np.zeros(100)
    before = Span(address_of(array), array.nbytes, mem_type="host")
    with Rig() as rig, rig.register_many([array, anonymous(PAGE)]) as held:
        array.resize(1 << 20, refcheck=False)
        with pytest.raises(StaleError):
            held.regions(rig.domain, before)


def test_a_member_whose_gpu_memory_was_freed_has_no_regions(gpu):
    members = [Span(gpu.alloc(CHUNK), CHUNK, mem_type="cuda", device=0) for _ in range(2)]
    with Rig(Fake(types=["cuda"])) as rig, rig.register_many(members) as held:
        view = core.inspect(members[1])
        assert held.regions(rig.domain, view)[0].address == members[1].address
        gpu.free(members[1].address)
        with pytest.raises(StaleError):
            held.regions(rig.domain, view)


@pytest.mark.parametrize("many", [False, True])
def test_remote_rights_warn_unless_some_domain_gives_a_key(many):
    data, plain, keyed = anonymous(PAGE), Fake(), Fake(flags=MdFlag.REG | MdFlag.NEED_RKEY)

    def register(*domains, access=Access.REMOTE_READ):
        call, given = (ucx_md.register_many, [data]) if many else (ucx_md.register, data)
        call(given, domains=domains, access=access).close()

    with pytest.warns(ucx_md.UsageWarning, match=f"no effect in {plain.name}, host") as caught:
        register(plain, "host")
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        register(plain, keyed)
        with pytest.raises(ucx_md.UsageWarning):
            register(plain)
        assert not plain.live
        plain.mem_dereg(plain.mem_reg(address_of(data), PAGE, access=Access.REMOTE_READ))
        register(plain, access=READ)
    plain.close()


@pytest.mark.parametrize(
    ("entries", "name"), [([b"a", b"b", object()], "2"), ({"a": b"a", "bias": object()}, '"bias"')]
)
def test_register_many_names_the_entry_that_is_no_buffer(entries, name):
    with Rig() as rig, pytest.raises(TypeError, match=rf"\[{name}\].*object"):
        rig.register_many(entries)
