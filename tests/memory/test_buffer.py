"""Views of a Buffer, the protocols that lend it out, and how long its memory lives."""

import ctypes
import gc
import hashlib
import os
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support.waiting import eventually
from ucx_md import Buffer, InvalidParamError, MemoryType, cuda
from ucx_md._memory import stream_release

NUMPY_DTYPES = [
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]


@pytest.fixture
def buffer():
    with ucx_md.alloc(4096, domains=()) as made:
        yield made


def watched(**options):
    """Return a Buffer, and a function that tells whether its memory is still there."""
    buffer = ucx_md.alloc(4096, domains=(), **options)
    allocation = weakref.ref(buffer._allocation)
    return buffer, lambda: allocation() is not None


def test_a_buffer_is_flat_bytes(buffer):
    assert (buffer.shape, buffer.strides, buffer.dtype) == ((4096,), (1,), "uint8")
    assert (buffer.mem_type, buffer.device, buffer.readonly) == (MemoryType.HOST, None, False)
    memoryview(buffer)[:3] = b"abc"
    assert ctypes.string_at(buffer.address, 4) == b"abc\0"
    assert "4 KiB of host memory" in repr(buffer)
    assert not hasattr(buffer, "__cuda_array_interface__")


def test_a_buffer_cannot_be_made_or_pickled(buffer):
    with pytest.raises(TypeError):
        Buffer()
    with pytest.raises(TypeError):
        pickle.dumps(buffer)


@pytest.mark.parametrize("take", [np.from_dlpack, np.asarray])
@pytest.mark.parametrize("name", NUMPY_DTYPES)
def test_numpy_takes_each_dtype_in_place(buffer, name, take):
    dtype = np.dtype(name)
    for spelling in (name, dtype, dtype.type, dtype.str):
        view = buffer.view((2, 3), spelling, offset=64)
        array = take(view)
        assert (view.dtype, view.length, view.strides) == (name, array.nbytes, array.strides)
        assert (array.dtype, array.shape, array.ctypes.data) == (dtype, (2, 3), buffer.address + 64)
        assert array.flags.writeable


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (5, (5,)),
        (-1, (1020,)),
        ([-1, 4], (255, 4)),
        ((), ()),
        ((0, 3), (0, 3)),
        ([1] * 9, (1,) * 9),
    ],
)
def test_shapes(buffer, shape, expected):
    view = buffer.view(shape, "float32", 16)
    assert view.shape == np.from_dlpack(view).shape == memoryview(view).shape == expected


@pytest.mark.parametrize(
    "arguments",
    [
        (4097, "uint8"),
        (1, "uint8", 4096),
        (0, "uint8", 4097),
        (1, "uint8", -1),
        (1, "uint8", 2**63),
        (1, "float32", 2),
        (-2, "uint8"),
        ((-1, -1), "uint8"),
        ((-1, 0), "uint8"),
        ((-1, 3), "uint8"),
        ((2**32, 2**32), "uint8"),
        (2**64, "uint8"),
        (1.5, "uint8"),
        ([1] * 65, "uint8"),
        (1, "float"),
        (1, None),
        (1, np.dtype(">f4")),
        (1, object),
    ],
    ids=repr,
)
def test_a_bad_view_is_refused(buffer, arguments):
    with pytest.raises(InvalidParamError):
        buffer.view(*arguments)


def test_a_view_of_a_view_stays_inside_it(buffer):
    part = buffer.view(16, "uint8", 32)
    assert part.view(2, "int32", 8).address == buffer.address + 40
    with pytest.raises(InvalidParamError, match="16 bytes"):
        part.view(17, "uint8")


def test_strides_may_have_gaps_and_run_backwards(buffer):
    whole = np.from_dlpack(buffer.view((4, 8), "int32"))
    whole[:] = np.arange(32).reshape(4, 8)
    view = buffer._derive(100, (4, 3), (-32, 8), "int32")
    assert (view.address, view.length) == (buffer.address + 4, 116)
    for array in (np.from_dlpack(view), np.asarray(view), np.from_dlpack(view, copy=True)):
        assert np.array_equal(array, whole[::-1, 1:7:2])
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(view)
    with pytest.raises(InvalidParamError):
        buffer._derive(64, (4, 3), (-32, 8), "int32")
    with pytest.raises(BufferError, match="stride"):
        buffer._derive(0, (2,), (6,), "int32").__dlpack__()


