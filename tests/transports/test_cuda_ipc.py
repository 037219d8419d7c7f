"""The cuda_ipc domain: allocators, devices and fabric handles."""

import ctypes
import gc
import os
import sys

import pytest

import ucx_md
from doubles import sim_cuda
from support import command
from support.sharing import CHUNK, FABRIC, MIB, Malloc, Vmm, is_mapped, read, register, write
from support.waiting import eventually
from ucx_md import cuda
from ucx_md._share import keys

pytest_plugins = ["support.peer"]

UNPACK = (
    "ipc = ucx_md.open_domain('cuda_ipc'); rkey = ipc.rkey_unpack(key); at = ipc.rkey_ptr(rkey)"
)


@pytest.fixture
def ipc():
    with ucx_md.open_domain("cuda_ipc") as domain:
        yield domain


@pytest.mark.parametrize("make", [lambda: Malloc(3 * CHUNK), lambda: Vmm(3)], ids=["malloc", "vmm"])
def test_a_packed_range_maps_at_its_offset_and_goes_with_its_last_key(ipc, peer, make):
    memory, data = make(), os.urandom(2 * CHUNK)
    write(memory.address + 300, data)
    memh = ipc.mem_reg(memory.address + 100, memory.size - 100)
    peer(UNPACK, key=ipc.mkey_pack(memh, memory.address + 300, len(data)))
    assert peer("twin = ipc.rkey_unpack(key); ipc.rkey_ptr(twin) == at")
    peer("ipc.rkey_release(twin)")
    assert peer("read(at, 2 * CHUNK)") == data
    assert not peer("ipc.rkey_release(rkey); is_mapped(at)")
    ipc.mem_dereg(memh)


def test_small_allocations_of_one_page_keep_apart(peer):
    memories = [Malloc(512) for _ in range(3)]
    for index, memory in enumerate(memories):
        write(memory.address, bytes([index]) * 512)
    with ucx_md.register_many([memory.span() for memory in memories]) as registrations:
        peer("views = ucx_md.attach_many(key)", key=registrations.export())
    peer("views.pop(0).close(); time.sleep(0.05); ucx_md.flush()")
    assert peer("[*map(contents, views)]") == [b"\1" * 512, b"\2" * 512]


@pytest.mark.parametrize("make", [Malloc, Vmm])
def test_a_key_to_freed_memory_is_stale_in_its_own_process(ipc, make):
    memory = make()
    key = ipc.mkey_pack(ipc.mem_reg(memory.address, 64))
    assert ipc.rkey_ptr(ipc.rkey_unpack(key)) == memory.address
    del memory
    successor = make()
    with pytest.raises(ucx_md.StaleError):
        ipc.rkey_unpack(key)
    assert is_mapped(successor.address)


def test_more_chunks_than_descriptors_travel(spawn):
    memory, importer = Vmm(200), spawn()
    write(memory.address + memory.size - 4, b"last")
    code = """
        import resource
        with cuda.context(0):
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 40,) * 2)
        view = ucx_md.attach(key)
        read(view.address + view.length - 4, 4)
    """
    with register(memory) as registration:
        assert importer(code, key=registration.export()) == b"last"


def test_an_allocation_is_rounded_aligned_and_freed(ipc):
    memh = ipc.mem_alloc(CHUNK + 1, mem_type="cuda", alignment=8 * MIB)
    assert (memh.length, memh.address % (8 * MIB)) == (2 * CHUNK, 0)
    write(memh.address + memh.length - 4, b"last")
    assert read(memh.address + memh.length - 4, 4) == b"last"
    ipc.mem_free(memh)
    assert not is_mapped(memh.address)


def test_a_full_gpu_is_named():
    with pytest.raises(ucx_md.OutOfMemoryError) as error:
        ucx_md.alloc(1 << 42, mem_type="cuda", shared=True)
    assert (error.value.limit, error.value.requested) == ("gpu", 1 << 42)


@pytest.mark.sim_gpu
@pytest.mark.parametrize("call", ["cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"])
def test_a_failed_allocation_keeps_nothing(ipc, call):
    cuda.driver()
    before = sim_cuda.device_bytes_used()
    sim_cuda.fail(call, 999)
    with pytest.raises(ucx_md.DriverError, match=call):
        ipc.mem_alloc(64 * MIB, mem_type="cuda", device=0)
    assert sim_cuda.device_bytes_used() <= before


