"""`register` on host memory: what it takes, what it pins, and how long things live."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

import ucx_md
from support.fake_domain import READ, READ_WRITE, WRITE, Fake, Rig
from support.pages import PAGE, Pages, address_of, anonymous, host
from support.processes import in_subprocess
from support.waiting import eventually
from support.watcher import need_watcher
from ucx_md import Access, InvalidParamError, MdFlag, Span, StaleError, UnsupportedError


@pytest.fixture
def rig():
    with Rig(Fake(reg_alignment=1, cached=False)) as rig:
        yield rig


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class OnlyDlpack:
    def __init__(self, data):
        self.__dlpack__ = data.__dlpack__
        self.__dlpack_device__ = data.__dlpack_device__


DATA = bytes(range(48))
BYTES = np.frombuffer(DATA, np.uint8)


def mapped():
    memory = anonymous(len(DATA))
    memory[:] = DATA
    return memory


KINDS = {
    "bytes": (lambda: DATA, False),
    "bytearray": (lambda: bytearray(DATA), True),
    "mmap": (mapped, True),
    "memoryview": (lambda: memoryview(bytearray(DATA)).cast("I"), True),
    "read-only memoryview": (lambda: memoryview(bytearray(DATA)).toreadonly(), False),
    "array": (lambda: array.array("d", DATA), True),
    "ctypes": (lambda: (ctypes.c_int * 12).from_buffer_copy(DATA), True),
    "numpy": (BYTES.copy, True),
    "read-only numpy": (lambda: BYTES, False),
    "fortran order": (lambda: BYTES.copy().reshape(6, 8).T, True),
    "six dimensions": (lambda: BYTES.copy().reshape(1, 2, 2, 2, 2, 3), True),
    "datetime": (lambda: BYTES.copy().view("M8[s]"), True),
    "structured": (lambda: BYTES.copy().view([("a", "f8"), ("b", "i4")]), True),
    "dlpack": (lambda: OnlyDlpack(BYTES.copy()), True),
    "read-only dlpack": (lambda: OnlyDlpack(BYTES), False),
}


@pytest.mark.parametrize(("make", "writable"), KINDS.values(), ids=KINDS)
def test_each_kind_of_buffer_is_pinned_where_its_bytes_are(rig, make, writable):
    with rig.register(make()) as held:
        pin = rig.pin_of(held)
        assert ctypes.string_at(pin.start, pin.end - pin.start) == held.read(0, 48) == DATA
        assert (held.address, held.length) == (pin.start, 48)
        assert (held.mem_type, held.device, held.domains) == ("host", None, (rig.domain.name,))
        assert pin.access == (READ_WRITE if writable else READ)
        assert held.valid
    assert not held.valid and not rig.domain.live


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool", "complex64"])
def test_torch_tensors_of_any_dtype(rig, torch, dtype):
    tensor = torch.zeros(64, dtype=getattr(torch, dtype))[8:]
    with rig.register(tensor) as held:
        assert (held.address, held.length) == (tensor.data_ptr(), tensor.nbytes)


def test_a_torch_parameter_keeps_its_old_storage_alive(rig, torch):
    parameter = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    with rig.register(parameter) as held:
        parameter.data = torch.zeros(4, dtype=torch.bfloat16)
        assert held.valid and held.read(0, 2) == b"\x80\x3f"


def test_tensors_without_plain_bytes_are_refused(rig, torch):
    complex_ = torch.ones(4, dtype=torch.complex64)
    for tensor in torch.ones(4, device="meta"), torch.eye(2).to_sparse(), complex_.conj():
        with pytest.raises(UnsupportedError):
            rig.register(tensor)


def register_jax():
    import jax.numpy as jnp

    with Rig() as rig:
        for dtype in jnp.float32, jnp.bfloat16:
            data = jnp.arange(100, dtype=dtype)
            with rig.register(data) as held:
                assert held.read(0, held.length) == np.asarray(data).tobytes()
                assert rig.pin_of(held).access == READ


def test_jax_arrays_are_read_only():
    pytest.importorskip("jaxlib")
    in_subprocess(register_jax, JAX_PLATFORMS="cpu")  # once started, JAX warns at every fork


@pytest.mark.parametrize(
    ("cut", "first", "length"),
    [
        (lambda a: a[10:50:7], 10, 36),
        (lambda a: a[49:9:-1], 10, 40),
        (lambda a: a.reshape(10, 10)[2:5, 3:6], 23, 23),
        (lambda a: np.broadcast_to(a[5:8], (1000, 3)), 5, 3),
        (lambda a: a[7:8].reshape(()), 7, 1),
    ],
)
def test_a_strided_view_runs_from_its_lowest_byte_to_its_highest(rig, cut, first, length):
    base = np.zeros(100, np.uint8)
    pin = rig.touch(cut(base))
    assert (pin.start - base.ctypes.data, pin.end - pin.start) == (first, length)


@pytest.mark.parametrize("empty", [b"", bytearray(), np.zeros((3, 0)), Span(0, 0)], ids=repr)
def test_an_empty_buffer_reaches_no_domain(rig, empty):
    with rig.register(empty) as held:
        assert held.valid and held.length == 0 and held.regions(rig.domain) == ()
        assert held.read(0, 0) == b""
    assert not rig.domain.pins


@pytest.mark.parametrize("thing", [None, 7, "text", [1], np.array([{}]), np.ndarray], ids=repr)
def test_what_is_no_buffer_is_a_type_error(rig, thing):
    with pytest.raises(TypeError):
        rig.register(thing)


@pytest.mark.parametrize(
    "options",
    [{"access": 3}, {"access": Access(0)}, {"extent": "all"}, {"domains": "no"}, {"domains": [4]}],
    ids=repr,
)
def test_a_bad_option_is_named(rig, options):
    with pytest.raises(InvalidParamError, match=next(iter(options))):
        rig.register(bytearray(8), **options)


def test_a_view_of_memory_that_is_gone_is_refused(rig):
    base = np.zeros(1 << 20, np.uint8)
    view = base[1000:]
    base.resize(1, refcheck=False)
    with pytest.raises(StaleError):
        rig.register(view)
    memory = anonymous(PAGE)
    memory.close()
    with pytest.raises(InvalidParamError, match="closed"):
        rig.register(memory)


def test_the_domain_gets_an_aligned_range_and_the_caller_its_own():
    pages = Pages(4)
    with Rig() as rig, rig.register(host(pages.at(1) - 1, 2)) as held:
        assert (held.address, held.length) == (pages.at(1) - 1, 2)
        assert rig.domain.ranges(pages) == [(0, 2)]


def test_a_range_that_overflows_when_aligned_is_refused():
    with Rig() as rig, pytest.raises(InvalidParamError, match="overflow"):
        rig.register(host(2**64 - 100, 10))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("extent", ["auto", "owner", "exact"])
def test_extents(exclusive, extent):
    base = np.zeros(1000, np.uint8)
    with Rig(Fake(exclusive=exclusive, reg_alignment=1)) as rig:
        pin = rig.touch(base[100:][:50], extent=extent)
    whole = extent == "owner" or (extent == "auto" and exclusive)
    expected = (0, 1000) if whole else (100, 150)
    assert (pin.start - base.ctypes.data, pin.end - base.ctypes.data) == expected


def test_a_huge_base_is_pinned_only_when_asked_for():
    base = np.frombuffer(mmap.mmap(-1, (1 << 30) + PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ), "u1")
    with Rig(Fake(exclusive=True)) as rig:
        with pytest.raises(InvalidParamError, match=r'"owner".*"exact"'):
            rig.register(base[:PAGE])
        with rig.register(base[: 600 << 20]) as held:
            assert rig.touch(base[:PAGE]) == rig.pin_of(held)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("exclusive", [False, True])
def test_overlapping_registrations_stay_pinned_until_their_own_close(exclusive, order):
    pages, parts = Pages(8), [(2, 4), (0, 6), (5, 8)]
    with Rig(Fake(exclusive=exclusive, cached=False)) as rig:
        held = {index: rig.register(pages.span(*part)) for index, part in enumerate(parts)}
        for index in order:
            pinned = {page for part in rig.domain.ranges(pages) for page in range(*part)}
            assert all(pinned >= set(range(*parts[each])) for each in held)
            held.pop(index).close()


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_range_over_max_reg_is_split(exclusive):
    pages = Pages(5)
    with Rig(Fake(exclusive=exclusive, max_reg=2 * PAGE + 1)) as rig:
        held = rig.register(pages.span())
        assert [each.length // PAGE for each in held.regions(rig.domain)] == [2, 2, 1]
        held.close()


def test_a_read_only_region_never_serves_a_write(rig):
    data = bytearray(64)
    with rig.register(data, access=READ) as reader, rig.register(data) as writer:
        assert rig.pin_of(reader).access == READ and WRITE in rig.pin_of(writer).access
        with pytest.raises(InvalidParamError, match="read-only"):
            reader.write(0, b"x")


@pytest.mark.filterwarnings("ignore:remote rights have no effect")
@pytest.mark.parametrize("access", [WRITE, Access.REMOTE_WRITE, Access.REMOTE_ATOMIC])
def test_a_read_only_buffer_gets_no_right_to_write(rig, access):
    assert WRITE in rig.touch(bytearray(8), access=access).access
    with pytest.raises(InvalidParamError, match="read-only"):
        rig.register(DATA, access=access)


def test_an_exclusive_pin_takes_the_right_to_write_if_the_pages_allow_it():
    pages = Pages(2)
    pages.protect(1, 2, mmap.PROT_READ)
    with Rig(Fake(exclusive=True)) as rig:
        with rig.register(pages.span(0, 1), access=READ) as reader:
            assert rig.touch(pages.span(0, 1)) == rig.pin_of(reader)
        with rig.register(pages.span(1), access=READ), pytest.raises(UnsupportedError):
            rig.register(pages.span(1))


@pytest.mark.filterwarnings("ignore:remote rights have no effect")
def test_remote_rights_end_with_their_registration():
    data = anonymous(PAGE)
    with Rig() as rig:
        with rig.register(data, access=Access.REMOTE_READ) as held:
            pin = rig.pin_of(held)
            assert pin not in (rig.touch(data, access=Access.REMOTE_READ), rig.touch(data))
        assert pin.number not in rig.domain.live


def test_remote_rights_are_cached_if_the_domain_allows_it():
    need_watcher()
    data, domain = anonymous(PAGE), Fake()
    domain.cache_remote = True
    with Rig(domain) as rig:
        pin = rig.touch(data, access=Access.REMOTE_READ)
        assert rig.touch(data, access=Access.REMOTE_READ) == pin
        assert rig.touch(data, access=Access.REMOTE_WRITE) != pin


def test_several_domains_are_all_or_nothing(rig):
    data, full = bytearray(8), Fake(capacity=0)
    for bad, error in (full, ucx_md.OutOfMemoryError), (Fake(flags=MdFlag(0)), UnsupportedError):
        with pytest.raises(error):
            rig.register(data, domains=[rig.domain, bad])
        assert rig.domain.pins and not rig.domain.live
    data.append(0)  # no export is left behind


def test_a_domain_for_another_memory_type_says_so(rig):
    with pytest.raises(UnsupportedError, match="the memory is host, not cuda"):
        rig.register(bytearray(8), domains=Fake(types=["cuda"]))


def test_read_and_write_are_checked(rig):
    data = bytearray(8)
    with rig.register(data) as held:
        held.write(2, np.array([1, 2], np.uint8))
        assert data == held.read(0, 8) == bytes([0, 0, 1, 2, 0, 0, 0, 0])
        for offset, size in (7, 2), (9, 0), (-1, 1):
            with pytest.raises(InvalidParamError):
                held.read(offset, size)
            with pytest.raises(InvalidParamError):
                held.write(offset, bytes(size))
        with pytest.raises(InvalidParamError, match="contiguous"):
            held.write(0, BYTES[:4:2])
    with pytest.raises(InvalidParamError, match="closed"):
        held.read(0, 1)


@pytest.mark.parametrize("wrap", [lambda a: a[1:], lambda a: Span(address_of(a), 8, owner=a)])
def test_an_open_registration_keeps_its_buffer_alive_and_an_idle_region_does_not(wrap):
    data = np.zeros(100)
    alive = weakref.ref(data)
    with Rig() as rig:
        held = rig.register(wrap(data))
        del data
        assert alive() is not None
        held.close()
        held.close()
        assert alive() is None


def test_an_open_registration_stops_a_resize_but_not_the_release_of_a_memoryview(rig):
    data = bytearray(8)
    with memoryview(data) as view:
        held = rig.register(view)
    with held, pytest.raises(BufferError):
        data.extend(bytes(1000))


def test_a_collected_registration_is_released_even_from_a_cycle(rig):
    class Data(bytearray):
        pass

    rig.register(bytearray(8))
    data = Data(8)
    data.held = rig.register(data)
    del data
    gc.collect()
    assert len(rig.domain.pins) == 2 and not rig.domain.live


@pytest.mark.parametrize("size", [1000, 64 << 20], ids=["on the heap", "unmapped"])
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_storage_that_is_freed_is_unpinned_with_no_further_call(torch, size, exclusive):
    tensor = torch.empty(size, dtype=torch.uint8)
    with Rig(Fake(exclusive=exclusive)) as rig, rig.register(tensor) as held:
        tensor.untyped_storage().resize_(0)
        assert eventually(lambda: not rig.domain.live)
        assert not held.valid and rig.stats().invalidations == 1
        for use in lambda: held.read(0, 1), lambda: rig.register(tensor):
            with pytest.raises(StaleError):
                use()


def test_an_array_that_is_resized_by_force_turns_stale(rig):
    data = np.zeros(100)
    with rig.register(data) as held:
        data.resize(1 << 20, refcheck=False)
        assert not held.valid and not rig.domain.live


@pytest.mark.parametrize("closing", ["context", "domain"])
def test_closing_refuses_new_calls_and_leaves_open_registrations_pinned(closing):
    pages = Pages(4)
    with Rig() as rig:
        rig.touch(pages.span(0, 1))
        with rig.register(pages.span(2, 3)) as held:
            getattr(rig, closing).close()
            assert held.valid and rig.domain.ranges(pages) == [(2, 3)]
            assert not rig.domain.shutdowns
            with pytest.raises(InvalidParamError, match="closed"):
                rig.register(pages.span())
        assert not rig.domain.live and rig.domain.shutdowns == (closing == "domain")


def test_a_collected_context_releases_its_idle_regions():
    data, domain = anonymous(PAGE), Fake()
    ucx_md.Context(domains=domain).register(data).close()
    assert domain.pins and not domain.live


def test_regions_lists_what_is_open_and_what_is_idle():
    need_watcher()
    pages = Pages(4)
    with Rig() as rig, rig.register(pages.span(2), access=READ):
        rig.touch(pages.span(0, 1))
        listed = [(each.address, each.access, each.idle) for each in rig.context.regions()]
        assert listed == [(pages.at(0), READ_WRITE, True), (pages.at(2), READ, False)]
        rig.context.flush()
        assert rig.stats() == ucx_md.Stats(0, 2, 1, 0, 1, 2 * PAGE)


def test_without_the_cache_only_open_regions_are_shared():
    data = anonymous(PAGE)
    with Rig(cache=False) as rig:
        with rig.register(data) as held:
            assert rig.touch(data) == rig.pin_of(held)
        assert not rig.domain.live


def test_limits_refuse_nothing_and_evict_the_longest_idle():
    need_watcher()
    pages = Pages(16)
    with Rig(max_regions=2, max_bytes=4 * PAGE) as rig:
        for first in 0, 2, 0, 4:
            rig.touch(pages.span(first, first + 1))
        rig.touch(pages.span(8, 16))
        assert rig.domain.ranges(pages) == [(0, 1), (4, 5)]


def test_a_sliding_window_pins_a_bounded_multiple_of_what_it_covers():
    pages = Pages(4096)
    with Rig() as rig:
        for first in range(0, 4096 - 64, 16):
            rig.touch(pages.span(first, first + 64))
        assert max(pin.end - pin.start for pin in rig.domain.pins) <= 4 * 64 * PAGE


def test_a_full_domain_gets_room_from_idle_regions_of_any_context():
    pages = Pages(8)
    with Rig(Fake(capacity=2)) as rig, ucx_md.Context(domains=rig.domain) as other:
        other.register(pages.span(0, 1)).close()
        with rig.register(pages.span(2, 3)), rig.register(pages.span(4, 5)):
            with pytest.raises(ucx_md.OutOfMemoryError):
                rig.register(pages.span(6, 7))
            assert rig.domain.ranges(pages) == [(2, 3), (4, 5)]


def test_a_failed_unpin_is_logged_and_forgotten(caplog):
    domain = Fake(cached=False)
    domain.on_unpin = lambda _: 1 / 0
    context = ucx_md.Context(domains=domain)
    context.register(bytearray(8)).close()
    assert "failed to unpin" in caplog.text and context.stats().regions == 0


def test_query_gives_the_base_array():
    base = np.zeros(100)
    info = ucx_md.query(base[10:20])
    assert (info.address - base.ctypes.data, info.length, info.mem_type) == (80, 80, "host")
    assert (info.base_address, info.alloc_length) == (base.ctypes.data, 800)