def test_read_only_is_passed_on(buffer):
    view = buffer._derive(0, (8,), (1,), "uint8", readonly=True).view(2, "int32")
    assert memoryview(view).readonly
    assert not np.from_dlpack(view).flags.writeable
    assert np.from_dlpack(view, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()


def test_dlpack_arguments(buffer):
    assert buffer.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(buffer.__dlpack__(max_version=(0, 8)))
    assert '"dltensor_versioned"' in repr(buffer.__dlpack__(max_version=(1, 0)))
    assert np.from_dlpack(buffer, device="cpu", copy=False).ctypes.data == buffer.address
    assert np.from_dlpack(buffer, copy=True).ctypes.data != buffer.address
    with pytest.raises(BufferError):
        buffer.__dlpack__(dl_device=(2, 0))
    with pytest.raises(InvalidParamError):
        buffer.__dlpack__(stream=5)


def test_a_closed_buffer_refuses_calls_and_frees_at_once():
    buffer, alive = watched()
    calls = []
    buffer._on_close = lambda: calls.append(alive())
    buffer.close()
    buffer.close()
    assert (calls, alive()) == ([True], False)
    assert "closed" in repr(buffer)
    for call in (memoryview, np.from_dlpack, ucx_md.register, lambda b: b.view(1, "uint8")):
        with pytest.raises(InvalidParamError, match="closed"):
            call(buffer)


HOLDERS = {
    "view": lambda buffer: buffer.view(8, "uint8"),
    "memoryview": memoryview,
    "frombuffer": np.frombuffer,
    "from_dlpack": np.from_dlpack,
    "ctypes": lambda buffer: (ctypes.c_char * 8).from_buffer(buffer),
    "legacy capsule": lambda buffer: buffer.__dlpack__(),
    "versioned capsule": lambda buffer: buffer.__dlpack__(max_version=(1, 1)),
    "registration": lambda buffer: ucx_md.register(buffer, domains=["host"]),
    "torch": lambda buffer: pytest.importorskip("torch").from_dlpack(buffer),
    "torch.frombuffer": lambda buffer: (torch := pytest.importorskip("torch")).frombuffer(
        buffer, dtype=torch.uint8
    ),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_outlives_close_until_its_last_user_goes(hold):
    buffer, alive = watched()
    holder = hold(buffer)
    buffer.close()
    assert alive()
    del holder
    assert not alive()


def test_a_consumer_that_keeps_only_the_buffer_keeps_the_memory():
    buffer, alive = watched()
    array = np.ndarray(8, "uint8", buffer=buffer)
    buffer.close()
    del buffer
    assert alive()
    del array
    assert not alive()


def test_a_finalizer_in_a_garbage_cycle_still_has_the_memory():
    buffer, alive = watched()
    seen = []

    class Cycle:
        def __del__(self):
            seen.append(alive())

    cycle = Cycle()
    cycle.buffer, buffer._on_close = buffer, cycle
    del cycle, buffer
    gc.collect()
    assert (seen, alive()) == ([True], False)


def test_a_deleter_may_run_on_another_thread_without_the_gil():
    buffer, alive = watched()
    capsule = buffer.__dlpack__(max_version=(1, 0))
    buffer.close()
    api, name = ctypes.pythonapi, ctypes.c_char_p(b"dltensor_versioned")
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get(("PyCapsule_GetPointer", api))(capsule, name)
    api.PyCapsule_SetName(ctypes.py_object(capsule), None)
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        ctypes.c_size_t.from_address(tensor + 16).value
    )
    thread = threading.Thread(target=deleter, args=[tensor])
    thread.start()
    thread.join()
    assert not alive()


def test_exit_with_everything_alive_is_quiet():
    code = (
        "import numpy, ucx_md\n"
        "pool = ucx_md.Pool('1M'); block = pool.alloc(64); block.record_stream(0)\n"
        "kept = numpy.from_dlpack(block), block.__dlpack__(), memoryview(ucx_md.alloc(64))\n"
    )
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (child.returncode, child.stderr) == (0, b"")


@pytest.mark.parametrize("name", NUMPY_DTYPES + SMALL_FLOATS)
def test_torch_takes_each_dtype_in_place(buffer, name):
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(buffer.view((2, 3), getattr(torch, name), 64))
    assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2, 3))
    assert tensor.data_ptr() == buffer.address + 64


