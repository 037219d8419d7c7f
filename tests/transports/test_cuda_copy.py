"""The `cuda_copy` domain: exact pins, other libraries' pins, contexts and detection."""

import gc
import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support import command
from support.copies import Memory, noise
from support.driver import ok, status
from support.interrupts import interrupt_at
from ucx_md import MemoryType, Span
from ucx_md._cache import progress
from ucx_md.cuda import pinned_range

MIB = 1 << 20


def pins(start, end):
    """List the driver's pins in a range as offsets, asking at every 8th byte between them."""
    found, cursor = [], start
    while cursor < end:
        pin = pinned_range(cursor)
        found += [(pin[0] - start, pin[1] - start)] if pin else []
        cursor = pin[1] if pin else cursor + 8
    return found


def test_a_pin_covers_exact_bytes_and_goes_with_its_last_close(gpu):
    address = gpu.pages(8192)
    first = ucx_md.register(Span(address + 104, 200))
    with ucx_md.Context() as other, other.register(Span(address + 104, 200)):
        first.close()
        assert pins(address, address + 8192) == [(104, 304)]
    assert pins(address, address + 8192) == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_exact_ranges_pin_the_gaps_and_close_in_any_order(gpu, order):
    address = gpu.pages(16384)
    ranges = [(4000, 6000), (1000, 5000), (0, 12000)]
    held = [ucx_md.register(Span(address + start, end - start)) for start, end in ranges]
    assert pins(address, address + 16384) == [(0, 1000), (1000, 4000), (4000, 6000), (6000, 12000)]
    for closed, index in enumerate(order, 1):
        held[index].close()
        for start, end in (ranges[each] for each in order[closed:]):
            assert all(pinned_range(address + offset) for offset in range(start, end, 100))
    assert pins(address, address + 16384) == []


def test_a_view_pins_its_base_so_that_the_drivers_own_copy_of_that_works(gpu):
    base, device = noise(MIB), gpu.alloc(MIB)
    with ucx_md.register(base[:1000]) as registration:
        assert (registration.address, registration.length) == (base.ctypes.data, 1000)
        ok(cu.cuMemcpyHtoD(device, base.ctypes.data, MIB))
    with ucx_md.register(base[:1000], extent="exact"):
        assert status(cu.cuMemcpyHtoD(device, base.ctypes.data, MIB)) != "SUCCESS"


def test_a_small_view_of_a_huge_base_asks_for_an_extent():
    base = np.frombuffer(mmap.mmap(-1, 3 << 29, mmap.MAP_PRIVATE), np.uint8)
    with pytest.raises(ucx_md.InvalidParamError, match=r'extent="owner".*extent="exact"'):
        ucx_md.register(base[:4096])
    with ucx_md.register(base[:8192], extent="exact"), ucx_md.register(base[:4096]) as inner:
        assert [region.length for region in inner.regions("cuda_copy")] == [8192]


@pytest.mark.parametrize("foreign", [(0, 16384), (0, 808), (5000, 5016), (9000, 16384)])
def test_another_librarys_pin_is_used_and_left_alone(gpu, foreign):
    address = gpu.pages(16384)
    gpu.register(address + foreign[0], foreign[1] - foreign[0])
    with ucx_md.register(Span(address, 16384)):
        edges = sorted({0, *foreign, 16384})
        assert pins(address, address + 16384) == list(itertools.pairwise(edges))
    assert pins(address, address + 16384) == [foreign]


def test_the_drivers_own_host_memory_registers(gpu):
    address = gpu.pinned(MIB)
    with ucx_md.register(Span(address + 5, 1000)) as registration:
        assert registration.mem_type is MemoryType.HOST
    assert pinned_range(address + 5)


