"""The posix domain: shared host memory."""

import ctypes
import os
import tempfile

import pytest

import ucx_md
from doubles import sim_cuda
from support.sharing import MIB, contents, descriptors, memfd_mappings, read, write
from support.waiting import eventually
from ucx_md import peers

pytest_plugins = ["support.peer"]

PINNED = "int(cuda.driver().cuMemHostGetDevicePointer(address, 0)[0]) == 0"


@pytest.fixture
def posix():
    with ucx_md.open_domain("posix") as domain:
        yield domain


def test_a_key_to_part_of_an_allocation_maps_in_another_process(posix, peer):
    memh = posix.mem_alloc(3 * MIB, alignment=2 * MIB)
    write(memh.address + MIB, b"ping")
    code = """
        posix = ucx_md.open_domain("posix")
        rkey = posix.rkey_unpack(key)
        address = posix.rkey_ptr(rkey)
    """
    peer(code, key=posix.mkey_pack(memh, memh.address + MIB, 4))
    assert memh.address % (2 * MIB) == 0
    assert peer("address % (2 * MIB), read(address, 4)") == (MIB, b"ping")
    peer("write(address, b'pong')")
    assert read(memh.address + MIB, 4) == b"pong"
    posix.mem_free(memh)
    assert peer("read(address, 4)") == b"pong"
    peer("posix.rkey_release(rkey)")
    with pytest.raises(ucx_md.StaleError):
        peer("posix.rkey_unpack(key)")


def test_memory_from_mem_alloc_can_be_exported(posix, peer):
    memh = posix.mem_alloc(100)
    write(memh.address, b"ping")
    with ucx_md.register(ucx_md.Span(memh.address, 4), domains=()) as registration:
        assert peer("contents(ucx_md.attach(key))", key=registration.export()) == b"ping"


def test_a_free_returns_the_descriptor_and_the_mapping(posix):
    posix.mkey_pack(first := posix.mem_alloc(1))
    before = descriptors(), memfd_mappings()
    key = posix.mkey_pack(memh := posix.mem_alloc(MIB))
    posix.mem_free(memh)
    assert descriptors() <= before[0]
    assert memfd_mappings() <= before[1]
    with pytest.raises(ucx_md.StaleError):
        posix.rkey_unpack(key)
    posix.mem_free(first)


def test_no_holder_of_the_descriptor_can_resize_the_memory(posix):
    memh = posix.mem_alloc(MIB)
    with open(peers.fetch(posix.pack(memh.handle, memh._span)[16:]), "r+b") as file:
        for size in 0, 2 * MIB:
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_an_unsealed_file_is_not_mapped(posix):
    with open(ctypes.CDLL(None).memfd_create(b"unsealed", 0), "r+b") as file:
        file.truncate(4096)
        offer = peers.Offer(lambda _: os.dup(file.fileno()))
        data = (4096).to_bytes(8, "little") * 2 + offer.ticket
        with pytest.raises(ucx_md.UnreachableError, match="sealed"):
            posix.unpack(data, ucx_md.Span(4096, 1))


def test_a_range_outside_the_segment_is_refused(posix):
    memh = posix.mem_alloc(4096)
    with pytest.raises(ucx_md.InvalidParamError, match="altered"):
        posix.unpack(posix.pack(memh.handle, memh._span), ucx_md.Span(memh.address, 1 << 20))


def test_more_than_the_machine_has_is_refused(posix):
    with pytest.raises(ucx_md.OutOfMemoryError):
        posix.mem_alloc(1 << 50)


def test_running_out_of_descriptors_suggests_a_pool(spawn):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        kept = []
        try:
            while True:
                kept.append(ucx_md.alloc(1, shared=True, domains=()))
        except ucx_md.OutOfMemoryError as error:
            found = error.limit, "Pool" in str(error)
        found
    """
    assert spawn()(code) == ("descriptors", True)


def test_it_needs_no_gpu_and_leaves_no_file_after_a_kill(spawn, tmp_path):
    def ours():
        folders = "/dev/shm", tempfile.gettempdir()
        return {name for folder in folders for name in os.listdir(folder) if "ucx_md-" in name}

    before = ours()
    exporter, importer = (spawn(CUDA_VISIBLE_DEVICES="", TMPDIR=str(tmp_path)) for _ in range(2))
    key = exporter("b = ucx_md.alloc('32M', shared=True); write(b.address, b'ping'); b.export()")
    assert importer("view = ucx_md.attach(key); read(view.address, 4)", key=key) == b"ping"
    assert exporter("b.domains") == ()
    exporter.kill()
    importer("view.close()")
    assert eventually(lambda: importer("memfd_mappings()") == 0)
    assert (ours(), os.listdir(tmp_path)) == (before, [])


def test_both_sides_can_pin_it_for_cuda(peer, other):
    key = other(
        "buffer = ucx_md.alloc(MIB, shared=True); address = buffer.address; buffer.export()"
    )
    code = """
        view = ucx_md.attach(key, domains=["cuda_copy"])
        address = view.address
        gpu = Malloc(MIB)
        write(gpu.address, b"\\7" * MIB)
        ucx_md.copy(view, gpu.span())
        view.domains
    """
    assert peer(code, key=key) == ("cuda_copy",)
    pinned = f"with cuda.context(0): pinned = {PINNED}\npinned"
    assert peer(pinned)
    assert other(pinned)
    assert contents(ucx_md.attach(key)) == b"\7" * MIB
    peer("view.close()")
    assert eventually(lambda: not peer(pinned))
    other("buffer.close()")


def test_attach_pins_the_blocks_and_not_the_pool_between_them(peer):
    with ucx_md.Pool(16 << 20, shared=True, domains=()) as pool:
        ends = [pool.buffer.view(4096, "uint8", at) for at in (0, 15 << 20)]
        with ucx_md.register_many(ends, domains=()) as registrations:
            code = """
                views = ucx_md.attach_many(key, domains=["cuda_copy"])
                [cuda.pinned_range(view.address)[1] - view.address for view in views]
            """
            assert peer(code, key=registrations.export()) == [4096, 4096]


def test_a_portable_build_of_python_is_enough(spawn):
    code = """
        import fcntl
        for module, prefixes in (os, ("memfd_", "MFD_", "eventfd", "EFD_")), (fcntl, "F_SEAL"):
            for name in [name for name in vars(module) if name.startswith(prefixes)]:
                delattr(module, name)
        memory = Shared()
        write(memory.address, b"ping")
        register(memory, 0, 4).export()
    """
    assert contents(ucx_md.attach(spawn()(code))) == b"ping"


def test_export_waits_for_a_download_that_is_still_queued(gpu):
    stream = gpu.stream()
    with ucx_md.alloc(MIB, shared=True) as host, ucx_md.alloc(MIB, mem_type="cuda") as device:
        ucx_md.copy(device, b"7" * MIB)
        sim_cuda.stall(stream, 0.3)
        ucx_md.copy(host, device, stream=stream)
        with ucx_md.attach(host.export()) as seen:
            assert bytes(seen) == b"7" * MIB