@pytest.mark.parametrize(
    ("make", "allocator"),
    [
        (lambda: Malloc(call=("cuMemAllocManaged", 1)), "cudaMallocManaged"),
        (lambda: Malloc(call=("cuMemAllocAsync", 0)), "cudaMallocAsync"),
        (lambda: Vmm(handle_type=0), "cuMemCreate"),
    ],
    ids=["managed", "pool", "vmm"],
)
def test_memory_that_cannot_be_shared_is_refused_with_allocator_and_remedy(make, allocator):
    with (
        register(make()) as registration,
        pytest.raises(ucx_md.UnsupportedError, match=f"{allocator}.*shared=True"),
    ):
        registration.export()


@pytest.mark.parametrize("make", [Malloc, Vmm])
def test_attached_memory_cannot_be_exported_again(peer, make):
    with register(make()) as registration, pytest.raises(ucx_md.UnsupportedError, match="pass on"):
        peer("ucx_md.attach(key).export()", key=registration.export())


@pytest.mark.sim_gpu
@pytest.mark.parametrize("make", [Malloc, Vmm])
def test_memory_arrives_on_the_gpu_with_the_same_uuid(spawn, make):
    memory = make(device=1)
    write(memory.address, b"ping")
    code = "view = ucx_md.attach(key, device=device); view.device, contents(view)"
    with register(memory, 0, 4) as registration:
        key = registration.export()
        swapped, blind = spawn(CUDA_VISIBLE_DEVICES="1,0"), spawn(CUDA_VISIBLE_DEVICES="0")
        assert swapped(code, key=key, device=None) == (0, b"ping")
        assert swapped("cuda.call('cuDevicePrimaryCtxGetState', 1)[1]") == 0
        assert swapped("ucx_md.attach(key, device=1).device") == 1
        with pytest.raises(ucx_md.UnreachableError, match="CUDA_VISIBLE_DEVICES"):
            blind(code, key=key, device=None)
        with pytest.raises(ucx_md.InvalidParamError, match="no GPU 5"):
            swapped(code, device=5)
        with ucx_md.attach(key, device=0) as view, cuda.context(0):
            cuda.call("cuMemcpyDtoH", data := bytearray(4), view.address, 4)
            assert (view.device, data) == (0, b"ping")