def test_a_read_only_mapping_is_pinned(gpu, tmp_path):
    device = Memory(gpu, "device", MIB, 1)
    device.expected = noise(MIB, 2)
    (tmp_path / "data").write_bytes(device.expected)
    with open(tmp_path / "data", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with ucx_md.register(mapping) as registration:
        assert ucx_md.copy(device.part(), mapping).path == "direct"
        with pytest.raises(ucx_md.UnsupportedError, match="fewer rights"):
            ucx_md.register(Span(registration.address, 100))
    with pytest.raises(ucx_md.InvalidParamError, match=r"access=Access\.READ"):
        ucx_md.register(Span(registration.address, 100))
    device.check()


@pytest.mark.sim_gpu
def test_bytes_are_pinned_on_a_gpu_without_read_only_pins(gpu):
    sim_cuda.fail("cuMemHostRegister", cu.CUresult.CUDA_ERROR_NOT_SUPPORTED)
    with ucx_md.register(bytes(MIB)) as registration:
        assert pinned_range(registration.address)
    assert not pinned_range(registration.address)


@pytest.mark.sim_gpu
@pytest.mark.parametrize(
    ("function", "work"),
    [
        ("cuMemAlloc", lambda: ucx_md.alloc(64 * MIB, mem_type="cuda")),
        ("cuMemHostRegister", lambda: ucx_md.alloc(MIB)),
        ("cuMemHostRegister", lambda: ucx_md.register(bytearray(MIB))),
    ],
)
def test_ctrl_c_during_a_call_of_the_drivers_leaks_nothing(gpu, function, work):
    before, calls = (sim_cuda.device_bytes_used(), sim_cuda.host_pins()), sim_cuda.calls(function)

    # Python handles a signal in the first Python code after the call, even the bindings' own.
    assert interrupt_at(0, work, lambda *_: sim_cuda.calls(function) > calls).raised
    assert (sim_cuda.device_bytes_used(), sim_cuda.host_pins()) == before


@pytest.mark.sim_gpu
def test_an_allocation_that_its_caller_dropped_is_freed_once(gpu):
    before = sim_cuda.device_bytes_used(), sim_cuda.calls("cuMemFree") + 2
    with ucx_md.open_domain("cuda_copy") as domain:
        domain.allocate(64 * MIB, MemoryType.CUDA, 0, 256)
        domain.free(domain.allocate(64 * MIB, MemoryType.CUDA, 0, 256).handle)
    assert (sim_cuda.device_bytes_used(), sim_cuda.calls("cuMemFree")) == before


def test_registering_for_reading_leaves_others_free_to_write(gpu):
    host, device = Memory(gpu, "pageable", MIB, 1), Memory(gpu, "device", MIB, 2)
    with ucx_md.register(host.array, access=ucx_md.Access.READ), ucx_md.register(host.array):
        ok(cu.cuMemcpyDtoH(host.address, device.address, MIB))
    assert np.array_equal(host.array, device.expected)


@pytest.mark.parametrize("kind", ["device", "managed", "vmm", "pool"])
def test_type_device_and_allocation_are_detected(gpu, kind):
    if kind == "pool":
        address = int(ok(cu.cuMemAllocAsync(4 * MIB, 0)))
        gpu.callback(cu.cuMemFreeAsync, address, 0)
    else:
        address = Memory(gpu, kind, 4 * MIB, 1).address
    span = Span(address + 100, 3 * MIB)
    info = ucx_md.query(span)
    assert info.mem_type is (MemoryType.CUDA_MANAGED if kind == "managed" else MemoryType.CUDA)
    assert (info.address, info.length, info.device) == (address + 100, 3 * MIB, 0)
    assert (info.base_address, info.alloc_length) == (address, 4 * MIB)
    with ucx_md.Context() as context:
        for _ in range(2):
            context.register(span).close()
        assert (context.stats().misses, context.stats().hits) == (1, 1)


def test_a_range_past_its_allocation_is_refused(gpu):
    with pytest.raises(ucx_md.InvalidParamError, match="one live CUDA allocation"):
        ucx_md.register(Span(gpu.alloc(4096), 1 << 30))


def test_a_freed_and_reallocated_address_misses(gpu):
    with ucx_md.Context() as context:
        first = int(ok(cu.cuMemAlloc(4 * MIB)))
        held = context.register(Span(first, MIB))
        ok(cu.cuMemFree(first))
        assert gpu.alloc(4 * MIB) == first
        context.register(Span(first, MIB)).close()
        assert not held.valid
        assert (context.stats().misses, context.stats().hits) == (2, 0)


def test_a_dma_buf_is_exported(gpu):
    address = gpu.alloc(2 * MIB)
    with ucx_md.open_domain("cuda_copy") as domain:
        if MemoryType.CUDA not in domain.attr.dmabuf_mem_types:
            pytest.skip("this driver exports no dma-buf")
        info = domain.mem_query(address + 128, 4096, dmabuf=True)
    with open(info.dmabuf_fd, "rb", buffering=0) as file:
        assert (info.dmabuf_offset, file.seek(0, os.SEEK_END)) == (128, 2 * MIB)


def test_any_thread_works_and_keeps_its_context_and_flags(gpu):
    def state():
        context = int(ok(cu.cuCtxGetCurrent()))
        return context, context and int(ok(cu.cuCtxGetFlags()))

    def use():
        before = state()
        with ucx_md.register(host := noise(MIB)), ucx_md.alloc(MIB, mem_type="cuda") as device:
            ucx_md.copy(device, host)
        return before, state()

    before, after = use()
    assert before == after != (0, 0)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == ((0, 0), (0, 0))


@pytest.mark.sim_gpu
def test_no_context_is_opened_on_a_gpu_that_the_process_does_not_use():
    command.python("""
import ucx_md
from cuda.bindings import driver as cu
active = lambda: [cu.cuDevicePrimaryCtxGetState(device)[2] for device in (0, 1)]
ucx_md.domains()
assert active() == [0, 0]
cu.cuDevicePrimaryCtxRetain(1)
with ucx_md.register(host := bytearray(4 << 20)):
    device = ucx_md.alloc(len(host), mem_type="cuda")
ucx_md.copy(device, host)
assert (device.device, active()) == (1, [0, 1])
""")


def test_finalizers_do_not_break_a_graph_capture(gpu):
    stream = gpu.stream()
    garbage = [ucx_md.register(noise(MIB)), ucx_md.alloc(MIB), ucx_md.alloc(MIB, mem_type="cuda")]
    garbage += [ucx_md.copy(garbage[2], garbage[1], stream=stream), garbage]
    address, device = garbage[0].address, gpu.alloc(64)
    ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    ok(cu.cuMemsetD8Async(device, 1, 64, stream))
    del garbage
    gc.collect()
    progress.poll()
    ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(stream))))
    assert not pinned_range(address)


