"""What the CUDA driver does, as far as we rely on it. The real one and its double both pass."""

import ctypes
import errno
import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from doubles import sim_cuda
from support.driver import (
    CHUNK,
    DEVICE,
    DMA_BUF,
    FD,
    GLOBAL,
    HOST,
    KIB,
    MAP_FIXED,
    MIB,
    PRIVATE,
    READ_WRITE,
    RELAXED,
    Gpu,
    address_range,
    as_bytes,
    ask,
    attribute,
    from_bytes,
    libc,
    ok,
    read,
    status,
    swap,
    vmm_properties,
    with_gpu,
    write,
)
from support.processes import in_subprocess


@pytest.mark.parametrize("how", ["mmap", "madvise"])
def test_a_pin_keeps_its_old_pages_until_it_is_unregistered(gpu, how):
    host, device = gpu.pages(MIB), gpu.alloc(MIB)
    ctypes.memset(host, 1, MIB)
    with Gpu() as pin:
        assert pin.register(host, MIB) == "SUCCESS"
        if sim_cuda.active() and not sim_cuda.holds_pages(host):
            pytest.skip("the double needs io_uring to hold pages")
        if how == "mmap":
            assert libc.mmap(host, MIB, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0) == host
        else:
            assert libc.madvise(host, MIB, mmap.MADV_DONTNEED) == 0
        ctypes.memset(host, 2, MIB)
        ok(cu.cuMemcpy(device, host, MIB))
        assert set(read(device, MIB)) == {1}
    ok(cu.cuMemcpy(device, host, MIB))
    assert set(read(device, MIB)) == {2}


def test_unregistering_works_after_the_unmap_and_only_once(gpu):
    host = libc.mmap(0, MIB, READ_WRITE, PRIVATE, -1, 0)
    ok(cu.cuMemHostRegister(host, MIB, 0))
    libc.munmap(host, MIB)
    ok(cu.cuMemHostUnregister(host))
    assert status(cu.cuMemHostUnregister(host)) == "HOST_MEMORY_NOT_REGISTERED"


@pytest.mark.parametrize(("start", "size"), [(64, 64), (80, 16), (96, 64), (32, 64)])
def test_pins_may_not_overlap(gpu, start, size):
    host = gpu.pages(MIB)
    assert gpu.register(host + 64 * KIB, 64 * KIB) == "SUCCESS"
    assert gpu.register(host + start * KIB, size * KIB) == "HOST_MEMORY_ALREADY_REGISTERED"


def test_pins_are_tracked_by_the_byte(gpu):
    host = gpu.pages(4 * KIB)
    assert gpu.register(host + 100, 100) == "SUCCESS"
    assert gpu.register(host + 1000, 100) == "SUCCESS"
    assert status(cu.cuPointerGetAttribute(attribute("MEMORY_TYPE"), host + 500)) == "INVALID_VALUE"


def test_a_copy_may_run_into_a_pin_but_not_out_of_one(gpu):
    host, device = gpu.pages(4 * MIB), gpu.alloc(2 * MIB)
    assert gpu.register(host + MIB, MIB) == gpu.register(host + 2 * MIB, MIB) == "SUCCESS"
    ok(cu.cuMemcpy(device, host, 2 * MIB))
    for start in (host + MIB, host + 2 * MIB):
        assert status(cu.cuMemcpy(device, start, 2 * MIB)) == "INVALID_VALUE"
        assert status(cu.cuMemcpy(start, device, 2 * MIB)) == "INVALID_VALUE"


def test_empty_ranges_and_the_drivers_own_memory_cannot_be_pinned(gpu):
    assert gpu.register(gpu.pages(MIB), 0) == "INVALID_VALUE"
    assert gpu.register(gpu.alloc(MIB), MIB) == "INVALID_VALUE"
    assert gpu.register(gpu.pinned(MIB), MIB) == "INVALID_VALUE"


def test_a_pin_may_exceed_the_locked_memory_limit(gpu):
    size = 32 * MIB
    host, device, data = gpu.pages(size), gpu.alloc(size), os.urandom(size)
    assert gpu.register(host, size) == "SUCCESS"
    write(device, data)
    ok(cu.cuMemcpy(host, device, size))
    assert ctypes.string_at(host, size) == data


