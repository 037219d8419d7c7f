"""Who keeps what alive, through closes, deaths and forks."""

import gc
import os
import signal
import weakref

import pytest

import ucx_md
from support.sharing import (
    CHUNK,
    KINDS,
    MIB,
    Malloc,
    Shared,
    Vmm,
    contents,
    new_stream,
    register,
    write,
)
from support.waiting import eventually, stays
from ucx_md import cuda

pytest_plugins = ["support.peer"]

EXPORT = """
    memory = KINDS[kind]()
    write(memory.address, b"live")
    registration = register(memory, 0, 4)
    registration.export()
"""
MAPPED = "memfd_mappings() > before if kind == 'host' else is_mapped(address)"
LINGER = """
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    child
"""


@pytest.mark.parametrize("kind", KINDS)
def test_the_owner_lives_until_the_last_view_of_the_last_importer_is_gone(peer, kind):
    memory = KINDS[kind]()
    alive = weakref.ref(memory)
    write(memory.address, b"live")
    with register(memory, 0, 4) as registration:
        key = registration.export()
        peer("first = ucx_md.attach(key); part = ucx_md.attach(key).view(2, 'uint8')", key=key)
    del memory
    with pytest.raises(ucx_md.StaleError, match="closed the export"):
        peer("ucx_md.attach(key)")
    peer("first.close()")
    assert stays(alive)
    assert peer("contents(part)") == b"li"
    peer("del part")
    assert eventually(lambda: alive() is None)


def test_an_export_outlives_its_references_and_one_never_attached_ends_with_its_close():
    memory = Shared()
    alive = weakref.ref(memory)
    with register(memory) as registration:
        registration.export()
    key = memory.buffer.view(4, "int16").export()
    del memory
    assert alive() is None
    gc.collect()
    assert ucx_md.attach(key).shape == (4,)


def test_a_pool_does_not_reuse_a_block_under_an_importers_view(peer):
    with ucx_md.Pool(MIB, shared=True, domains=()) as pool:
        with pool.alloc(MIB) as block:
            peer("view = ucx_md.attach(key)", key=block.export())
        with pytest.raises(ucx_md.OutOfMemoryError):
            pool.alloc(MIB)
        peer("view.close()")

        def fits():
            try:
                return pool.alloc(MIB).length
            except ucx_md.OutOfMemoryError:
                return False

        assert eventually(fits)


@pytest.mark.parametrize("kind", ["host", "malloc", "vmm"])
def test_an_idle_mapping_stays_until_its_export_closes(peer, kind):
    assert eventually(lambda: peer("ucx_md.flush(); memfd_mappings()") == 0)
    with register(KINDS[kind]()) as registration:
        code = "before = memfd_mappings(); address = ucx_md.attach(key).address"
        peer(code, key=registration.export(), kind=kind)
        assert not eventually(lambda: not peer(MAPPED), 0.4)
    assert eventually(lambda: not peer(MAPPED))


def test_flush_drops_idle_mappings(peer):
    with register(Malloc()) as registration:
        peer("address = ucx_md.attach(key).address", key=registration.export())
        assert eventually(lambda: not peer("ucx_md.flush(); is_mapped(address)"))


@pytest.mark.parametrize("kind", ["host", "malloc", "vmm"])
def test_views_survive_a_killed_exporter_and_idle_mappings_do_not(spawn, kind):
    exporter, peer = spawn(), spawn()
    used = exporter(EXPORT, kind=kind)
    idle = exporter(EXPORT)
    code = """
        view = ucx_md.attach(used)
        before = memfd_mappings()
        address = ucx_md.attach(idle).address
    """
    peer(code, used=used, idle=idle, kind=kind)
    exporter.kill()
    with pytest.raises(ucx_md.UnreachableError, match="exited"):
        peer("ucx_md.attach(used)")
    assert eventually(lambda: not peer(MAPPED))
    assert peer("contents(view)") == b"live"


def test_a_killed_importer_lets_go_even_if_its_forked_child_lives(spawn):
    memory, importer = Shared(), spawn()
    alive = weakref.ref(memory)
    with register(memory) as registration:
        importer("view = ucx_md.attach(key)", key=registration.export())
    del memory
    child = importer(LINGER)
    try:
        assert stays(alive)
        importer.kill()
        assert eventually(lambda: alive() is None)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_does_not_keep_a_killed_exporters_socket_open(spawn):
    exporter = spawn()
    key = exporter(EXPORT, kind="host")
    view = ucx_md.attach(key)
    child = exporter(LINGER)
    try:
        exporter.kill()
        with pytest.raises(ucx_md.UnreachableError, match="exited"):
            ucx_md.attach(key)
    finally:
        os.kill(child, signal.SIGKILL)
    assert contents(view) == b"live"


