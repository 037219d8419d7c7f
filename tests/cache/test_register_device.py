"""Device memory in the cache, by CUDA's buffer ids or a plugin's, and CUDA's host pins."""

import ctypes
import threading

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from support.driver import CHUNK, ok
from support.fake_domain import Fake, Rig
from support.pages import PAGE, Pages
from support.plugins import install
from support.processes import in_subprocess
from support.threads import in_threads
from support.waiting import eventually
from ucx_md import MdFlag, MemoryType, Span, cuda
from ucx_md._native import core


@pytest.fixture(params=[False, True], ids=["shared", "exclusive"])
def rig(request):
    with Rig(Fake(types=["cuda"], reg_alignment=1, exclusive=request.param)) as rig:
        yield rig


def reallocate(gpu, address, size):
    gpu.free(address)
    if gpu.alloc(size) != address:
        pytest.skip("the driver did not reuse the address")


def replace_chunk(address):
    old = ok(cu.cuMemRetainAllocationHandle(address))
    kind = ok(cu.cuMemGetAllocationPropertiesFromHandle(old))
    ok(cu.cuMemRelease(old))
    ok(cu.cuMemUnmap(address, CHUNK))
    new = ok(cu.cuMemCreate(CHUNK, kind, 0))
    ok(cu.cuMemMap(address, CHUNK, 0, new, 0))
    ok(cu.cuMemRelease(new))
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ok(cu.cuMemSetAccess(address, CHUNK, [access], 1))


def test_a_freed_and_reallocated_address_misses(gpu, rig):
    span = Span(gpu.alloc(CHUNK), CHUNK)
    pin = rig.touch(span)
    assert rig.touch(span) == rig.touch(Span(span.address + 64, 64)) == pin
    reallocate(gpu, span.address, CHUNK)
    assert rig.touch(span) != pin and rig.stats().invalidations == 1


@pytest.mark.parametrize("still_open", [False, True])
def test_a_stale_region_is_unpinned_before_a_pin_that_overlaps_it(gpu, rig, still_open):
    address, beside = gpu.alloc(CHUNK), []
    with rig.register(Span(address, 1000)) as old:
        if not still_open:
            old.close()
        reallocate(gpu, address, CHUNK)
        rig.domain.on_pin = lambda _: beside.extend(rig.domain.live)
        rig.touch(Span(address + 500, 1000))
    assert len(rig.domain.pins) == 2 and not beside


def test_an_open_registration_of_freed_memory_turns_stale(gpu, rig):
    with rig.register(Span(gpu.alloc(CHUNK), CHUNK)) as held:
        assert (held.mem_type, held.device) == ("cuda", 0)
        gpu.free(held.address)
        assert eventually(lambda: not rig.domain.live)
        assert not held.valid


def test_an_idle_region_lets_go_of_freed_memory_with_no_further_call(gpu, rig):
    address = gpu.alloc(CHUNK)
    rig.touch(Span(address, CHUNK))
    assert rig.domain.live
    gpu.free(address)
    assert eventually(lambda: not rig.domain.live)


@pytest.mark.parametrize("chunk", range(3))
def test_every_vmm_chunk_is_checked(gpu, rig, chunk):
    span = Span(gpu.vmmalloc(3 * CHUNK, rdma=False), 3 * CHUNK)
    pin = rig.touch(span)
    assert rig.touch(span) == pin
    replace_chunk(span.address + chunk * CHUNK)
    assert rig.touch(span) != pin


def test_nothing_merges_across_allocations(gpu):
    spans = [Span(gpu.alloc(512), 512) for _ in range(8)]
    with Rig(Fake(types=["cuda"], reg_alignment=1 << 16)) as rig:
        with rig.register_many(spans):
            assert len(rig.domain.pins) == 8
        rig.context.flush()
        assert len({rig.touch(span) for span in spans}) == 8


def test_the_cuda_array_interface(gpu, rig):
    class Array:
        def __init__(self, **fields):
            self.__cuda_array_interface__ = {"typestr": "<f4", "version": 3, **fields}

    address = gpu.alloc(PAGE)
    pin = rig.touch(Array(data=(address, False), shape=(4, 4), strides=(64, 4)))
    assert (pin.start, pin.end) == (address, address + 3 * 64 + 16)
    with pytest.raises(ucx_md.InvalidParamError, match="malformed"):
        rig.register(Array(data=(address, False), shape=(4,), strides=(4, 4)))


def test_a_set_takes_each_type_to_a_domain_that_can(gpu):
    on_host, on_gpu = Fake(cached=False), Fake(types=["cuda"], cached=False)
    buffers = [Span(gpu.alloc(PAGE), PAGE), bytearray(8)]
    with ucx_md.Context(domains=[on_host, on_gpu]).register_many(buffers) as held:
        assert len(held.regions(on_host)) == len(held.regions(on_gpu)) == 1
        assert [each.mem_type for each in held.ranges] == ["cuda", "host"]


