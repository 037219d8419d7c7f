"""The simulated driver's controls, and what it models that one real GPU cannot confirm."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from doubles import sim_cuda
from support.driver import (
    CHUNK,
    FD,
    GLOBAL,
    KIB,
    MIB,
    Gpu,
    as_bytes,
    ask,
    from_bytes,
    ok,
    read,
    status,
    swap,
    vmm_properties,
    with_gpu,
    write,
)
from support.processes import in_subprocess

pytestmark = pytest.mark.sim_gpu

FABRIC = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
PTX = b".version 7.0\n.target sm_52\n.visible .entry md_copy_tiles() {}\0"


def test_an_injected_failure_hits_the_chosen_calls_and_has_no_effect(gpu):
    host, before = gpu.pages(MIB), sim_cuda.calls("cuMemHostRegister")
    sim_cuda.fail("cuMemHostRegister", cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, after=1, times=2)
    outcomes = [gpu.register(host + i * 10, 10) for i in range(4)]
    assert outcomes == ["SUCCESS", "OUT_OF_MEMORY", "OUT_OF_MEMORY", "SUCCESS"]
    pins = [pin for pin in sim_cuda.host_pins() if host <= pin[0] < host + MIB]
    assert pins == [(host, 10), (host + 30, 10)]
    assert sim_cuda.calls() > sim_cuda.calls("cuMemHostRegister") == before + 4


def test_a_lasting_failure_can_be_cleared(gpu):
    sim_cuda.fail("cuCtxSynchronize", 999, times=-1)
    assert {status(cu.cuCtxSynchronize()) for _ in range(3)} == {"UNKNOWN"}
    sim_cuda.clear_failures()
    assert status(cu.cuCtxSynchronize()) == "SUCCESS"


@pytest.mark.parametrize("name", ["cuMemAloc", "cuMemAlloc_v2", "cuserid"])
def test_controls_refuse_a_name_that_is_not_a_functions(name):
    with pytest.raises(ValueError, match=name):
        sim_cuda.fail(name, 1)
    with pytest.raises(ValueError, match=name):
        sim_cuda.calls(name)


def test_device_memory_is_counted_until_its_free_has_run(gpu):
    stream, before = gpu.stream(), sim_cuda.device_bytes_used(0)
    address = ok(cu.cuMemAllocAsync(3 * MIB, stream))
    sim_cuda.stall(stream, 0.3)
    ok(cu.cuMemFreeAsync(address, stream))
    free, total = ok(cu.cuMemGetInfo())
    assert sim_cuda.device_bytes_used(0) == total - free == before + 4 * MIB
    ok(cu.cuStreamSynchronize(stream))
    assert sim_cuda.device_bytes_used(0) == before


def test_a_device_page_can_be_mapped_for_the_cpu(gpu):
    page, fd, offset, buffer_id = 64 * KIB, ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint64()
    address = gpu.alloc(CHUNK) + page
    outputs = map(ctypes.byref, (fd, offset, buffer_id))
    backing = ctypes.CDLL(sim_cuda.SONAME).sim_device_backing
    assert backing(ctypes.c_uint64(address), ctypes.c_uint64(page), *outputs) == 0
    gpu.callback(os.close, fd.value)
    with mmap.mmap(fd.value, page, offset=offset.value) as mapping:
        mapping[:3] = b"bar"
    assert read(address, 3) == b"bar"
    assert [buffer_id.value] == ask(address, "BUFFER_ID")


@with_gpu
def list_devices(gpu):
    devices = range(ok(cu.cuDeviceGetCount()))
    return [
        (bytes(ok(cu.cuDeviceGetUuid(i)).bytes), ok(cu.cuDeviceGetPCIBusId(13, i))[:12])
        for i in devices
    ]


def test_devices_keep_their_identity_when_renumbered():
    devices = in_subprocess(list_devices, SIM_CUDA_DEVICES="3").value
    assert len({uuid for uuid, _ in devices}) == len({bus for _, bus in devices}) == 3
    assert in_subprocess(list_devices, CUDA_VISIBLE_DEVICES="1,0").value == [devices[1], devices[0]]


def test_copies_reach_a_second_device(gpu):
    near = gpu.alloc(8)
    write(near, b"abcdefgh")
    with Gpu(1) as peer:
        far = peer.alloc(8)
        assert ok(cu.cuDeviceCanAccessPeer(1, 0))
        ok(cu.cuMemcpyPeerAsync(far, peer.context, near, gpu.context, 8, 0))
        ok(cu.cuMemcpyPeerAsync(near, gpu.context, far + 4, peer.context, 4, 0))
        ok(cu.cuMemsetD8Async(far, ord("-"), 2, 0))
        assert (read(far, 8), ask(far, "DEVICE_ORDINAL")) == (b"--cdefgh", [1])
    assert read(near, 8) == b"efghefgh"


def test_peer_access_is_enabled_only_once(gpu):
    with Gpu(1):
        enabled = [status(cu.cuCtxEnablePeerAccess(gpu.context, 0)) for _ in range(2)]
    assert enabled == ["SUCCESS", "PEER_ACCESS_ALREADY_ENABLED"]


@with_gpu
def reset_second_device(gpu):
    assert ok(cu.cuDevicePrimaryCtxGetState(1)) == (0, 0)
    ok(cu.cuDevicePrimaryCtxSetFlags(1, 4))
    ok(cu.cuCtxSetCurrent(context := ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(1))))))
    assert (int(ok(cu.cuCtxGetDevice())), ok(cu.cuCtxGetFlags())) == (1, 4)
    ok(cu.cuCtxSetFlags(0x80))
    assert ok(cu.cuDevicePrimaryCtxGetState(1)) == (0x80, 1)
    first_id = ok(cu.cuCtxGetId(context))
    ok(cu.cuMemHostRegister(gpu.pages(8), 8, 0))
    ok(cu.cuDevicePrimaryCtxReset(1))
    outcome = status(cu.cuMemAlloc(8))
    assert ok(cu.cuCtxGetId(ok(cu.cuDevicePrimaryCtxRetain(1)))) != first_id
    return outcome, sim_cuda.host_pins()


def test_a_reset_ends_a_context_and_its_pins():
    assert in_subprocess(reset_second_device).value == ("CONTEXT_IS_DESTROYED", [])


def test_a_stream_knows_its_context(gpu):
    peer = gpu.enter_context(Gpu(1))
    stream = peer.stream()
    assert int(ok(cu.cuStreamGetCtx(stream))) == int(peer.context)


def test_the_driver_describes_itself(gpu):
    code = cu.CUresult.CUDA_ERROR_NOT_READY
    assert ok(cu.cuGetErrorName(code)) == code.name.encode()
    assert b"simulated" in ok(cu.cuGetErrorString(code))
    assert ok(cu.cuDeviceGetName(32, 0)).startswith(b"Simulated GPU")
    assert ok(cu.cuDeviceTotalMem(0)) == ok(cu.cuMemGetInfo())[1]
    assert ok(cu.cuDriverGetVersion()) == 13000


def test_a_mapping_reports_its_properties(gpu):
    address = gpu.map(chunk := gpu.chunk())
    properties = ok(cu.cuMemGetAllocationPropertiesFromHandle(chunk))
    assert properties.requestedHandleTypes == FD
    assert ask(address, "ACCESS_FLAGS") == [3]


def test_pinned_memory_is_mapped_at_its_own_address(gpu):
    host, read_only = gpu.pinned(8), gpu.pages(8)
    assert gpu.register(read_only, 8, cu.CU_MEMHOSTREGISTER_READ_ONLY) == "SUCCESS"
    assert int(ok(cu.cuMemHostGetDevicePointer(host, 0))) == host
    assert ask(host, "ACCESS_FLAGS") + ask(read_only, "ACCESS_FLAGS") == [3, 1]
    assert status(cu.cuMemcpy(read_only, gpu.alloc(8), 8)) == "INVALID_VALUE"


def test_a_stalled_stream_holds_up_no_other(gpu):
    device, stream = gpu.alloc(8), gpu.stream()
    sim_cuda.stall(0, 0.5)
    ok(cu.cuMemsetD8Async(device, 1, 8, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert status(cu.cuStreamQuery(0)) == "NOT_READY"


def test_threads_copy_through_pins_at_once(gpu):
    def round_trips(_):
        with Gpu() as own:
            size, stream = 100_001, own.stream()
            host, device = own.pages(2 * size), own.alloc(size)
            assert own.register(host, 2 * size) == "SUCCESS"
            for _ in range(50):
                ctypes.memmove(host, data := os.urandom(size), size)
                ok(cu.cuMemcpyAsync(device, host, size, stream))
                ok(cu.cuMemcpyAsync(host + size, device, size, stream))
                ok(cu.cuStreamSynchronize(stream))
                assert ctypes.string_at(host + size, size) == data

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(round_trips, range(8)))


def test_the_legacy_stream_breaks_the_capture_of_a_blocking_one(gpu):
    stream, device = gpu.stream(0), gpu.alloc(8)
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    outcomes = status(cu.cuMemsetD8Async(device, 0, 8, 0)), status(cu.cuStreamEndCapture(stream))
    assert outcomes == ("STREAM_CAPTURE_IMPLICIT", "STREAM_CAPTURE_INVALIDATED")


def launch(*ranges):
    """Launch the kernel on a list of short ranges, each a destination, a source and a length."""
    module = ok(cu.cuModuleLoadData(PTX))
    kernel = ok(cu.cuModuleGetFunction(module, b"md_copy_tiles"))
    # These are the fields of `md_launch`, in md/copy/launch.h.
    fields = (ctypes.c_uint64 * 512)(0, 4096, 0, len(ranges), len(ranges))
    fields[18 : 18 + 3 * len(ranges)] = [word for each in ranges for word in each]
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(fields))
    ok(cu.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 8192, 0, ctypes.addressof(arguments), 0))
    return status(cu.cuCtxSynchronize())


def test_the_kernel_copies_blocks(gpu):
    host, device = gpu.pinned(6), gpu.alloc(6)
    ctypes.memmove(host, b"abcdef", 6)
    assert launch((device + 3, host, 3), (device, host + 3, 3)) == "SUCCESS"
    assert read(device, 6) == b"defabc"


@with_gpu
def launch_on_pageable_memory(gpu):
    return launch((int(ok(cu.cuMemAlloc(1))), gpu.pages(16), 1)), status(cu.cuMemAlloc(8))


def test_a_kernel_fault_is_sticky():
    assert in_subprocess(launch_on_pageable_memory).value == ("ILLEGAL_ADDRESS", "ILLEGAL_ADDRESS")


@with_gpu
def open_memory(gpu, handle):
    return status(cu.cuIpcOpenMemHandle(from_bytes(cu.CUipcMemHandle, handle), 1))


def test_the_ipc_handle_of_freed_memory_does_not_open_its_successor(gpu):
    gpu.alloc(8)
    address = ok(cu.cuMemAlloc(8))
    handle = as_bytes(ok(cu.cuIpcGetMemHandle(address)))
    ok(cu.cuMemFree(address))
    assert gpu.alloc(8) == int(address)
    assert in_subprocess(open_memory, handle).value == "INVALID_VALUE"


def test_a_descriptor_keeps_its_chunk_alive(gpu):
    with Gpu() as exporter:
        chunk = exporter.chunk()
        write(exporter.map(chunk), b"kept")
        fd = int(ok(cu.cuMemExportToShareableHandle(chunk, FD, 0)))
    chunk = gpu.own(cu.cuMemImportFromShareableHandle(fd, FD), cu.cuMemRelease)
    os.close(fd)
    gpu.chunk()
    assert read(gpu.map(chunk), 4) == b"kept"


@with_gpu
def read_after_event(gpu, memory, event):
    address = ok(cu.cuIpcOpenMemHandle(from_bytes(cu.CUipcMemHandle, memory), 1))
    event = ok(cu.cuIpcOpenEventHandle(from_bytes(cu.CUipcEventHandle, event)))
    ok(cu.cuStreamWaitEvent(0, event, 0))
    return read(address, 4)


def test_an_ipc_event_orders_two_processes(gpu):
    flags = cu.CUevent_flags.CU_EVENT_INTERPROCESS | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
    device, stream, event = gpu.alloc(4), gpu.stream(), gpu.event(flags)
    write(device, bytes(4))
    sim_cuda.stall(stream, 1)
    ok(cu.cuMemsetD8Async(device, ord("e"), 4, stream))
    ok(cu.cuEventRecord(event, stream))
    handles = ok(cu.cuIpcGetMemHandle(device)), ok(cu.cuIpcGetEventHandle(event))
    assert in_subprocess(read_after_event, *map(as_bytes, handles)).value == b"eeee"


def team_of_two():
    properties = cu.CUmulticastObjectProp()
    properties.numDevices, properties.size, properties.handleTypes = 2, CHUNK, FD
    return properties


def test_fabric_and_multicast_are_off_by_default(gpu):
    assert status(cu.cuMemCreate(CHUNK, vmm_properties(FABRIC), 0)) == "NOT_PERMITTED"
    assert status(cu.cuMulticastCreate(team_of_two())) == "NOT_SUPPORTED"


@with_gpu
def import_from_fabric(gpu, handle):
    return swap(gpu.map(ok(cu.cuMemImportFromShareableHandle(handle, FABRIC))), b"pong")


@with_gpu
def export_to_fabric(gpu):
    chunk = gpu.chunk(FABRIC)
    write(address := gpu.map(chunk), b"ping")
    handle = as_bytes(ok(cu.cuMemExportToShareableHandle(chunk, FABRIC, 0)))
    return in_subprocess(import_from_fabric, handle).value, read(address, 4)


def test_a_fabric_handle_travels_as_bytes():
    assert in_subprocess(export_to_fabric, SIM_CUDA_FABRIC="1").value == (b"ping", b"pong")


@with_gpu
def join_team(gpu, fd, ready):
    team, chunk = ok(cu.cuMemImportFromShareableHandle(fd, FD)), gpu.chunk()
    ok(cu.cuMulticastAddDevice(team, 0))
    ok(cu.cuMulticastBindAddr(team, 0, own := gpu.map(chunk), CHUNK, 0))
    os.read(ready, 1)
    write(gpu.map(team) + 8, b"all")
    return read(own + 8, 3)


@with_gpu
def lead_team(gpu):
    minimum = cu.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM
    assert ok(cu.cuMulticastGetGranularity(team_of_two(), minimum)) == CHUNK
    team, chunk = gpu.own(cu.cuMulticastCreate(team_of_two()), cu.cuMemRelease), gpu.chunk()
    fd, (ready, signal) = int(ok(cu.cuMemExportToShareableHandle(team, FD, 0))), os.pipe()
    ok(cu.cuMulticastAddDevice(team, 0))
    with ThreadPoolExecutor(1) as thread:
        peer = thread.submit(
            in_subprocess, join_team, fd, ready, fds=[fd, ready], CUDA_VISIBLE_DEVICES="1"
        )
        ok(cu.cuMulticastBindAddr(team, 0, gpu.map(chunk), CHUNK, 0))
        os.write(signal, b".")
    ok(cu.cuMulticastUnbind(team, 0, 0, CHUNK))
    return peer.result().value, read(gpu.map(chunk) + 8, 3)


def test_a_multicast_write_reaches_every_process():
    assert in_subprocess(lead_team, SIM_CUDA_MULTICAST="1").value == (b"all", b"all")
