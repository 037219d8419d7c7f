"""The gdr_copy domain: what it maps, what it reads and writes, and how it fails."""

import errno
import random
import resource

import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda, sim_gdrapi
from support.driver import CHUNK, ok, read, write
from support.gdr import PAGE, EveryLibrary
from support.interrupts import interrupt_at
from support.processes import in_fork
from ucx_md import Span
from ucx_md._bench import gdr as bench
from ucx_md_gdr_copy import _bar1

SYNC_MEMOPS = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
DATA = random.Random(0).randbytes(4 * PAGE)


class WithContext(EveryLibrary):
    @pytest.fixture
    def domain(self, gpu, library):
        with ucx_md.open_domain("gdr_copy", library=library) as domain:
            yield domain

    @pytest.fixture
    def context(self, domain):
        with ucx_md.Context(domains=[domain]) as context:
            yield context


class TestEveryLibrary(WithContext):
    def test_only_the_aligned_request_is_mapped(self, gpu, domain, context):
        base, page = gpu.cumemalloc(16 * PAGE), domain.attr.reg_alignment
        with context.register(Span(base + 2 * PAGE - 16, 32)) as registration:
            (region,) = registration.regions(domain)
            (info,) = (pin.info() for pin in region.handle)
        assert (region.address, region.length) == (base + 2 * PAGE - page, 2 * page)
        assert (info.address, info.length, info.page_size) == (region.address, region.length, page)

    def test_reads_and_writes_land_at_the_offset(self, gpu, context):
        base, start = gpu.cumemalloc(4 * PAGE), PAGE + 1001
        write(base, DATA)
        expected = bytearray(DATA)
        with context.register(Span(base + start, 2 * PAGE)) as registration:
            assert registration.read(5, PAGE) == DATA[start + 5 :][:PAGE]
            for offset, size in ((0, 1), (3, 4), (7, 8), (PAGE - 1003, 9), (2 * PAGE - 300, 300)):
                registration.write(offset, b"\xa5" * size)
                expected[start + offset : start + offset + size] = b"\xa5" * size
            for offset in (-1, 2 * PAGE - 1):
                with pytest.raises(ucx_md.InvalidParamError):
                    registration.write(offset, b"xx")
        assert read(base, 4 * PAGE) == expected

    def test_small_allocations_that_share_a_page_stay_apart(self, gpu, context):
        addresses = [gpu.alloc(size) for size in (8, 5000, 8, 70000, 24)]
        held = [context.register(Span(address, 8)) for address in addresses]
        for index, registration in enumerate(held):
            registration.write(0, bytes([index]) * 8)
        for index, registration in enumerate(held):
            assert read(registration.address, 8) == bytes([index]) * 8
            assert ok(cu.cuPointerGetAttribute(SYNC_MEMOPS, registration.address))
            registration.close()

    def test_vmm_memory_is_served_across_its_chunks(self, gpu, context):
        address, flags = gpu.vmmalloc(2 * CHUNK) + CHUNK - PAGE - 3, ok(cu.cuCtxGetFlags())
        with context.register(Span(address, len(DATA))) as registration:
            registration.write(0, DATA)
            assert registration.read(0, len(DATA)) == DATA == read(address, len(DATA))
        assert ok(cu.cuCtxGetFlags()) == flags

    @pytest.mark.sim_gpu
    def test_no_interrupt_is_lost_or_leaves_a_pin(self, gpu, domain, variant):
        def cycle():
            context.register(span).close()

        def in_the_packages(frame, event):
            # The core repeats a hook that a signal stopped before its first line.
            caller = frame.f_back if event == "call" else frame
            return caller.f_globals["__name__"].startswith(("ucx_md_gdr_copy", "pygdrcopy"))

        span, before, at = Span(gpu.vmmalloc(2 * CHUNK) + CHUNK - 4, 8), variant.pinned_bytes(), 0
        with ucx_md.Context(domains=[domain], cache=False) as context:
            while (outcome := interrupt_at(at, cycle, in_the_packages, TimeoutError)).reached:
                assert outcome.raised and variant.pinned_bytes() == before, at
                at += 1
        assert at > 20

    def test_a_freed_allocation_is_never_touched_or_reused(self, gpu, context):
        address = gpu.alloc(CHUNK)
        with context.register(Span(address, 8)) as registration:
            gpu.free(address)
            fresh = gpu.alloc(CHUNK)
            write(fresh, b"new data")
            with pytest.raises(ucx_md.StaleError):
                registration.read(0, 8)
            with context.register(Span(fresh, 8)) as again:
                assert again.read(0, 8) == b"new data"


