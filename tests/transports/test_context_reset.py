"""A CUDA context that is reset or destroyed takes its pins, allocations and events with it.

Each case has a process of its own, and runs only on the simulated driver.
"""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support.driver import MIB, ok, read
from support.pages import anonymous
from support.processes import in_subprocess
from support.sharing import Malloc, write
from ucx_md._cache import progress

pytest_plugins = ["support.peer"]
pytestmark = pytest.mark.sim_gpu
each_ending = pytest.mark.parametrize("ending", ["reset", "destroy"])


def begin(ending):
    """Make a context current, and return a function that ends it and makes a new one current."""
    ok(cu.cuInit(0))

    def make():
        if ending == "reset":
            ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
        else:
            handle = ctypes.c_void_p()
            assert not ctypes.CDLL(sim_cuda.SONAME).cuCtxCreate_v2(ctypes.byref(handle), 0, 0)

    def end():
        current = ok(cu.cuCtxGetCurrent())
        ok(cu.cuDevicePrimaryCtxReset(0) if ending == "reset" else cu.cuCtxDestroy(current))
        make()

    make()
    return end


def register_a_longer_prefix():
    end, memory = begin("reset"), memoryview(anonymous(MIB))
    old = [ucx_md.register(memory[: count << 12], extent="exact") for count in range(1, 50)]
    end()
    with ucx_md.register(memory, extent="exact") as new:
        assert sim_cuda.host_pins() == [(new.address, MIB)] and not old[-1].valid


def test_a_longer_prefix_inherits_no_pin_that_ended_with_its_context():
    in_subprocess(register_a_longer_prefix)


def register_again(ending, part):
    end, memory = begin(ending), memoryview(anonymous(MIB))
    old = ucx_md.register(memory[:part], extent="exact")
    end()
    with ucx_md.register(memory) as new:
        assert sim_cuda.host_pins() == [(new.address, MIB)]
        assert not old.valid
        old.close()
        assert new.valid and sim_cuda.host_pins() == [(new.address, MIB)]
    assert sim_cuda.host_pins() == [] and ucx_md.stats().hits == 0


@each_ending
@pytest.mark.parametrize("part", [MIB, 4096], ids=["the same bytes", "more bytes"])
def test_a_host_pin_that_ended_with_its_context_serves_no_hit(ending, part):
    assert not in_subprocess(register_again, ending, part).stderr


def close_under_a_strangers_pin(ending):
    end = begin(ending)
    old = ucx_md.register(anonymous(MIB))
    end()
    ok(cu.cuMemHostRegister(old.address, MIB, 0))
    old.close()
    assert sim_cuda.host_pins() == [(old.address, MIB)]


@each_ending
def test_closing_such_a_pin_leaves_another_librarys_alone(ending):
    assert not in_subprocess(close_under_a_strangers_pin, ending).stderr


def test_a_registration_outlives_another_librarys_pin_while_the_context_lives(gpu):
    address = gpu.pages(MIB)
    ok(cu.cuMemHostRegister(address, MIB, 0))
    with ucx_md.register(ucx_md.Span(address, MIB)) as registration:
        ok(cu.cuMemHostUnregister(address))
        assert registration.valid


def drop_a_buffer(ending):
    end = begin(ending)
    buffer = ucx_md.alloc(4 * MIB, mem_type="cuda")
    buffer.record_stream(ok(cu.cuStreamCreate(0)))
    end()
    successor = int(ok(cu.cuMemAlloc(4 * MIB)))
    assert successor == buffer.address
    write(successor, b"kept")
    del buffer
    progress.poll()
    assert read(successor, 4) == b"kept"
    assert sim_cuda.calls("cuMemFree") == sim_cuda.calls("cuEventRecord") == 0


@each_ending
def test_dropping_an_old_buffer_does_not_free_the_next_owner_of_its_address(ending):
    assert not in_subprocess(drop_a_buffer, ending).stderr


