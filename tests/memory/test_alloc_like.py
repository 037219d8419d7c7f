"""`alloc_like`: the same tree, in one allocation."""

import collections
import gc
import io
import itertools
import random
import types

import numpy as np
import pytest

import ucx_md
from support.fake_domain import Fake
from support.trees import paired, random_array, random_tree

NUMPY_TYPES = ("bool", "uint8", "int16", "float16", "float32", "int64", "complex128")
UNUSUAL_TYPES = (">f4", "S3", "U2", "datetime64[s]", "i2,f8")


def assert_laid_out(pairs, address):
    """Check that only tied leaves overlap, and that no more than padding lies between the rest."""
    places = {}
    for given, got in pairs:
        if got.nbytes:
            place = address(got), address(got) + got.nbytes
            assert places.setdefault(id(given), place) == place and place[0] % 256 == 0
    for (_, end), (start, _) in itertools.pairwise(sorted(places.values())):
        assert 0 <= start - end < 256


def is_dense(array):
    order = np.argsort(array.strides)[::-1]
    return array.size and array.transpose(order).flags.c_contiguous


@pytest.mark.parametrize("seed", range(30))
def test_random_trees_of_arrays(seed):
    rng = random.Random(seed)
    tree = random_tree(rng, lambda: random_array(rng, rng.choice(NUMPY_TYPES + UNUSUAL_TYPES)))
    pairs = list(paired(tree, ucx_md.alloc_like(tree, domains=(), shared=seed % 3 == 0)))
    gc.collect()
    for given, got in pairs:
        assert (type(got), got.shape, got.dtype) == (np.ndarray, given.shape, given.dtype)
        if is_dense(given):
            assert all(
                a == b or n == 1
                for a, b, n in zip(got.strides, given.strides, got.shape, strict=True)
            )
        else:
            assert got.flags.c_contiguous
        got[...] = given
    assert all(
        np.array_equal(got.view(f"V{got.itemsize}"), given.view(f"V{got.itemsize}"))
        for given, got in pairs
        if not got.dtype.names
    )
    assert_laid_out(pairs, lambda array: array.ctypes.data)


