"""Where a buffer's memory really is, and which stream may still be writing it."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support.driver import CHUNK, ok, read, write

SIZE = 4096


def interface(address, size, stream=None):
    fields = {"shape": (size,), "typestr": "|u1", "data": (address, False), "stream": stream}
    return {"version": 3, **fields}


class Producer:
    def __init__(self, *fields):
        self.__cuda_array_interface__ = interface(*fields)


class ArrayWithStream(np.ndarray):
    """Like Numba's managed and mapped arrays, it has both protocols."""

    @property
    def __cuda_array_interface__(self):
        return interface(self.ctypes.data, self.size, self.stream)


def array_over(address, kind=np.ndarray):
    return kind(SIZE, np.uint8, (ctypes.c_char * SIZE).from_address(address))


def managed(gpu):
    return int(gpu.own(cu.cuMemAllocManaged(SIZE, 1), cu.cuMemFree))


def fill_late(address, stream, value):
    sim_cuda.stall(stream, 0.03)
    ok(cu.cuMemsetD8Async(address, value, SIZE, stream))


def test_an_array_over_managed_memory_is_managed(gpu):
    with ucx_md.alloc(SIZE, mem_type="cuda-managed") as own:
        arrays = [np.asarray(own)[8:], memoryview(own), np.from_dlpack(own)]
        for array in (*arrays, array_over(managed(gpu))):
            assert ucx_md.query(array).mem_type == "cuda-managed"
            with ucx_md.register(array) as held:
                held.write(0, b"abc")
                assert (held.mem_type, held.device, held.read(0, 3)) == ("cuda-managed", 0, b"abc")
        with ucx_md.register_many([arrays[0][:8], arrays[0][16:]]) as held:
            assert [each.mem_type for each in held.ranges] == ["cuda-managed"] * 2


def test_a_cpu_tensor_over_managed_memory_is_managed(gpu):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(array_over(managed(gpu)))
    for each in tensor, tensor[8:], tensor.numpy():
        assert ucx_md.query(each).mem_type == "cuda-managed"
    ucx_md.copy(tensor, bytes([7]) * SIZE)
    assert tensor.unique().tolist() == [7]
    assert ucx_md.query(torch.from_numpy(array_over(gpu.pinned(SIZE)))).mem_type == "host"


@pytest.mark.parametrize("memory", ["managed", "pinned"])
def test_a_copy_follows_the_stream_of_an_array_or_its_base(gpu, memory):
    address, stream = managed(gpu) if memory == "managed" else gpu.pinned(SIZE), gpu.stream()
    array, found = array_over(address, ArrayWithStream), bytearray(SIZE)
    array.stream = int(stream)
    span, producer = ucx_md.Span(address, SIZE, owner=array), Producer(address, SIZE, int(stream))
    sources = array, array[:], np.asarray(array)[:], memoryview(array), span, producer
    for value, source in enumerate(sources, 1):
        fill_late(address, stream, value)
        ucx_md.copy(found, source)
        assert set(found) == {value}


@pytest.mark.parametrize("owned", [SIZE, 1])
def test_a_copy_follows_the_stream_of_a_spans_owner(gpu, owned):
    address, stream, found = gpu.alloc(SIZE), gpu.stream(), bytearray(SIZE)
    fill_late(address, stream, 7)
    ucx_md.copy(found, ucx_md.Span(address, SIZE, owner=Producer(address, owned, int(stream))))
    assert set(found) == {7}


def test_unmapped_gpu_memory_is_not_taken_for_host_memory(gpu):
    address, found = gpu.map(gpu.chunk(), gpu.chunk()), bytearray(2 * CHUNK)
    ok(cu.cuMemUnmap(address + CHUNK, CHUNK))
    for asleep in Producer(address + CHUNK, 8), ucx_md.Span(address + CHUNK, 8):
        for call in ucx_md.query, ucx_md.register, lambda each: ucx_md.copy(bytearray(8), each):
            with pytest.raises(ucx_md.StaleError, match="unmapped"):
                call(asleep)
    typed = ucx_md.Span(address, 2 * CHUNK, mem_type="cuda", device=0)
    for half_asleep in Producer(address, 2 * CHUNK), typed:
        for dst, src in (found, half_asleep), (half_asleep, found):
            with pytest.raises(ucx_md.StaleError, match="unmapped"):
                ucx_md.copy(dst, src)


def test_one_gpu_block_is_checked_for_overlap_where_it_lies(gpu):
    address = gpu.alloc(SIZE)
    write(address, bytes(range(64)))
    low, high = ucx_md.Span(address, 64), ucx_md.Span(address + 24, 40)
    with pytest.raises(ucx_md.InvalidParamError, match="overlaps"):
        ucx_md.copy_blocks(low, high, dst_blocks=[1], src_blocks=[0], block_bytes=16)
    ucx_md.copy_blocks(low, high, dst_blocks=[0], src_blocks=[1], block_bytes=16)
    assert read(address, 32) == bytes([*range(40, 56), *range(16, 32)])


@pytest.mark.sim_gpu
def test_a_generic_torch_stream_is_taken_by_its_handle(gpu):
    torch = pytest.importorskip("torch")
    address, stream, found = gpu.alloc(SIZE), gpu.stream(), bytearray(SIZE)

    class OnGpu(torch.Stream):
        device, native_handle = torch.device("cuda", 0), int(stream)

    fill_late(address, stream, 9)
    ucx_md.copy(found, ucx_md.Span(address, SIZE), stream=OnGpu(device="cpu")).wait()
    assert set(found) == {9}
    with pytest.raises(TypeError, match="not one of cpu"):
        ucx_md.copy(found, bytes(SIZE), stream=torch.Stream(device="cpu"))


@pytest.mark.real_gpu
def test_a_copy_is_queued_on_a_generic_torch_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    tensor, found = torch.zeros(SIZE, dtype=torch.uint8, device="cuda"), bytearray(SIZE)
    stream = torch.Stream(device="cuda")
    torch.cuda.synchronize()
    with stream:
        torch.cuda._sleep(50_000_000)
        tensor.fill_(9)
    ucx_md.copy(found, tensor, stream=stream).wait()
    assert set(found) == {9}