def test_a_read_only_mapping_needs_the_read_only_flag(gpu, tmp_path):
    (tmp_path / "file").write_bytes(b"r" * MIB)
    with open(tmp_path / "file", "rb") as file:
        host, device = gpu.pages(MIB, mmap.PROT_READ, file), gpu.alloc(MIB)
    assert gpu.register(host, MIB) != "SUCCESS"
    assert gpu.register(host, MIB, cu.CU_MEMHOSTREGISTER_READ_ONLY) == "SUCCESS"
    ok(cu.cuMemcpy(device, host, MIB))
    assert set(read(device, MIB)) == set(b"r")


def test_a_writable_shared_mapping_can_be_pinned_in_memory_but_not_on_disk(gpu, tmp_path):
    with open(os.memfd_create("pinned"), "wb+") as memory, open(tmp_path / "file", "wb+") as disk:
        memory.truncate(MIB)
        disk.truncate(MIB)
        assert gpu.register(gpu.pages(MIB, file=memory), MIB) == "SUCCESS"
        if subprocess.check_output(["stat", "-fc%T", tmp_path]).strip() == b"tmpfs":
            pytest.skip("the temporary folder is not on a disk")
        assert gpu.register(gpu.pages(MIB, file=disk), MIB) != "SUCCESS"


def test_a_freed_address_comes_back_with_a_new_buffer_id(gpu):
    first = int(ok(cu.cuMemAlloc(4 * MIB)))
    first_id = ask(first, "BUFFER_ID")
    ok(cu.cuMemFree(first))
    assert status(cu.cuPointerGetAttribute(attribute("BUFFER_ID"), first)) == "INVALID_VALUE"
    assert gpu.alloc(4 * MIB) == first
    assert ask(first, "BUFFER_ID") != first_id