def test_a_forked_child_releases_nothing_of_its_parents_and_shares_by_itself(spawn):
    parent = spawn()
    key = parent(EXPORT, kind="host")
    code = """
        view = ucx_md.attach(key)
        if not (child := os.fork()):
            try:
                view.close(), registration.close(), memory.buffer.close()
                with ucx_md.alloc(9, shared=True, domains=()) as own:
                    good = ucx_md.attach(own.export()).address == own.address
                write(ucx_md.attach(key).address, b"kid!" if good else b"bad!")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        contents(view)
    """
    assert parent(code, key=key) == b"kid!"
    assert contents(ucx_md.attach(key)) == b"kid!"


@pytest.mark.parametrize("kind", KINDS)
def test_a_reused_address_never_serves_old_memory(peer, kind):
    for turn in range(5):
        memory = KINDS[kind]()
        alive = weakref.ref(memory)
        write(memory.address, bytes([turn]))
        with register(memory, 0, 1) as registration:
            assert peer("contents(ucx_md.attach(key))", key=registration.export()) == bytes([turn])
        del memory
        assert eventually(lambda alive=alive: alive() is None)


def test_a_chunk_that_was_replaced_is_mapped_anew_beside_a_view_of_the_old_one(peer):
    memory = Vmm(2)
    write(memory.address + CHUNK - 2, b"old!")
    with register(memory, CHUNK - 2, 4) as before:
        peer("old = ucx_md.attach(key)", key=before.export())
        memory.replace(1)
        with pytest.raises(ucx_md.StaleError):
            peer("ucx_md.attach(key)")
    write(memory.address + CHUNK, b"N?")
    with register(memory, CHUNK - 2, 4) as after:
        peer("new = ucx_md.attach(key)", key=after.export())
    assert peer("contents(old), contents(new)") == (b"old!", b"olN?")


@pytest.mark.parametrize("kind", ["malloc", "vmm"])
def test_a_detach_waits_for_work_that_the_importer_queued_on_any_stream(peer, kind):
    memory = KINDS[kind]()
    alive = weakref.ref(memory)
    with register(memory) as registration:
        peer("view = ucx_md.attach(key)", key=registration.export())
    del memory
    code = """
        from doubles import sim_cuda
        stream = new_stream()
        with cuda.context(0):
            sim_cuda.stall(stream, 0.3)
            cuda.call("cuMemsetD8Async", view.address, 1, view.length, stream)
        view.close()
    """
    peer(code)
    assert eventually(lambda: alive() is None)
    peer("with cuda.context(0): cuda.call('cuStreamQuery', stream)")  # raises if work remains