class TestStreams(WithContext):
    @pytest.fixture
    def variant(self):
        return sim_gdrapi.DEFAULT if sim_cuda.active() else None

    def test_reads_and_writes_wait_for_no_stream(self, gpu, context):
        with context.register(Span(gpu.alloc(CHUNK), 8)) as registration:
            sim_cuda.stall(0, 0.5)
            registration.write(0, b"flag")
            assert registration.read(0, 4) == b"flag"
            assert cu.cuStreamQuery(0)[0] == cu.CUresult.CUDA_ERROR_NOT_READY
            ok(cu.cuCtxSynchronize())


@pytest.mark.sim_gpu
class TestFailures(WithContext):
    @pytest.fixture(params=[sim_gdrapi.OLDEST, sim_gdrapi.DEFAULT, sim_gdrapi.DMABUF], ids=str)
    def variant(self, request):
        return request.param

    def test_a_mapping_is_kept_idle_until_bar1_is_needed(self, gpu, context, variant):
        first, second = (Span(gpu.alloc(CHUNK), PAGE) for _ in range(2))
        with variant.bar1_room(PAGE):
            before = variant.pins_made()
            for span in (first, first, second, second):
                context.register(span).close()
            assert variant.pins_made() == before + 2

    @pytest.mark.parametrize("nvml", [True, False])
    def test_a_full_bar1_is_named(self, gpu, context, variant, library, monkeypatch, nvml):
        monkeypatch.setattr(_bar1, "_LIBRARY", str(library if nvml else library.parent / "none"))
        span = Span(gpu.alloc(CHUNK), 3 * PAGE)
        with (
            variant.bar1_room(PAGE) as total,
            pytest.raises(ucx_md.OutOfMemoryError, match="BAR1") as caught,
        ):
            context.register(span)
        error = caught.value
        assert (error.limit, error.requested) == ("bar1", 3 * PAGE)
        assert (error.available, error.total) == ((PAGE, total) if nvml else (None, None))

    @pytest.mark.parametrize("call", ["pin", "map"])
    def test_a_failure_leaves_nothing_pinned(self, gpu, context, variant, call):
        span, before = Span(gpu.alloc(CHUNK), PAGE), variant.pinned_bytes()
        variant.fail(call, errno.EINVAL)
        with pytest.raises(ucx_md.DriverError, match=f"cannot {call}.*GPUDirect") as caught:
            context.register(span)
        assert (caught.value.code, variant.pinned_bytes()) == (errno.EINVAL, before)

    def test_a_later_chunk_failing_undoes_the_earlier(self, gpu, domain, context, variant):
        span, before = Span(gpu.vmmalloc(2 * CHUNK) + CHUNK - 4, 8), variant.pinned_bytes()
        with variant.bar1_room(domain.attr.reg_alignment), pytest.raises(ucx_md.OutOfMemoryError):
            context.register(span)
        assert variant.pinned_bytes() == before

    def test_a_page_that_starts_in_a_gap(self, gpu, context, variant):
        addresses = [gpu.alloc(8) for _ in range(2 * PAGE // 256)]
        start = next(address for address in addresses if not address % PAGE)
        span = Span(addresses[addresses.index(start) + 1], 8)
        gpu.free(start)
        if variant.mode == "dmabuf":
            with pytest.raises(ucx_md.DriverError, match="between small allocations"):
                context.register(span)
        else:
            with context.register(span) as registration:
                registration.write(0, b"in a gap")
            assert read(span.address, 8) == b"in a gap"

    def test_a_neighbour_that_is_freed_meanwhile_fails_nothing(self, gpu, context, monkeypatch):
        addresses = [gpu.alloc(8) for _ in range(2 * PAGE // 256)]
        index = next(index for index, address in enumerate(addresses) if not address % PAGE)
        ours, neighbour = addresses[index : index + 2]
        identify = ucx_md.cuda.identify

        def identify_then_free(address, length):
            info = identify(address, length)
            if info and address == neighbour:
                gpu.free(neighbour)
            return info

        monkeypatch.setattr(ucx_md.cuda, "identify", identify_then_free)
        with context.register(Span(ours, 8)) as registration:
            registration.write(0, b"survivor")
        assert (read(ours, 8), identify(neighbour, 1)) == (b"survivor", None)

    def test_vmm_memory_must_be_rdma_capable(self, gpu, context, variant):
        if variant.mode == "dmabuf":
            pytest.skip("only gdrdrv needs that")
        with pytest.raises(ucx_md.DriverError, match="gpuDirectRDMACapable"):
            context.register(Span(gpu.vmmalloc(CHUNK, rdma=False), 8))

    def test_a_lack_of_descriptors_is_named(self, gpu, context, variant):
        if variant.mode != "dmabuf":
            pytest.skip("only dma-buf takes a descriptor for each pin")
        span, before = Span(gpu.alloc(CHUNK), PAGE), resource.getrlimit(resource.RLIMIT_NOFILE)
        context.register(Span(gpu.alloc(CHUNK), PAGE)).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
        try:
            with pytest.raises(ucx_md.OutOfMemoryError) as caught:
                context.register(span)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
        assert caught.value.limit == "descriptors"

    def test_a_forked_child_is_told_to_spawn(self, domain, library):
        def child():
            with pytest.raises(ucx_md.NoDeviceError, match="spawn"):
                ucx_md.open_domain("gdr_copy", library=library)

        in_fork(child)


def test_the_reason_is_the_bindings(tmp_path, monkeypatch):
    monkeypatch.setenv("UCXMD_GDR_COPY_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(ucx_md.NoDeviceError, match=r"absent\.so") as caught:
        ucx_md.open_domain("gdr_copy")
    assert [row.skipped for row in bench.rows(True)] == [str(caught.value)] * 2


@pytest.mark.sim_gpu
def test_a_missing_module_is_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_GDRAPI_MODULE", "0")
    monkeypatch.setenv("SIM_GDRAPI_LIBCUDA_SO", "0")
    for name in ("_NODE", "_MODULE"):
        monkeypatch.setattr(f"pygdrcopy._errors.{name}", str(tmp_path / "absent"))
    with pytest.raises(ucx_md.NoDeviceError, match="kernel module is not loaded"):
        ucx_md.open_domain("gdr_copy")


@pytest.mark.parametrize(
    ("option", "value", "message"), [("use_pcie", "often", "try or auto"), ("library", 3, "path")]
)
def test_a_bad_option_is_refused(option, value, message):
    with pytest.raises(ucx_md.InvalidParamError, match=message):
        ucx_md.open_domain("gdr_copy", **{option: value})


@pytest.mark.sim_gpu
def test_an_old_library_cannot_force_pcie():
    with pytest.raises(ucx_md.InvalidParamError, match=r"needs libgdrapi 2\.5"):
        ucx_md.open_domain("gdr_copy", use_pcie=True, library=sim_gdrapi.build(3))


@pytest.mark.sim_gpu
def test_the_benchmark_has_a_figure_and_a_peer_each_way():
    assert [bool(row.value and row.peer_value) for row in bench.rows(True)] == [True, True]


@pytest.mark.real_gpu
def test_nvml_gives_the_size_of_bar1():
    free, total = _bar1.room(0)
    if total is None:
        pytest.skip("NVML does not tell here")
    assert 0 <= free <= total
    assert total >= 32 << 20