def test_small_allocations_share_a_page_but_not_an_id(gpu):
    addresses = [gpu.alloc(256) for _ in range(16)]
    assert len({address // (64 * KIB) for address in addresses}) < 16
    assert len({ask(address, "BUFFER_ID")[0] for address in addresses}) == 16
    assert address_range(addresses[5] + 100) == (addresses[5], 256)


def test_device_memory_is_finite(gpu):
    _, total = ok(cu.cuMemGetInfo())
    assert status(cu.cuMemAlloc(total + CHUNK)) == "OUT_OF_MEMORY"
    assert gpu.alloc(MIB)


def test_the_cpu_cannot_touch_device_memory(gpu):
    memory = (ctypes.c_char * 8).from_address(gpu.alloc(MIB))
    with open(os.memfd_create("sink"), "wb") as sink, pytest.raises(OSError) as error:
        os.write(sink.fileno(), memory)
    assert error.value.errno == errno.EFAULT


def test_attributes_tell_the_kinds_of_memory_apart(gpu):
    device, stream, registered = gpu.alloc(3 * MIB), gpu.stream(), gpu.pages(MIB)
    managed = int(gpu.own(cu.cuMemAllocManaged(MIB, 1), cu.cuMemFree))
    pooled = int(gpu.own(cu.cuMemAllocAsync(MIB, stream), cu.cuMemFree))
    ok(cu.cuStreamSynchronize(stream))
    assert gpu.register(registered, MIB) == "SUCCESS"
    names = "MEMORY_TYPE", "IS_MANAGED", "IS_LEGACY_CUDA_IPC_CAPABLE", "DEVICE_ORDINAL"
    assert ask(device, *names) == [DEVICE, 0, 1, 0]
    assert ask(managed, *names) == [DEVICE, 1, 0, 0]
    assert ask(pooled, *names) == ask(gpu.map(gpu.chunk()), *names) == [DEVICE, 0, 0, 0]
    assert ask(registered, *names[:2]) == ask(gpu.pinned(MIB), *names[:2]) == [HOST, 0]
    assert ask(device + 5, "RANGE_START_ADDR", "RANGE_SIZE") == [device, 3 * MIB]
    assert ask(registered + 5, "RANGE_START_ADDR", "RANGE_SIZE") == [registered, MIB]
    assert ask(device + 5, "CONTEXT", "DEVICE_POINTER") == [int(gpu.context), device + 5]


def test_only_the_plural_query_accepts_unknown_memory(gpu):
    host, names = gpu.pages(MIB), ["MEMORY_TYPE", "IS_MANAGED", "BUFFER_ID", "CONTEXT"]
    values = ok(cu.cuPointerGetAttributes(len(names), [attribute(name) for name in names], host))
    assert [int(value) for value in values] == [0, 0, 0, 0]
    assert status(cu.cuPointerGetAttribute(attribute("MEMORY_TYPE"), host)) == "INVALID_VALUE"


def test_a_new_thread_has_no_context_and_needs_none_to_query(gpu):
    device = gpu.alloc(MIB)
    with ThreadPoolExecutor(1) as thread:
        assert int(ok(thread.submit(cu.cuCtxGetCurrent).result())) == 0
        assert status(thread.submit(cu.cuMemAlloc, MIB).result()) == "INVALID_CONTEXT"
        assert thread.submit(ask, device, "BUFFER_ID").result() == ask(device, "BUFFER_ID")


def test_a_created_context_is_pushed_and_takes_its_memory_with_it(gpu):
    parameters = [None] if cu.CUDA_VERSION >= 13000 else []
    context = ok(cu.cuCtxCreate(*parameters, 0, 0))
    assert int(ok(cu.cuCtxGetCurrent())) == int(context)
    assert ok(cu.cuCtxGetId(context)) != ok(cu.cuCtxGetId(gpu.context))
    device = ok(cu.cuMemAlloc(MIB))
    ok(cu.cuCtxDestroy(context))
    assert int(ok(cu.cuCtxGetCurrent())) == int(gpu.context)
    assert status(cu.cuPointerGetAttribute(attribute("BUFFER_ID"), device)) == "INVALID_VALUE"


def test_vmm_chunks_are_separate_allocations_that_one_copy_may_span(gpu):
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    assert ok(cu.cuMemGetAllocationGranularity(vmm_properties(), minimum)) == CHUNK
    address, data = gpu.map(gpu.chunk(), gpu.chunk()), os.urandom(CHUNK)
    second = address + CHUNK
    assert ask(address, "BUFFER_ID") != ask(second, "BUFFER_ID")
    assert address_range(second + 5) == (second, CHUNK)
    assert ask(second, "RANGE_START_ADDR", "RANGE_SIZE") == [address, 2 * CHUNK]
    assert ask(second + 5, "MAPPING_BASE_ADDR", "MAPPING_SIZE") == [second, CHUNK]
    assert status(cu.cuIpcGetMemHandle(address)) != "SUCCESS"
    assert status(cu.cuPointerSetAttribute(1, attribute("SYNC_MEMOPS"), address)) == "NOT_SUPPORTED"
    write(address + MIB, data)
    assert read(address + MIB, CHUNK) == data


def test_a_dma_buf_needs_whole_host_pages(gpu):
    if not ok(
        cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0)
    ):
        pytest.skip("this GPU exports no dma-buf")
    device = gpu.alloc(CHUNK)
    assert status(cu.cuMemGetHandleForAddressRange(device + 1, MIB, DMA_BUF, 0)) == "INVALID_VALUE"
    fd = ok(cu.cuMemGetHandleForAddressRange(device, CHUNK, DMA_BUF, 0))
    gpu.callback(os.close, fd)
    assert os.lseek(fd, 0, os.SEEK_END) == CHUNK


def test_a_pinned_copy_reads_its_source_only_when_its_turn_comes(gpu):
    host, device, stream, event = gpu.pinned(MIB), gpu.alloc(MIB), gpu.stream(), gpu.event()
    ctypes.memset(host, 1, MIB)
    sim_cuda.stall(stream, 0.5)
    ok(cu.cuMemcpyAsync(device, host, MIB, stream))
    ok(cu.cuEventRecord(event, stream))
    ctypes.memset(host, 2, MIB)
    assert status(cu.cuStreamQuery(stream)) == status(cu.cuEventQuery(event)) == "NOT_READY"
    ok(cu.cuEventSynchronize(event))
    assert set(read(device, MIB)) == {2}


@pytest.mark.parametrize("order", ["event", "legacy first", "legacy second"])
def test_streams_wait_for_events_and_for_the_legacy_stream(gpu, order):
    host, device, event, blocking = gpu.pinned(MIB), gpu.alloc(MIB), gpu.event(), gpu.stream(0)
    first, second = {
        "event": (gpu.stream(), gpu.stream()),
        "legacy first": (0, blocking),
        "legacy second": (blocking, 0),
    }[order]
    write(device, bytes(MIB))
    sim_cuda.stall(first, 0.1)
    ok(cu.cuMemsetD8Async(device, 7, MIB, first))
    if order == "event":
        ok(cu.cuEventRecord(event, first))
        ok(cu.cuStreamWaitEvent(second, event, 0))
    ok(cu.cuMemcpyAsync(host, device, MIB, second))
    ok(cu.cuStreamSynchronize(second))
    assert set(ctypes.string_at(host, MIB)) == {7}


def test_a_batch_of_copies_needs_a_stream_other_than_the_legacy_one(gpu):
    if cu.CUDA_VERSION < 12080:
        pytest.skip("batches came with CUDA 12.8")
    host, device, stream = gpu.pinned(8), gpu.alloc(8), gpu.stream()
    ctypes.memmove(host, b"abcdefgh", 8)
    order = cu.CUmemcpyAttributes()
    order.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    dsts = [cu.CUdeviceptr(device + 4), cu.CUdeviceptr(device)]
    batch = dsts, [cu.CUdeviceptr(host), cu.CUdeviceptr(host + 4)], [4, 4], 2, [order], [0], 1
    assert status(cu.cuMemcpyBatchAsync(*batch, 0)) == "INVALID_VALUE"
    ok(cu.cuMemcpyBatchAsync(*batch, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(device, 8) == b"efghabcd"


def test_an_allocation_breaks_a_capture(gpu):
    stream = gpu.stream()
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    outcomes = status(cu.cuMemAlloc(MIB)), status(cu.cuStreamEndCapture(stream))
    assert outcomes == ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")


def test_a_relaxed_thread_may_release_memory_during_a_capture(gpu):
    stream, host, device = gpu.stream(), gpu.pages(MIB), ok(cu.cuMemAlloc(MIB))
    ok(cu.cuMemHostRegister(host, MIB, 0))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    before = ok(cu.cuThreadExchangeStreamCaptureMode(RELAXED))
    results = cu.cuMemHostUnregister(host), cu.cuMemFree(device)
    ok(cu.cuThreadExchangeStreamCaptureMode(before))
    gpu.own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)
    assert before == GLOBAL
    assert [status(result) for result in results] == ["SUCCESS", "SUCCESS"]


def test_captured_work_does_not_run(gpu):
    stream, device = gpu.stream(), gpu.alloc(8)
    write(device, bytes(8))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(cu.cuMemsetD8Async(device, 1, 8, stream))
    state = ok(cu.cuStreamIsCapturing(stream))
    graph = gpu.own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)
    ok(cu.cuStreamSynchronize(stream))
    assert ok(cu.cuGraphGetNodes(graph))[1] == 1
    assert state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    assert read(device, 8) == bytes(8)


@with_gpu
def swap_through_ipc(gpu, handle, data):
    opened = cu.cuIpcOpenMemHandle(from_bytes(cu.CUipcMemHandle, handle), 1)
    return swap(int(gpu.own(opened, cu.cuIpcCloseMemHandle)), data)


@with_gpu
def swap_through_fd(gpu, fd, data):
    return swap(gpu.map(gpu.own(cu.cuMemImportFromShareableHandle(fd, FD), cu.cuMemRelease)), data)


def test_an_ipc_handle_opens_at_the_allocations_start_and_only_in_another_process(gpu):
    device = gpu.alloc(4 * MIB)
    write(device, b"ping")
    handle = ok(cu.cuIpcGetMemHandle(device + MIB))
    assert status(cu.cuIpcOpenMemHandle(handle, 1)) == "INVALID_CONTEXT"
    assert in_subprocess(swap_through_ipc, as_bytes(handle), b"pong").value == b"ping"
    assert read(device, 4) == b"pong"


def test_a_vmm_chunk_travels_as_a_descriptor(gpu):
    address = gpu.map(gpu.chunk())
    write(address, b"ping")
    chunk = gpu.own(cu.cuMemRetainAllocationHandle(address), cu.cuMemRelease)
    fd = int(ok(cu.cuMemExportToShareableHandle(chunk, FD, 0)))
    gpu.callback(os.close, fd)
    assert in_subprocess(swap_through_fd, fd, b"pong", fds=[fd]).value == b"ping"
    assert read(address, 4) == b"pong"


@with_gpu
def initialise_after_fork(gpu):
    if not (pid := os.fork()):
        os._exit(int(cu.cuInit(0)[0]))
    return cu.CUresult(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).name


def test_a_forked_child_cannot_use_the_driver():
    assert in_subprocess(initialise_after_fork).value == "CUDA_ERROR_NOT_INITIALIZED"