@pytest.mark.parametrize("mem_type", ["host", pytest.param("cuda", marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize("seed", range(20))
def test_random_trees_of_tensors_survive_torch_save(seed, mem_type):
    torch = pytest.importorskip("torch")
    rng = random.Random(seed)

    def tensor():
        shape = [rng.choice((0, 1, 2, 3, 3, 4, 5)) for _ in range(rng.randrange(4))]
        dtype = rng.choice((torch.bool, torch.bfloat16, torch.int64, torch.complex64))
        made = torch.randint(0, 3, shape, generator=generator).to(dtype)
        made = made.permute(rng.sample(range(len(shape)), len(shape)))
        return made.expand(2, *made.shape) if rng.random() < 0.2 else made

    generator = torch.Generator().manual_seed(seed)
    tree = random_tree(rng, tensor)
    options = {"mem_type": mem_type, "shared": seed % 3 == 0}
    result = ucx_md.alloc_like(tree, domains=(), **options)
    pairs = list(paired(tree, result))
    for given, got in pairs:
        assert (type(got), got.shape, got.dtype) == (torch.Tensor, given.shape, given.dtype)
        assert got.is_cuda == (mem_type == "cuda") and got.untyped_storage().nbytes() == got.nbytes
        if 0 in given.stride() or not given.numel():
            assert got.is_contiguous()
        else:
            assert got.squeeze().stride() == given.squeeze().stride()
        got.copy_(given)
    assert_laid_out(pairs, torch.Tensor.data_ptr)
    torch.save(result, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert all(torch.equal(given, got) for given, got in paired(tree, loaded))


def test_a_snapshot_of_a_model_and_its_optimizer_loads_again():
    torch = pytest.importorskip("torch")

    def make():
        layers = torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 256)
        layers[2].weight = layers[0].weight
        model = torch.nn.Sequential(*layers).bfloat16()
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = make()
    model(torch.randn(4, 256).bfloat16()).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    snapshot = ucx_md.alloc_like(state, domains=())
    for given, got in paired(state, snapshot):
        got.copy_(given)
    torch.save(snapshot, file := io.BytesIO())
    assert 3 << 17 < file.tell() < (3 << 17) + 32768  # the tied weight once, and its two moments
    for source in (snapshot, torch.load(io.BytesIO(file.getvalue()))):
        weights = source["model"]
        assert weights._metadata == state["model"]._metadata
        assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()
        model, optimizer = make()
        model.load_state_dict(weights)
        optimizer.load_state_dict(source["optimizer"])
        loaded = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert all(torch.equal(given, got) for given, got in paired(state, loaded))
    parameters = ucx_md.alloc_like(model.parameters(), domains=())
    assert [each.shape for each in parameters] == [each.shape for each in model.parameters()]


def test_views_of_one_address_are_tied_only_if_all_else_is_equal():
    base = np.zeros((4, 4), "float32")
    got = ucx_md.alloc_like([base, base[:], base.T, base[:2], base.view("int32")], domains=())
    assert [each.ctypes.data - got[0].ctypes.data for each in got] == [0, 0, 256, 512, 768]


def test_bfloat16_of_numpy():
    dtype = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
    assert ucx_md.alloc_like(np.zeros(3, dtype), domains=()).dtype == dtype


@pytest.mark.parametrize("shared", [False, True])
def test_arrays_become_buffers_on_the_gpu(gpu, shared):
    tree = [np.zeros((2, 3), "float16").T, np.zeros((), "int64"), np.zeros(2, "S3"), b"", b"abc"]
    got = ucx_md.alloc_like(tree, mem_type="cuda", shared=shared)
    assert {(type(each), each.mem_type) for each in got} == {(ucx_md.Buffer, "cuda")}
    assert [(each.dtype, each.shape, each.strides) for each in got] == [
        ("float16", (3, 2), (2, 6)),
        ("int64", (), ()),
        ("uint8", (2, 3), (3, 1)),
        ("uint8", (0,), (1,)),
        ("uint8", (3,), (1,)),
    ]


@pytest.mark.sim_gpu
def test_a_torch_without_cuda_is_named_and_nothing_is_left(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with ucx_md.Context() as context:
        with pytest.raises(ucx_md.UnsupportedError, match=r"leaf \[1\] .* has no CUDA") as kept:
            context.alloc_like([b"a", torch.ones(1)], mem_type="cuda")
        assert kept.traceback and not context.regions()


def test_one_pin_lasts_until_the_last_leaf_dies():
    with ucx_md.Context(domains=[Fake()]) as context:
        first, last = context.alloc_like([bytes(5), np.ones(3)], alignment="8K")
        assert first.address % 8192 == 0 and last.ctypes.data == first.address + 8192
        first.close()
        assert len(context.regions()) == 1
        del last
        assert not context.regions()


def test_other_containers():
    tree = types.MappingProxyType({"a": collections.defaultdict(list, b=b"x"), "on": np.True_})
    got = ucx_md.alloc_like(tree, domains=())
    assert type(got) is dict and got["a"].default_factory is list and got["on"] is np.True_
    assert ucx_md.alloc_like({"a": []}) == {"a": []}


def nested(depth):
    tree = b"x"
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize("call", [ucx_md.alloc_like, ucx_md.register_many])
def test_what_is_no_tree_is_refused(call):
    cycle = {"a": [b"x"]}
    cycle["a"] += [cycle, cycle]
    with pytest.raises(ucx_md.InvalidParamError, match=r'contains itself at \["a"\]\[1\]$'):
        call(cycle)
    call(nested(64), domains=())
    for depth in (65, 5000):
        with pytest.raises(ucx_md.InvalidParamError, match="over 64 levels deep"):
            call(nested(depth))
    with pytest.raises(TypeError, match=r'\["state"\]\[3\]\["m"\] of \w+: a set is no buffer'):
        call({"w": b"x", "state": {2: None, 3: {"m": set()}}})
    for plain in ([None], {"lr": [0.1]}):
        with pytest.raises(TypeError, match="there is no buffer here"):
            call(plain)


def test_the_options_are_checked_by_alloc():
    with pytest.raises(TypeError, match="pinned"):
        ucx_md.alloc_like([b"x"], pinned=True)
    with pytest.raises(ucx_md.InvalidParamError, match="alignment"):
        ucx_md.alloc_like([b"x"], alignment=3)


def test_a_view_that_dlpack_cannot_tell_from_its_base_keeps_its_own_dtype():
    torch = pytest.importorskip("torch")
    base = torch.zeros(4, dtype=torch.uint8)
    made = ucx_md.alloc_like([base, base.view(torch.uint4)], domains=())
    assert [each.dtype for each in made] == [torch.uint8, torch.uint4]
