"""torch, CuPy, JAX and cuda.core on a real GPU, beside our pins and copies."""

import gc
import mmap
import os

import numpy as np
import pytest

import ucx_md
from support import command
from support.copies import noise

MIB = 1 << 20
pytestmark = pytest.mark.real_gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return module


def slow_kernel(torch):
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_parameters_of_any_dtype_register_and_copy(torch, dtype):
    data = noise(4096)
    tensor = torch.zeros(4096, dtype=torch.uint8, device="cuda").view(getattr(torch, dtype))
    parameter = torch.nn.Parameter(tensor)
    with ucx_md.register(parameter) as registration:
        assert (registration.address, registration.length) == (tensor.data_ptr(), 4096)
        assert (registration.mem_type, registration.device) == ("cuda", 0)
        ucx_md.copy(parameter, data)
    assert np.array_equal(tensor.view(torch.uint8).cpu().numpy(), data)


def test_torch_sees_a_registration_as_pinned_and_copies_its_base(torch):
    base = torch.arange(MIB)
    with ucx_md.register(base[:100]):
        assert base.is_pinned()
        assert torch.equal(base.cuda().cpu(), base)
    assert not base.is_pinned()
    pinned = base.pin_memory()
    ucx_md.register(pinned).close()
    assert pinned.is_pinned()


def test_copies_stay_right_when_closed_registrations_memory_is_reused(torch):
    device, addresses = torch.empty(4 * MIB, dtype=torch.uint8, device="cuda"), []
    for value in range(1, 60):
        with mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE) as mapping:
            array = np.frombuffer(mapping, np.uint8)
            array[:] = value
            addresses.append(array.ctypes.data)
            assert (torch.from_numpy(array).cuda() == value).all()
            with ucx_md.register(array):
                ucx_md.copy(device, array)
            assert (device == value).all()
            del array
    assert len(set(addresses)) < len(addresses)


def test_a_resized_storage_turns_its_registration_stale(torch):
    tensor = torch.ones(MIB, device="cuda")
    with ucx_md.register(tensor) as registration:
        tensor.untyped_storage().resize_(0)
        assert not registration.valid
        with pytest.raises(ucx_md.StaleError):
            ucx_md.copy(bytearray(4 * MIB), tensor)


@pytest.mark.parametrize("size", [64, 8 * MIB])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_order_behind_a_slow_kernel_on_a_side_stream(torch, size, pinned, given):
    host, side = torch.zeros(size, dtype=torch.uint8, pin_memory=pinned), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = torch.zeros(size, dtype=torch.uint8, device="cuda")
        slow_kernel(torch)
        tensor.fill_(9)
        transfer = ucx_md.copy(host, tensor, stream=side if given else None)
        assert transfer.done() != (given and pinned)
    transfer.wait()
    assert (host == 9).all()


def test_a_source_dropped_right_after_the_call_is_not_handed_out_again(torch):
    host, side = torch.zeros(MIB, dtype=torch.uint8, pin_memory=True), torch.cuda.Stream()
    tensor = torch.full((MIB,), 3, dtype=torch.uint8, device="cuda")
    blocks = {"dst_blocks": range(255, -1, -1), "src_blocks": range(256), "block_bytes": 4096}
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        slow_kernel(torch)
    transfer = ucx_md.copy_blocks(host, tensor, stream=side, **blocks)
    del tensor
    successor = torch.full((MIB,), 4, dtype=torch.uint8, device="cuda")
    transfer.wait()
    assert (host == 3).all()
    assert (successor == 4).all()


def test_equal_strided_tensors_copy_through_the_kernel(torch):
    src = torch.arange(64 * 100, device="cuda").view(64, 100)
    dst, expected = torch.zeros_like(src), torch.zeros_like(src)
    expected[:, 3:50] = src[:, 3:50]
    assert ucx_md.copy(dst[:, 3:50], src[:, 3:50]).path == "kernel"
    assert torch.equal(dst, expected)


def test_torchs_graph_capture_survives_a_refused_copy_and_finalizers(torch):
    tensor, graph = torch.zeros(16, device="cuda"), torch.cuda.CUDAGraph()
    garbage = [ucx_md.register(noise(MIB)), ucx_md.alloc(MIB, mem_type="cuda"), ucx_md.alloc(MIB)]
    with torch.cuda.graph(graph):
        tensor += 1
        with pytest.raises(ucx_md.UnsupportedError, match="capturing"):
            ucx_md.copy(tensor, bytes(64))
        del garbage
        gc.collect()
        tensor += 1
    graph.replay()
    assert (tensor == 2).all()


def test_expandable_segments_are_proved_chunk_by_chunk(torch):
    command.python(
        """
import torch, ucx_md
first = torch.empty(5 << 20, dtype=torch.uint8, device="cuda")
make = lambda: torch.full((70 << 20,), 7, dtype=torch.uint8, device="cuda")
tensor = make()
address, info = tensor.data_ptr(), ucx_md.query(tensor)
assert info.base_address <= address < address + (70 << 20) <= info.base_address + info.alloc_length
ucx_md.register(tensor).close()
ucx_md.register(tensor).close()
assert (ucx_md.stats().misses, ucx_md.stats().hits) == (1, 1)
del tensor
torch.cuda.empty_cache()
tensor = make()
assert tensor.data_ptr() == address
ucx_md.register(tensor).close()
assert (ucx_md.stats().misses, ucx_md.stats().hits) == (2, 1)
ucx_md.copy(host := bytearray(70 << 20), tensor)
assert host == bytes([7]) * (70 << 20)
""",
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )


def test_cupy_arrays_and_streams():
    cupy = pytest.importorskip("cupy")
    host, stream = noise(4 * MIB), cupy.cuda.Stream(non_blocking=True)
    array = cupy.zeros(4 * MIB + 1, cupy.uint8)[1:]
    cupy.cuda.Device().synchronize()
    with ucx_md.register(array) as registration, ucx_md.register(host):
        assert (registration.address, registration.mem_type) == (array.data.ptr, "cuda")
        ucx_md.copy(array, host, stream=stream)
        with stream:
            array += 1
            ucx_md.copy(back := np.empty_like(host), array)
    assert np.array_equal(back, host + 1)
    managed = cupy.ndarray(16, cupy.uint8, cupy.cuda.malloc_managed(16))
    assert ucx_md.query(managed).mem_type == "cuda-managed"


def test_a_cuda_core_stream():
    device = pytest.importorskip("cuda.core").Device()
    device.set_current()
    stream, buffer, back = device.create_stream(), ucx_md.alloc(4, mem_type="cuda"), bytearray(4)
    ucx_md.copy(buffer, b"abcd", stream=stream)
    ucx_md.copy(back, buffer, stream=stream).wait()
    assert back == b"abcd"


def test_jax_arrays_are_read_but_never_written():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    array = pytest.importorskip("jax.numpy").arange(1000, dtype="int32") * 2
    with ucx_md.register(array) as registration:
        assert registration.address == array.unsafe_buffer_pointer()
    ucx_md.copy(host := np.empty(1000, np.int32), array)
    assert np.array_equal(host, np.arange(1000) * 2)
    with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
        ucx_md.copy(array, host)
