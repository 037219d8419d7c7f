"""Buffers whose bytes are not their values, or may not be written, are refused or warned of."""

import ctypes
import io
import sys
import warnings

import numpy as np
import pytest

import ucx_md
from ucx_md import UsageWarning

CALLS = {
    "register": lambda buffer: ucx_md.register(buffer, domains="host"),
    "register_many": lambda buffer: ucx_md.register_many([buffer], domains="host"),
    "query": ucx_md.query,
    "source": lambda buffer: ucx_md.copy(bytearray(4), buffer),
    "destination": lambda buffer: ucx_md.copy(buffer, bytes(4)),
    "blocks": lambda buffer: one_block(bytearray(4), buffer, 4, 0),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UsageWarning)
        yield


def one_block(dst, src, size, index=1):
    ucx_md.copy_blocks(dst, src, dst_blocks=[index], src_blocks=[index], block_bytes=size)


class Interface:
    def __init__(self, memory, **fields):
        self.memory = memory
        data = memory.ctypes.data, False
        self.__cuda_array_interface__ = {"version": 3, "data": data, "shape": (2,), **fields}


@each_call
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_tensor_whose_bytes_are_not_its_values_is_refused(torch, call):
    conjugated = torch.tensor([1 + 2j]).conj()
    for tensor, advice in [
        (conjugated, "resolve_conj"),
        (conjugated.imag, "resolve_neg"),
        (conjugated.imag[0].detach(), "resolve_neg"),
        (torch.ones(4, dtype=torch.complex64).conj().imag.as_strided([4], [1]), "resolve_neg"),
        (torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8), "int_repr"),
        (torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged), "unbind"),
    ]:
        with pytest.raises(ucx_md.UnsupportedError, match=advice):
            call(tensor)


def test_a_resolved_tensor_copies_its_value(torch):
    found = np.zeros(1, np.float32)
    ucx_md.copy(found, torch.tensor([1 + 2j]).conj().imag.resolve_neg())
    assert found[0] == -2


def test_a_dtensor_is_told_to_pass_its_local_part(torch):
    tensors = pytest.importorskip("torch.distributed.tensor")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=1)
    try:
        mesh = tensors.init_device_mesh("cpu", (1,))
        spread = tensors.DTensor.from_local(torch.ones(1), mesh, [tensors.Shard(0)])
        for call in CALLS.values():
            with pytest.raises(ucx_md.UnsupportedError, match=r"to_local\(\)"):
                call(spread)
        assert ucx_md.query(spread.to_local()).length == 4
    finally:
        torch.distributed.destroy_process_group()


@each_call
def test_python_objects_are_refused_in_every_protocol(call):
    class Record(ctypes.Structure):
        _fields_ = (("number", ctypes.c_long), ("item", ctypes.py_object))

    memory = np.zeros(32, np.uint8)
    for buffer in (
        memoryview(np.zeros(2, [("number", "i8"), ("item", "O")])),
        Record(),
        Interface(memory, typestr="|O8"),
        Interface(memory, typestr="|V8", descr=[("outer", [("item", "|O")])]),
    ):
        with pytest.raises(TypeError, match="Python objects"):
            call(buffer)


def test_a_field_may_be_named_o():
    assert ucx_md.query(memoryview(np.zeros(2, [("O", "i8"), ("Oh", "i8")]))).length == 32


def test_the_cuda_interface_may_give_its_address_as_a_numpy_integer():
    memory = np.zeros(2, np.uint8)
    data = np.uint64(memory.ctypes.data), False
    assert ucx_md.query(Interface(memory, typestr="|u1", data=data)).address == data[0]


def test_text_in_the_cuda_interface_has_four_bytes_a_character():
    found = np.zeros(2, "<U4")
    ucx_md.copy(found, Interface(np.array(["pine", "teak"]), typestr="<U4"))
    assert found.tolist() == ["pine", "teak"]


def test_differing_types_warn_at_the_callers_line(torch):
    dst, src = torch.zeros(2, dtype=torch.bfloat16), np.ones(2, np.float16)
    with pytest.warns(UsageWarning, match="float16 values will be read as bfloat16") as caught:
        ucx_md.copy(dst, src)
    assert caught[0].filename == __file__
    assert dst[0] == 2**-7
    with pytest.warns(UsageWarning, match="bfloat16"):
        one_block([dst], [src], 2)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview])