@pytest.mark.sim_gpu
def test_a_set_opens_each_allocation_once_and_a_second_export_opens_none(peer):
    memories = [Malloc() for _ in range(3)]
    spans = [each.span(at, 256) for each in memories for at in range(0, MIB, MIB // 4)]
    code = """
        from doubles import sim_cuda
        before = sim_cuda.calls("cuIpcOpenMemHandle")
        len(ucx_md.attach_many(key)), sim_cuda.calls("cuIpcOpenMemHandle") - before
    """
    with ucx_md.register_many(spans) as first, ucx_md.register_many(spans) as second:
        assert peer(code, key=first.export()) == (12, 3)
        assert peer(code, key=second.export()) == (12, 0)


@pytest.mark.sim_gpu
def test_idle_mappings_give_way_when_the_driver_refuses_a_new_one(peer):
    with register(Malloc()) as first, register(Malloc()) as second:
        peer("from doubles import sim_cuda; ucx_md.attach(key).close()", key=first.export())
        assert eventually(lambda: peer("len(ucx_md._share.mappings.current().idle)"))
        code = "sim_cuda.fail('cuIpcOpenMemHandle', 208); ucx_md.attach(key).length"
        assert peer(code, key=second.export()) == CHUNK


@pytest.mark.sim_gpu
def test_an_attach_waits_out_an_unmap_in_the_background_that_is_in_its_way(spawn):
    importer = spawn()
    code = """
        import threading
        from doubles import sim_cuda
        domain, closing = ucx_md._domains.discovery.shared("cuda_ipc"), threading.Event()
        def release(handle, original=domain.release):
            sim_cuda.fail("cuIpcOpenMemHandle", 208, times=-1)  # ALREADY_MAPPED
            closing.set()
            time.sleep(0.3)
            original(handle)
            sim_cuda.clear_failures()
        domain.release = release
    """
    with register(Malloc()) as second:
        with register(Malloc()) as first:
            importer(code)
            importer("ucx_md.attach(key).close()", key=first.export())
        assert importer("closing.wait(); ucx_md.attach(key).length", key=second.export()) == CHUNK


@pytest.mark.sim_gpu
def test_a_key_leaves_out_the_chunks_between_its_buffers(peer):
    memory = Vmm(3)
    write(memory.address, b"head"), write(memory.address + 2 * CHUNK, b"tail")
    ends = [memory.span(0, 4), memory.span(2 * CHUNK, 4)]
    with ucx_md.register(memory.span(), domains="cuda_ipc"):
        registrations = ucx_md.register_many(ends, domains="cuda_ipc")
    with registrations:
        peer("views = ucx_md.attach_many(key)", key=registrations.export())
    assert peer("[*map(contents, views)]") == [b"head", b"tail"]
    assert eventually(lambda: not peer("is_mapped(views[0].address + CHUNK)"))


@pytest.mark.sim_gpu
def test_memory_that_another_library_mapped_is_refused_with_the_remedy(peer):
    memory = Malloc()
    with cuda.context(0):
        handle = cuda.call("cuIpcGetMemHandle", memory.address)
    code = """
        handle = cuda.driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), data, 64)
        with cuda.context(0):
            address = int(cuda.call("cuIpcOpenMemHandle", handle, 1))
            try:
                with ucx_md.register(ucx_md.Span(address, 8)) as registration:
                    registration.export()
            finally:
                cuda.call("cuIpcCloseMemHandle", address)
    """
    with pytest.raises(ucx_md.UnsupportedError, match="in the process that allocated it"):
        peer(code, data=ctypes.string_at(handle.getPtr(), 64))


def test_fabric_by_name_without_an_imex_channel_says_so():
    with ucx_md.open_domain("cuda_ipc", fabric=True) as domain:
        memory = Malloc()
        with pytest.raises(ucx_md.UnsupportedError, match="IMEX"):
            domain.mkey_pack(domain.mem_reg(memory.address, 64))
        if os.path.isdir("/dev/nvidia-caps-imex-channels") and not sim_cuda.active():
            pytest.skip("this machine may have an IMEX channel")
        with pytest.raises(ucx_md.UnsupportedError, match="IMEX"):
            domain.mem_alloc(1, mem_type="cuda")


def test_a_wrong_fabric_option_is_named(monkeypatch):
    monkeypatch.setenv("UCXMD_CUDA_IPC_FABRIC", "sometimes")
    with pytest.raises(ucx_md.InvalidParamError, match=r"UCXMD_CUDA_IPC_FABRIC.*auto"):
        ucx_md.open_domain("cuda_ipc")


@pytest.mark.sim_gpu
def test_chunks_with_only_fabric_handles_travel_between_those_on_the_channel(spawn, peer):
    exporter, importer = spawn(SIM_CUDA_FABRIC="1"), spawn(SIM_CUDA_FABRIC="1")
    code = """
        memory = Vmm(2, kind)
        write(memory.address + CHUNK - 2, b"ping")
        register(memory, CHUNK - 2, 4).export()
    """
    key = exporter(code, kind=FABRIC)
    assert importer("contents(ucx_md.attach(key))", key=key) == b"ping"
    with pytest.raises(ucx_md.UnreachableError, match="IMEX"):
        peer("ucx_md.attach(key)", key=key)
    # The package's own memory has a descriptor too.
    key = exporter("ucx_md.alloc(5, mem_type='cuda', shared=True).export()")
    assert peer("ucx_md.attach(key).length", key=key) == 5


@pytest.mark.sim_gpu
def test_a_failure_to_unmap_an_allocation_is_reported():
    with ucx_md.open_domain("cuda_ipc") as domain:
        memory = domain.mem_alloc(CHUNK, mem_type="cuda")
        gc.collect()  # or a finalizer of an earlier test's memory may meet the failure
        sim_cuda.fail("cuMemUnmap", 999)
        with pytest.raises(ucx_md.DriverError, match="cuMemUnmap"):
            domain.mem_free(memory)


@pytest.mark.sim_gpu
@pytest.mark.parametrize("make", [Malloc, Vmm])
def test_memory_attached_for_another_gpu_is_used_only_from_a_gpu_with_access(spawn, make):
    memory, data = make(), bytes(range(256))
    write(memory.address, data)
    code = """
        view = ucx_md.attach(key, device=1)
        copies = []
        for device in 0, 1:
            target = ucx_md.alloc(48, mem_type="cuda", device=device)
            blocks = {"dst_blocks": [0, 1, 2], "src_blocks": [9, 2, 5], "block_bytes": 16}
            copies.append((ucx_md.copy_blocks(target, view, **blocks).path, contents(target)))
        by_address = ucx_md.query(ucx_md.Span(view.address, 8))
        view.device, ucx_md.query(view).device, by_address.device, copies
    """
    blocks = data[144:160] + data[32:48] + data[80:96]
    with register(memory) as registration:
        found = spawn()(code, key=registration.export())
        assert found == (1, 1, 1, [("direct", blocks), ("kernel", blocks)])
        with ucx_md.attach(registration.export(), device=1) as own:
            assert own.device == ucx_md.query(own).device == 1


@pytest.mark.sim_gpu
def test_a_set_of_chunks_takes_one_connection_and_one_grant_for_each_row(spawn):
    memories, importer = [Vmm(20), Vmm(3)], spawn()
    data = [os.urandom(each.size) for each in memories]
    for memory, each in zip(memories, data, strict=True):
        write(memory.address, each)
    code = """
        from doubles import sim_cuda
        from ucx_md._share import sockets
        made, connect = [], sockets.connect
        sockets.connect = lambda ticket: made.append(ticket) or connect(ticket)
        views = ucx_md.attach_many(key)
        len(made), sim_cuda.calls("cuMemSetAccess"), sim_cuda.calls("cuMemMap")
    """
    with ucx_md.register_many([each.span() for each in memories]) as registrations:
        assert importer(code, key=registrations.export()) == (2, 2, 23)  # one is the lease's
    assert importer("[*map(contents, views)]") == data


def test_chunks_around_one_that_is_mapped_already_are_all_readable(peer):
    memory = Vmm(5)
    write(memory.address, data := os.urandom(memory.size))
    with register(memory, 2 * CHUNK, 4) as middle, register(memory) as whole:
        peer("middle = ucx_md.attach(key)", key=middle.export())
        assert peer("contents(whole := ucx_md.attach(key))", key=whole.export()) == data
    assert peer("middle.address - whole.address") == 2 * CHUNK


@pytest.mark.sim_gpu
@pytest.mark.parametrize("call", ["cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"])
def test_a_batch_that_fails_keeps_nothing_and_can_be_tried_again(spawn, call):
    memory, importer = Vmm(12), spawn()
    write(memory.address, data := os.urandom(memory.size))
    code = """
        import pytest
        from doubles import sim_cuda
        kept = ucx_md.attach(first)
        before = descriptors()
        sim_cuda.fail(call, 999, times=-1)
        with pytest.raises(ucx_md.UnreachableError, match=call) as error:
            ucx_md.attach(key)
        sim_cuda.clear_failures()
        descriptors() - before, is_mapped(kept.address + CHUNK), contents(ucx_md.attach(key))
    """
    with register(memory, 0, 4) as first, register(memory) as whole:
        assert importer(code, first=first.export(), key=whole.export(), call=call) == (
            0,
            False,
            data,
        )


def test_buffers_across_adjacent_chunks_are_one_segment_that_goes_stale_with_any_chunk(peer):
    memory = Vmm(4)
    write(memory.address, data := os.urandom(memory.size))
    starts = range(0, memory.size, MIB)
    with ucx_md.register_many([memory.span(at, 64) for at in starts], domains=()) as registrations:
        key = registrations.export()
        assert len(keys.decode(key).segments) == 1
        found = peer("[*map(contents, ucx_md.attach_many(key))]", key=key)
        assert found == [data[at : at + 64] for at in starts]
        with cuda.context(0):
            cuda.call("cuMemUnmap", memory.address + 2 * CHUNK, CHUNK)
        memory._map(memory.address + 2 * CHUNK)
        with pytest.raises(ucx_md.StaleError):
            peer("ucx_md.attach_many(key)", key=key)


WITHOUT_BINDINGS = """
import ctypes, multiprocessing, sys, time, ucx_md

sys.modules["cuda"] = None  # importing cuda-python now fails
driver = ctypes.CDLL("libcuda.so.1")

def receive(key):
    with ucx_md.attach(key) as view, ucx_md.cuda.context(view.device):
        data = ctypes.create_string_buffer(4)
        assert not driver.cuMemcpyDtoH_v2(data, ctypes.c_uint64(view.address), ctypes.c_size_t(4))
    time.sleep(0.1)
    ucx_md.flush()
    print(data.raw.decode())

if __name__ == "__main__":
    address = ctypes.c_uint64()
    with ucx_md.cuda.context(0):
        assert not driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4))
        assert not driver.cuMemcpyHtoD_v2(address, b"ping", ctypes.c_size_t(4))
    span = ucx_md.Span(address.value, 4, mem_type="cuda", device=0)
    with ucx_md.register(span, domains=()) as held:
        child = multiprocessing.get_context("spawn").Process(target=receive, args=[held.export()])
        child.start()
        child.join()
"""


def test_sharing_cudamalloc_memory_does_not_pay_for_loading_cuda_python(tmp_path):
    (program := tmp_path / "program.py").write_text(WITHOUT_BINDINGS)
    result = command.run(sys.executable, program)
    assert (result.stdout, result.stderr) == ("ping\n", "")