def test_a_detach_does_not_break_a_graph_capture(peer):
    key = peer(EXPORT, kind="vmm")
    view, stream, modes = ucx_md.attach(key), new_stream(), cuda.driver().CUstreamCaptureMode
    peer("alive = weakref.ref(memory); registration.close(); del memory")
    with cuda.context(0):
        cuda.call("cuStreamBeginCapture", stream, modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
    view.close()
    detached = eventually(lambda: peer("alive() is None"))
    ucx_md.flush()
    with cuda.context(0):
        cuda.call("cuGraphDestroy", cuda.call("cuStreamEndCapture", stream))
        cuda.call("cuStreamDestroy", stream)
    assert detached


USAGE = """
    def usage():
        ucx_md.flush()
        with cuda.context(0):
            return descriptors(), memfd_mappings(), cuda.call("cuMemGetInfo")[0]
"""


@pytest.mark.parametrize(
    ("kind", "rounds"), [("host", 100), ("malloc", 1000), ("vmm", 50), ("own-vmm", 50)]
)
def test_many_rounds_return_memory_and_descriptors(peer, other, kind, rounds):
    def play(count):
        for _ in range(count):
            key = other(EXPORT, kind=kind)
            assert peer("contents(ucx_md.attach(key))", key=key) == b"live"
            other("registration.close(); del memory")

    def usage():
        return [*peer("usage()"), *other("usage()")]

    peer(USAGE), other(USAGE)
    play(2)
    assert eventually(lambda: (first := usage()) and stays(lambda: usage() == first))
    before = usage()
    play(rounds)

    def restored():
        # The free memory of a real GPU moves by a few pages by itself.
        now = usage()
        counts = all(now[i] <= before[i] for i in (0, 1, 3, 4))
        return counts and all(now[i] >= before[i] - 16 * MIB for i in (2, 5))

    assert eventually(restored), (before, usage())


def test_a_process_may_exit_while_it_detaches(spawn):
    importer = spawn()
    with register(Vmm()) as registration:
        importer("kept = ucx_md.attach(key); ucx_md.attach(key).close()", key=registration.export())
        assert importer.exit() == 0


@pytest.mark.sim_gpu
@pytest.mark.parametrize("call", ["cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"])
def test_an_attach_that_fails_half_way_keeps_nothing(peer, call):
    memory = Vmm(3)
    alive = weakref.ref(memory)
    code = """
        from doubles import sim_cuda
        ucx_md.flush()
        names = "cuMemAddressReserve", "cuMemAddressFree"
        def reserved():
            return sim_cuda.calls(names[0]) - sim_cuda.calls(names[1])
        before = reserved()
        # One call grants access to all three chunks.
        sim_cuda.fail(call, 999, after=0 if call == "cuMemSetAccess" else 2, times=-1)
        try:
            ucx_md.attach(key)
        finally:
            sim_cuda.clear_failures()
    """
    with register(memory) as registration, pytest.raises(ucx_md.UnreachableError, match="UNKNOWN"):
        peer(code, key=registration.export(), call=call)
    del memory
    assert eventually(lambda: alive() is None)
    assert eventually(lambda: peer("reserved() <= before"))


@pytest.mark.parametrize("kind", KINDS)
def test_unexport_ends_an_export_whose_object_was_dropped(peer, kind):
    memory = KINDS[kind]()
    alive = weakref.ref(memory)
    write(memory.address, b"live")
    key = register(memory, 0, 4).export()
    del memory
    peer("view = ucx_md.attach(key)", key=key)
    with pytest.raises(ucx_md.InvalidParamError, match="another process"):
        peer("ucx_md.unexport(key)")
    ucx_md.unexport(key)
    ucx_md.unexport(key)
    with pytest.raises(ucx_md.StaleError):
        peer("ucx_md.attach(key)")
    assert peer("contents(view)") == b"live"
    peer("del view")
    assert eventually(lambda: alive() is None)


@pytest.mark.parametrize(
    ("make", "attach"),
    [
        (lambda: Shared().buffer, "ucx_md.attach(key)"),
        (lambda: register(Malloc()), "ucx_md.attach(key)"),
        (lambda: ucx_md.SharedEvent(), "ucx_md.SharedEvent.attach(key)"),
    ],
    ids=["buffer", "registration", "event"],
)
def test_what_was_unexported_stays_open_and_gets_a_new_key(peer, make, attach):
    with make() as source:
        ucx_md.unexport(old := source.export())
        peer(f"{attach}.close()", key=source.export())
        with pytest.raises(ucx_md.StaleError):
            peer(attach, key=old)
        peer("key = new", new=source.export())
    with pytest.raises(ucx_md.StaleError):
        peer(attach)


def test_unexport_frees_a_dropped_event():
    event = ucx_md.SharedEvent()
    key, alive = event.export(), weakref.ref(event._native)
    del event
    ucx_md.SharedEvent.attach(key).close()
    ucx_md.unexport(key)
    assert alive() is None


def test_closing_a_pool_ends_the_exports_of_its_buffer_that_nobody_can_close():
    with ucx_md.Pool(MIB, shared=True, domains=()) as pool:
        alive = weakref.ref(pool.buffer._allocation)
        dropped, kept = pool.buffer.export(), pool.buffer
        keys = kept.export(), pool.alloc(8).export()
    with pytest.raises(ucx_md.StaleError):
        ucx_md.attach(dropped)
    assert [ucx_md.attach(key).length for key in keys] == [MIB, 8]
    kept.close()
    ucx_md.unexport(keys[1])
    assert eventually(lambda: alive() is None)


def test_an_idle_mapping_goes_when_the_owner_unmaps_the_memory_of_an_open_export(peer):
    memory = Vmm()
    with register(memory) as registration:
        peer("address = ucx_md.attach(key).address", key=registration.export())
        assert stays(lambda: peer("is_mapped(address)"))
        memory.replace(0)
        assert eventually(lambda: not peer("is_mapped(address)"), 10)


@pytest.mark.parametrize("inherit", [False, True])
def test_a_forked_child_keeps_shared_memory_only_by_an_inherited_mapping(spawn, inherit):
    parent = spawn()
    parent("buffer = ucx_md.alloc(9, shared=True, inherit=inherit, domains=())", inherit=inherit)
    code = """
        if not (child := os.fork()):
            files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
            os._exit(10 * sum("memfd:ucx_md" in name for name in files) + memfd_mappings())
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """
    assert parent(code) == inherit


def test_shared_allocations_are_found_among_freed_ones():
    live = []
    for turn in range(60):
        live.append(ucx_md.alloc(4096 * (1 + turn * 7 % 5), shared=True, domains=()))
        if turn % 3:
            live.pop(turn * 5 % len(live)).close()
        for buffer in live:
            with buffer.view(1, "uint8", buffer.length - 1) as last:
                assert last.export()