def test_differing_byte_orders_warn(wrap):
    with pytest.warns(UsageWarning, match=">f4 values will be read as float32"):
        ucx_md.copy(np.zeros(2, np.float32), wrap(np.ones(2, ">f4")))
    ucx_md.copy(np.zeros(2, ">f4"), wrap(np.ones(2, ">f4")))


def test_plain_bytes_match_any_type():
    values, raw = np.ones(2, np.float32), np.zeros(8, np.uint8)
    span = ucx_md.Span(raw.ctypes.data, 8)
    for other in (raw, bytearray(8), memoryview(raw), span, raw.view("V4"), raw.view(np.float32)):
        ucx_md.copy(other, values)
        ucx_md.copy(values, other)
    assert values.tolist() == [1, 1]


def test_a_mask_warns():
    masked, plain = np.ma.array([1.0, 2.0], mask=[False, True]), np.zeros(2)
    for dst, src in (plain, masked), (masked, plain), (bytearray(16), masked):
        with pytest.warns(UsageWarning, match="mask"):
            ucx_md.copy(dst, src)
    with ucx_md.alloc(16, shared=True, domains=[]) as shared:
        masked = np.ma.array(np.asarray(shared), mask=True)
        with ucx_md.register(masked, domains=[]) as held, pytest.warns(UsageWarning, match="mask"):
            held.export()


def test_blocks_of_a_permuted_view_warn_unless_they_are_its_rows():
    dst, src = np.zeros((4, 3, 2), np.uint8), np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
    with pytest.warns(UsageWarning, match=r"block 1 is not src\[1\]"):
        one_block(dst, src.transpose(1, 0, 2), 8)
    with pytest.warns(UsageWarning, match="within a block"):
        one_block(dst.reshape(4, 2, 3), src.transpose(0, 2, 1), 6)
    one_block(dst.transpose(0, 2, 1), src.transpose(0, 2, 1), 6, 3)
    assert (dst[3] == src[3]).all()


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_a_tensor_over_a_read_only_file_is_not_written(torch, tmp_path):
    np.save(path := tmp_path / "ones.npy", np.ones(4, np.uint8))
    tensor = torch.from_numpy(np.load(path, mmap_mode="r"))
    for dst in tensor, tensor.numpy(), ucx_md.Span(tensor.data_ptr(), 4, owner=tensor):
        with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
            ucx_md.copy(dst, bytes(4))
        with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
            one_block(dst, bytes(4), 2)
        with ucx_md.register(dst, domains="host") as held:
            with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
                held.write(0, b"x")
            assert held.read(0, 4) == b"\1\1\1\1"
    with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
        ucx_md.copy(np.from_dlpack(tensor), bytes(4))


def test_other_tensors_are_written(torch, tmp_path):
    np.save(path := tmp_path / "ones.npy", ones := np.ones(4, np.uint8))
    torch.save(torch.tensor(ones), saved := io.BytesIO())
    for tensor in (
        torch.from_numpy(np.load(path, mmap_mode="c")),
        torch.from_numpy(np.load(path, mmap_mode="r+")),
        torch.load(io.BytesIO(saved.getvalue())),
        torch.tensor(ones).share_memory_(),
    ):
        ucx_md.copy(tensor[1:3], b"\5\6")
        assert tensor.tolist() == [1, 5, 6, 1]


def test_float4_is_viewed_copied_and_shared(torch):
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    packed = torch.arange(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with ucx_md.alloc(8, shared=True, domains=[]) as shared:
        tensor = torch.from_dlpack(shared.view((2, 4), packed.dtype))
        ucx_md.copy(tensor, packed)
        with ucx_md.register(tensor, domains=[]) as held, ucx_md.attach(held.export()) as attached:
            found = torch.from_dlpack(attached)
            assert (attached.dtype, found.dtype) == ("float4_e2m1fn_x2", packed.dtype)
            assert found.view(torch.uint8).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_tensor_is_read_without_python(torch):
    """A torch whose fields are not found would still work, but many times more slowly."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch cannot be read in C")
    tensor, called = torch.ones(4), []
    ucx_md.copy(tensor, bytes(16))
    sys.setprofile(lambda frame, event, _: called.append(frame.f_globals.get("__name__")))
    try:
        ucx_md.query(tensor)
    finally:
        sys.setprofile(None)
    assert "ucx_md._views.reading" in called
    assert "ucx_md._views.tensor" not in called