@pytest.mark.sim_gpu
def test_a_view_of_an_open_registration_costs_no_driver_call():
    base = noise(MIB)
    with ucx_md.register(base):
        before = sim_cuda.calls("cuMemHostRegister"), sim_cuda.calls("cuCtxGetCurrent")
        for offset in range(100):
            ucx_md.register(base[offset:]).close()
        assert before == (sim_cuda.calls("cuMemHostRegister"), sim_cuda.calls("cuCtxGetCurrent"))


@pytest.mark.sim_gpu
def test_the_drivers_out_of_memory_names_the_limit_and_leaves_no_piece_pinned(gpu):
    address = gpu.pages(16384)
    with ucx_md.register(Span(address + 4096, 4096)):
        sim_cuda.fail("cuMemHostRegister", 2, after=1, times=-1)
        with pytest.raises(ucx_md.OutOfMemoryError) as caught:
            ucx_md.register(Span(address, 16384))
        assert (caught.value.requested, caught.value.limit in ("ram", "cgroup")) == (8192, True)
        assert pins(address, address + 16384) == [(4096, 8192)]


@pytest.mark.parametrize("starter", ["ucx_md.register(bytearray(9))", "cu.cuInit(0)"])
def test_a_forked_child_is_told_to_spawn_and_falls_back_on_host(starter):
    command.python(f"""
import os, warnings, ucx_md
from cuda.bindings import driver as cu
warnings.simplefilter("ignore", DeprecationWarning)
kept = {starter}
if not os.fork():
    reason = next(each.reason for each in ucx_md.domains() if each.name == "cuda_copy")
    os._exit("spawn" not in reason or ucx_md.register(bytearray(9)).domains != ("host",))
assert os.wait()[1] == 0
""")