def test_a_cuda_host_pin_is_one_for_all_contexts_and_never_idle(gpu):
    data = np.zeros(1 << 16, np.uint8)
    address = data.ctypes.data
    with ucx_md.Context().register(data[100:200]) as first, ucx_md.Context().register(data):
        assert first.domains == ("cuda_copy",)
        first.close()
        start, end = cuda.pinned_range(address)
        assert start <= address and address + data.size <= end
    assert cuda.pinned_range(address) is None


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_pin_lasts_as_long_as_a_copy_that_may_have_found_it(moment):
    data, copies = np.zeros(PAGE, np.uint8), []

    def start_copy(*_):
        copies.append(core.InFlightCopy(core.inspect(data)))

    with Rig(Fake(exclusive=True, cached=False)) as rig:
        rig.domain.on_pin = start_copy if moment == "during" else None
        if moment == "before":
            start_copy()
        with rig.register(data):
            if moment == "after":
                start_copy()
        assert rig.domain.live
        copies.pop().close()
        assert not rig.domain.live


def test_copies_survive_another_threads_pins_of_their_source():
    data, done = np.full(256 << 10, 7, np.uint8), threading.Event()

    def work(index):
        if not index:
            while not done.is_set():
                ucx_md.register(data).close()
            return
        try:
            with ucx_md.alloc(data.size, mem_type="cuda") as target:
                for _ in range(300):
                    ucx_md.copy(target, data)
                ucx_md.copy(back := np.zeros_like(data), target)
            assert (back == 7).all()
        finally:
            done.set()

    in_threads(3, work)


class Rocm(Fake):
    """A GPU of another make, whose memory is host pages that it has given ids."""

    ids: dict[tuple[int, int], int] = {}  # noqa: RUF012

    def __init__(self):
        super().__init__(
            types=["rocm"],
            flags=MdFlag.REG | MdFlag.MEMTYPE_COPY,
            detect_mem_types=["rocm"],
            access_mem_types=["rocm", "host"],
        )

    def identify(self, address, length):
        for base, size in self.ids.copy():
            if base <= address < base + size:
                return ucx_md.MemInfo(
                    address=address,
                    length=length,
                    mem_type=MemoryType.ROCM,
                    device=3,
                    base_address=base,
                    alloc_length=size,
                )
        return None

    def buffer_id(self, address):
        return next((n for (base, _), n in self.ids.copy().items() if base == address), None)

    def copy(self, dst, src):
        ctypes.memmove(dst.address, src.address, src.length)


def use_rocm():
    import third_party

    pages, ids = Pages(4), third_party.Rocm.ids
    span, block = Span(pages.at(1), PAGE), (pages.address, pages.length)
    ids[block] = 1
    info = ucx_md.query(span)
    assert (info.mem_type, info.device, info.alloc_length) == ("rocm", 3, pages.length)
    with ucx_md.register(span) as held:
        assert (held.domains, held.mem_type, held.device) == (("rocm",), "rocm", 3)
        with pytest.raises(ucx_md.UnsupportedError):
            held.read(0, 1)
    assert ucx_md.copy(span, b"r" * PAGE).path == "rocm"
    assert ctypes.string_at(span.address, PAGE) == b"r" * PAGE
    with Rig(Fake(types=["rocm"])) as rig:  # its ids serve any domain
        pin = rig.touch(span)
        assert rig.touch(span) == pin
        ids[block] = 2
        assert rig.touch(span) != pin
        ids[block] = None
        assert eventually(lambda: not rig.domain.live and not ucx_md.regions())
        assert rig.touch(span) != rig.touch(span)


def test_a_plugin_adds_another_kind_of_gpu(tmp_path):
    source = f"import runpy; Rocm = runpy.run_path({__file__!r})['Rocm']"
    install(tmp_path, "third_party", source, "rocm = third_party:Rocm")
    in_subprocess(use_rocm, path=tmp_path, CUDA_VISIBLE_DEVICES="")


def test_an_idle_exclusive_pin_serves_no_other_allocation_in_its_page(gpu):
    spans = [Span(gpu.alloc(512), 512) for _ in range(3)]
    with Rig(Fake(types=["cuda"], reg_alignment=1 << 16, exclusive=True)) as rig:
        for span in spans[:2]:
            rig.touch(span)
        with rig.register(spans[2]) as held:
            gpu.free(held.address)
            assert not held.valid


def use_detectors_made_by_hand():
    class Detector(Fake):
        def identify(self, address, length):
            place = {"address": address, "base_address": address, "device": 0}
            return ucx_md.MemInfo(**place, length=length, alloc_length=length, mem_type=gaudi)

    gaudi, span = MemoryType.GAUDI, Span(PAGE, PAGE)
    for first_call in (
        lambda domain: ucx_md.register(span, domains=domain),
        lambda domain: ucx_md.register(span, domains=[domain]),
        lambda domain: ucx_md.Context(domains=[domain]).register(span),
    ):
        with Detector(types=[gaudi, "host"], detect_mem_types=[gaudi]) as domain:
            assert first_call(domain).mem_type is gaudi
            assert ucx_md.register(span).domains == (domain.name,)


def test_a_detector_serves_from_its_first_call_until_it_is_closed():
    in_subprocess(use_detectors_made_by_hand)
