"""Queued copies: what the caller waits for, `Transfer`, and what a profiler sees."""

import os
import pickle
import shutil
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cu

import doubles
import ucx_md
from doubles import sim_cuda
from support import command
from support.copies import Memory, noise
from support.driver import MIB, ok, status, with_gpu
from support.layouts import Layout
from support.paths import TESTS
from support.processes import in_subprocess
from support.waiting import eventually


def is_busy(stream):
    return status(cu.cuStreamQuery(stream)) == "NOT_READY"


def test_small_pageable_sources_are_read_at_once_and_delivered_in_stream_order(gpu):
    stream, device = gpu.stream(), Memory(gpu, "device", 8192, 1)
    pinned, pageable = Memory(gpu, "pinned", 8192, 2), Memory(gpu, "pageable", 8192, 3)
    column = Layout.of(lambda a: a[:, 1], (1000, 4), 1)
    dsts = [device.part(0, 4), device.part(100, 1000), pinned.part(0, 4), device.part(4096)]
    srcs = [
        pageable.part(9, 4),
        column.over(pageable.array),
        pageable.part(0, 4),
        pinned.part(4096),
    ]
    ucx_md.copy(dsts, srcs, stream=stream).wait()  # This allocates staging and loads the kernels.
    pageable.array[:] = sent = noise(8192, 4)
    before = pinned.array[:4].copy()
    sim_cuda.stall(stream, 0.5)
    ok(cu.cuMemsetD8Async(device.address, 9, 8192, stream))
    transfer = ucx_md.copy(dsts, srcs, stream=stream)
    pageable.array[:] = 0
    assert np.array_equal(pinned.array[:4], before) and is_busy(stream)
    transfer.wait()
    device.expected[:] = 9
    device.expected[:4], device.expected[100:1100] = sent[9:13], sent[1:4000:4]
    device.expected[4096:], pinned.expected[:4] = pinned.expected[4096:], sent[:4]
    device.check()
    pinned.check()


@pytest.mark.parametrize("kind", ["device", "pinned"])
@pytest.mark.parametrize(("start", "ours"), [(0, False), (0, True), (4096, True)])
def test_a_source_that_is_partly_pinned_is_read_in_stream_order(gpu, start, ours, kind):
    stream, filler = gpu.stream(), Memory(gpu, "device", 4096, 1)
    source, dst = Memory(gpu, "pageable", 3 * 4096, 2), Memory(gpu, kind, 3 * 4096, 3)
    part = source.part(start, 4096)
    if ours:
        gpu.enter_context(ucx_md.register(part, extent="exact"))
    else:
        gpu.register(source.address + start, 4096)
    ucx_md.copy(dst.part(), source.part(), stream=stream).wait()  # This allocates staging.
    sim_cuda.stall(stream, 0.2)
    ucx_md.copy(part, filler.part(), stream=stream)
    ucx_md.copy(dst.part(), source.part(), stream=stream).wait()
    source.expected[start : start + 4096] = filler.expected
    dst.expected = source.expected
    dst.check()


def test_more_queued_pageable_sources_than_staging_holds_all_arrive(gpu):
    stream, device = gpu.stream(), Memory(gpu, "device", 50 * MIB, 1)
    device.expected, source = noise(50 * MIB, 2), np.empty(MIB, np.uint8)
    sim_cuda.stall(stream, 0.3)
    for start in range(0, 50 * MIB, MIB):
        source[:] = device.expected[start : start + MIB]
        transfer = ucx_md.copy(device.part(start, MIB), source, stream=stream)
    transfer.wait()
    device.check()


@with_gpu
def small_copy_overtakes_a_large_one(gpu):
    large = Memory(gpu, "device", 80 * MIB, 1), Memory(gpu, "pageable", 80 * MIB, 2)
    small = Memory(gpu, "device", 2 * MIB, 3), Memory(gpu, "pageable", 2 * MIB, 4)
    ucx_md.copy(large[0].part(), large[1].part())
    # That made a stream for staging. The next large copy stalls there, with the threads in hand.
    sim_cuda.stall(stalled := sim_cuda.newest_stream(), 2)
    before = sim_cuda.calls("cuMemcpyAsync")
    other = threading.Thread(target=ucx_md.copy, args=[each.part() for each in large])
    other.start()
    assert eventually(lambda: sim_cuda.calls("cuMemcpyAsync") > before)
    assert ucx_md.copy(small[0].part(), small[1].part()).path == "staged"
    overtook = is_busy(stalled)
    other.join()
    for dst, src in (large, small):
        dst.expected = src.expected
        dst.check()
    return overtook