def use_old_buffers(ending, mem_type):
    end = begin(ending)
    buffer, pool = ucx_md.alloc(4 * MIB, mem_type=mem_type), ucx_md.Pool(MIB, mem_type=mem_type)
    view, blocks = buffer.view(8, "uint8", MIB), [pool.alloc(8), pool.alloc(8)]
    end()
    successor = ucx_md.alloc(4 * MIB, mem_type=mem_type)
    assert successor.address == buffer.address
    write(successor.address, b"kept")
    for old in buffer, view, *blocks:
        for use in (
            ucx_md.register,
            ucx_md.Buffer.export,
            ucx_md.Buffer.__dlpack__,
            lambda each: each.__cuda_array_interface__,
            lambda each: ucx_md.copy(each, bytes(each.length)),
        ):
            with pytest.raises(ucx_md.StaleError, match="reset or destroyed"):
                use(old)
        old.close()
    pool.close()
    assert read(successor.address, 4) == b"kept"


@each_ending
@pytest.mark.parametrize("mem_type", ["cuda", "cuda-managed"])
def test_an_old_buffer_is_refused_and_does_not_reach_the_next_owner(ending, mem_type):
    assert not in_subprocess(use_old_buffers, ending, mem_type).stderr


def use_what_is_over_an_old_buffer(ending):
    end = begin(ending)
    buffer = ucx_md.alloc(4 * MIB, mem_type="cuda-managed")
    arrays = np.asarray(buffer)[:4], memoryview(buffer)[:4]
    held = [ucx_md.register(each, domains=()) for each in (buffer, *arrays)]
    end()
    successor = ucx_md.alloc(4 * MIB, mem_type="cuda-managed")
    assert successor.address == buffer.address
    write(successor.address, b"kept")
    for array in arrays:
        with pytest.raises(ucx_md.StaleError, match="reset or destroyed"):
            ucx_md.copy(array, b"lost")
    for registration in held:
        with pytest.raises(ucx_md.StaleError):
            registration.write(0, b"lost")
    assert read(successor.address, 4) == b"kept"


@each_ending
def test_an_array_or_a_registration_over_an_old_buffer_is_refused_too(ending):
    assert not in_subprocess(use_what_is_over_an_old_buffer, ending).stderr


def close_events(ending):
    end = begin(ending)
    old = ucx_md.SharedEvent()
    end()
    new = ucx_md.SharedEvent()
    for use in old.record, old.wait, old.synchronize, old.export:
        with pytest.raises(ucx_md.StaleError, match="reset or destroyed"):
            use()
    new.record()
    old.close()
    assert sim_cuda.calls("cuEventDestroy") == 0
    new.close()
    assert sim_cuda.calls("cuEventDestroy") == 1


@each_ending
def test_an_event_is_used_and_destroyed_only_while_its_context_lives(ending):
    assert not in_subprocess(close_events, ending).stderr


def test_a_legacy_mapping_is_opened_again_and_the_old_one_closes_nothing(spawn):
    memory, importer = Malloc(4 * MIB), spawn()
    write(memory.address, b"kept")
    with ucx_md.open_domain("cuda_ipc") as ipc:
        memh = ipc.mem_reg(memory.address, memory.size)
        code = """
            ipc = ucx_md.open_domain("cuda_ipc")
            old = ipc.rkey_unpack(key)
            address = ipc.rkey_ptr(old)
            cuda.call("cuDevicePrimaryCtxReset", 0)
            new = ipc.rkey_unpack(key)
            ipc.rkey_release(old)
            ipc.rkey_ptr(new) == address, read(address, 4)
        """
        assert importer(code, key=ipc.mkey_pack(memh)) == (True, b"kept")
        ipc.mem_dereg(memh)


def test_attaching_again_does_not_reuse_a_mapping_that_ended_with_its_context(spawn):
    memory, importer = Malloc(4 * MIB), spawn()
    write(memory.address, b"kept")
    code = """
        old = ucx_md.attach(key)
        cuda.call("cuDevicePrimaryCtxReset", 0)
        stranger = Malloc(4 * MIB)
        write(stranger.address, b"else")
        new = ucx_md.attach(key)
        old.close()
        ucx_md.flush()
        read(new.address, 4), read(stranger.address, 4)
    """
    with ucx_md.register(memory.span()) as registration:
        assert importer(code, key=registration.export()) == (b"kept", b"else")