def test_jax_takes_memory_in_place():
    pytest.importorskip("jax")
    # In its own process: JAX takes most of a GPU's memory, and objects to every later fork.
    code = """
import jax, jax.numpy as jnp, ucx_md
for mem_type in ["host"] + ["cuda"] * (jax.default_backend() == "gpu"):
    buffer = ucx_md.alloc(4096, mem_type=mem_type, domains=())
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn):
        array = jnp.from_dlpack(buffer.view((4, 8), dtype))
        assert (array.dtype, array.shape) == (dtype, (4, 8))
        assert array.unsafe_buffer_pointer() == buffer.address
"""
    platforms = "cpu" if sim_cuda.active() else ""
    settings = {"JAX_PLATFORMS": platforms, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


def test_device_memory_is_offered_to_gpu_libraries_only():
    buffer, alive = watched(mem_type="cuda")
    ucx_md.copy(buffer, np.arange(1024, dtype="int32"))
    view = buffer.view((2, 4), "int32", 16)
    assert view.__dlpack_device__() == (2, buffer.device)
    with pytest.raises(BufferError, match="CPU"):
        memoryview(view)
    with pytest.raises(BufferError, match="needs a copy"):
        np.from_dlpack(view, device="cpu", copy=False)
    assert np.from_dlpack(view, device="cpu").tolist() == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert view.__cuda_array_interface__ == {
        "version": 3,
        "data": (buffer.address + 16, False),
        "shape": (2, 4),
        "strides": None,
        "typestr": "<i4",
        "stream": None,
    }
    buffer.close()
    view.close()
    assert alive()
    del view
    assert not alive()


def test_the_cpu_reaches_managed_memory():
    with ucx_md.alloc(4096, mem_type="cuda-managed") as buffer:
        memoryview(buffer)[0] = 7
        array = np.from_dlpack(buffer)
        assert (array[0], array.ctypes.data) == (7, buffer.address)


@pytest.mark.real_gpu
def test_torch_sees_host_buffers_as_pinned():
    torch = pytest.importorskip("torch")
    torch.zeros(1, device="cuda")
    with ucx_md.alloc("1M") as buffer, ucx_md.Pool("1M") as pool:
        for each in (buffer, pool.alloc(4096), pool.alloc(4096)):
            tensor = torch.from_dlpack(each).fill_(3)
            assert tensor.is_pinned()
            assert torch.equal(tensor.cuda(non_blocking=True).cpu(), tensor)


@pytest.mark.real_gpu
@pytest.mark.parametrize("mem_type", ["cuda", "cuda-managed"])
def test_torch_and_cupy_take_gpu_memory_in_place(mem_type):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    with ucx_md.alloc(4096, mem_type=mem_type) as buffer:
        view = buffer.view((4, 8), "float32")
        tensor = torch.from_dlpack(view).fill_(2)
        assert (tensor.is_cuda, tensor.data_ptr()) == (True, buffer.address)
        assert torch.from_dlpack(buffer.view(8, "bfloat16")).dtype == torch.bfloat16
        torch.cuda.synchronize()
        for array in (cupy.asarray(view), cupy.from_dlpack(view)):
            assert array.data.ptr == buffer.address
            assert array.get().sum() == 64


def test_numpy_is_told_why_it_cannot_have_a_buffer():
    with ucx_md.alloc(8, mem_type="cuda") as device, pytest.raises(BufferError, match="CPU"):
        np.asarray(device)
    with ucx_md.alloc(8) as host:
        assert host.__array__().ctypes.data == host.address
        assert host.__array__(copy=True).ctypes.data != host.address
    with pytest.raises(ucx_md.InvalidParamError, match="closed"):
        np.asarray(host)


@pytest.mark.sim_gpu
def test_an_interrupt_never_leaves_a_destroyed_event_to_be_asked_again(gpu, monkeypatch):
    from ucx_md._memory import stream_release

    driver, uses = ucx_md.cuda.driver(), stream_release.StreamUses()
    destroy, query, dead = driver.cuEventDestroy, driver.cuEventQuery, []

    def interrupted(event):
        destroy(event)
        dead.append(event)
        raise KeyboardInterrupt

    def checked(event):
        assert all(event is not each for each in dead)
        return driver.cuEventSynchronize(event) and query(event)

    uses.add(gpu.stream(), None)
    monkeypatch.setattr(driver, "cuEventQuery", checked)
    monkeypatch.setattr(driver, "cuEventDestroy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        uses._finished()
    monkeypatch.setattr(driver, "cuEventDestroy", destroy)
    assert uses._finished()


@pytest.mark.sim_gpu
def test_ctrl_c_during_a_release_in_stream_order_leaks_no_event(gpu, monkeypatch):
    def live_events():
        return sim_cuda.calls("cuEventCreate") - sim_cuda.calls("cuEventDestroy")

    driver, stream = cuda.driver(), gpu.stream()
    record = driver.cuEventRecord

    def interrupted(*args):
        monkeypatch.setattr(driver, "cuEventRecord", record)
        raise KeyboardInterrupt

    uses, before = stream_release.StreamUses(), live_events()
    uses.add(stream, 0)
    monkeypatch.setattr(driver, "cuEventRecord", interrupted)
    with pytest.raises(KeyboardInterrupt):
        uses(object())
    assert eventually(uses._finished)
    assert live_events() <= before