@pytest.mark.sim_gpu
def test_a_small_copy_does_not_wait_for_a_large_one():
    assert in_subprocess(small_copy_overtakes_a_large_one).value


@with_gpu
def copy_small_after_a_refusal(gpu):
    device, host = Memory(gpu, "device", 16 * MIB, 1), Memory(gpu, "pageable", 16 * MIB, 2)
    ucx_md.copy(device.part(0, MIB), host.part(0, MIB))
    sim_cuda.fail("cuMemHostAlloc", cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, times=-1)
    with pytest.raises(ucx_md.OutOfMemoryError):
        ucx_md.copy(device.part(), host.part())
    for start in range(0, 16 * MIB, MIB):
        ucx_md.copy(device.part(start, MIB), host.part(start, MIB))
    device.expected = host.expected
    device.check()


@pytest.mark.sim_gpu
def test_small_copies_keep_their_staging_after_a_large_one_found_no_room():
    in_subprocess(copy_small_after_a_refusal)


def interrupt_soon():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("ending", [TimeoutError, KeyboardInterrupt])
def test_a_wait_ends_early_and_the_copy_goes_on_with_its_buffers(gpu, ending):
    stream, device, source = gpu.stream(), Memory(gpu, "device", MIB, 1), noise(MIB, 2)
    alive, device.expected = weakref.ref(source), source.copy()
    with ucx_md.register(source):
        sim_cuda.stall(stream, 1)
        transfer = ucx_md.copy(device.part(), source, stream=stream)
    del source
    if ending is KeyboardInterrupt:
        interrupt_soon()
    with pytest.raises(ending):
        transfer.wait(0.01 if ending is TimeoutError else None)
    assert is_busy(stream) and alive() is not None and not transfer.done()
    transfer.wait(timeout=30)
    assert transfer.nbytes == MIB and eventually(lambda: alive() is None)
    device.check()


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ucx_md.InvalidParamError, match="timeout"):
        ucx_md.copy(bytearray(1), b"x").wait(timeout)


def test_a_transfer_can_come_back_from_a_process_pool_once_it_has_run(gpu):
    stream, device, host = gpu.stream(), Memory(gpu, "device", 64, 1), Memory(gpu, "pinned", 64, 2)
    sim_cuda.stall(stream, 0.5)
    transfer = ucx_md.copy(device.part(), host.part(), stream=stream)
    with pytest.raises(TypeError, match="wait for it"):
        pickle.dumps(transfer)
    transfer.wait()
    twin = pickle.loads(pickle.dumps(transfer))
    assert (twin.path, twin.nbytes, twin.done()) == ("direct", 64, True)


@with_gpu
def growth_over_transfers(gpu, count):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    stream, sizes = int(gpu.stream()), []
    dst, src = ucx_md.alloc(64, mem_type="cuda"), Memory(gpu, "pinned", 64, 1).part()
    references = sys.getrefcount(src)
    for _ in range(10):
        for _ in range(count // 10):
            ucx_md.copy(dst, src, stream=stream)
        assert eventually(lambda: sys.getrefcount(src) == references)
        sizes.append(resident())
    return sizes[-1] - sizes[1]


def test_a_million_transfers_that_nobody_waits_for_leak_nothing():
    # The smallest leak, of 32 bytes each, would come to 25 MB.
    assert in_subprocess(growth_over_transfers, 1_000_000).value < 20 * MIB


PROFILED = """
import ucx_md
from support.copies import Memory
from support.driver import Gpu
ucx_md.copy(bytearray(5), b"12345")
with Gpu() as gpu:
    ucx_md.copy(Memory(gpu, "device", 4096, 1).part(), Memory(gpu, "pinned", 4096, 2).part())
"""


def test_a_profiler_sees_each_copy_as_a_range_with_its_path_and_size():
    profiler = doubles.build("libprofiler.so", [TESTS / "doubles" / "nvtx_profiler.c"])
    output = command.python(PROFILED, path=TESTS, NVTX_INJECTION64_PATH=str(profiler)).stdout
    assert output == "push ucx_md memmove 5 B\npop\npush ucx_md direct 4096 B\npop\n"


@pytest.mark.real_gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_nsight_finds_a_copys_kernel_by_its_range():
    program = PROFILED.replace("4096, 2).part())", "4096, 2).part()[::-1])")
    ncu = ("ncu", "--clock-control=none", "--nvtx", "--metrics=launch__grid_size")
    output = command.run(*ncu, sys.executable, "-c", program, path=TESTS).stdout
    assert "ucx_md kernel 4096 B" in output, output
