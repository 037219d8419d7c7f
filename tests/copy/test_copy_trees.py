"""`copy` between trees: state dicts, tied leaves, and errors that name the leaf."""

import io
import random

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support.copies import Memory
from support.trees import paired, random_array, random_tree


@pytest.mark.parametrize("seed", range(40))
def test_a_random_tree_goes_to_the_gpu_and_back(gpu, seed):
    rng = random.Random(seed)
    tree = random_tree(rng, lambda: random_array(rng, rng.choice(("uint8", "int16", "int64"))))
    on_gpu = ucx_md.alloc_like(tree, mem_type="cuda")
    back = ucx_md.alloc_like(tree, domains="host" if seed % 2 else "cuda_copy")
    stream = gpu.stream() if seed % 4 < 2 else None
    ucx_md.copy(on_gpu, tree, stream=stream)
    ucx_md.copy(back, on_gpu, stream=stream).wait()
    for given, got in paired(tree, back):
        assert np.array_equal(given, got)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_a_snapshot_is_two_lines_and_torch_saves_and_restores_it(gpu, device):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    ).to(device)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.arange(9, device=device)).square().sum().backward()
        optimizer.step()

    def saved(tree):
        torch.save(tree, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")

    def tensors(tree):
        return tree["model"], tree["optimizer"]["state"]

    step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    expected = saved(state)
    snapshot = ucx_md.alloc_like(state)
    ucx_md.copy(snapshot, state)
    step()
    assert not torch.equal(model[0].weight.cpu(), expected["model"]["0.weight"])
    torch.testing.assert_close(tensors(saved(snapshot)), tensors(expected), rtol=0, atol=0)
    assert saved(snapshot)["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    ucx_md.copy(state, snapshot)
    torch.testing.assert_close(tensors(saved(state)), tensors(expected), rtol=0, atol=0)


def test_mappings_match_by_key_and_the_top_may_be_any_iterable():
    dst = {"a": np.zeros(2), "b": np.zeros(2)}
    ucx_md.copy(dst, {"b": np.full(2, 2.0), "a": np.ones(2)})
    assert (dst["a"][0], dst["b"][0]) == (1, 2)
    ucx_md.copy(dst.values(), (np.full(2, n, float) for n in (3, 4)))
    assert (dst["a"][0], dst["b"][0]) == (3, 4)


def test_a_set_is_refused_because_it_has_no_order_to_match_by():
    dsts, srcs = [bytearray(1), bytearray(1)], {b"a", b"b"}
    with pytest.raises(TypeError, match="no order"):
        ucx_md.copy(dsts, srcs)
    assert dsts == [b"\0", b"\0"]


@pytest.mark.timeout(60)
def test_interleaved_columns_with_different_steps_are_not_compared_in_pairs():
    table, count = np.zeros((7, 100_000), np.uint8), 100_000
    columns = [table[::3, i] if i % 2 else table[:6:2, i] for i in range(count)]
    ucx_md.copy(columns, [b"123"] * count)
    assert bytes(table[:, -2:].T.flat) == b"1\x002\x003\0\0" + b"1\0\x002\0\x003"
    with pytest.raises(ucx_md.InvalidParamError, match="two destinations overlap"):
        ucx_md.copy([*columns, table[2::2, 5]], [b"123"] * (count + 1))


def test_tied_leaves_move_once_and_need_tied_sources():
    dst, src = np.zeros((3, 4)), np.ones((3, 4))
    assert ucx_md.copy({"a": dst, "b": dst[:]}, {"a": src, "b": src[:]}).nbytes == dst.nbytes
    assert dst.all()
    with pytest.raises(ucx_md.InvalidParamError, match=r'destinations overlap.*\["[ab]"\]'):
        ucx_md.copy({"a": dst, "b": dst}, {"a": src * 2, "b": src * 3})
    assert (dst == 1).all()


@pytest.mark.parametrize(
    ("leaf", "error", "words"),
    [
        ({}, ucx_md.InvalidParamError, "exp_avg"),
        ({"exp_avg": np.ones((2, 3)), "more": np.ones(1)}, ucx_md.InvalidParamError, "more"),
        ({"exp_avg": np.ones((3, 2))}, ucx_md.InvalidParamError, r'\["exp_avg"\]'),
        ({"exp_avg": np.ones((2, 4))}, ucx_md.InvalidParamError, r'\["exp_avg"\]'),
        ({"exp_avg": object()}, TypeError, r'\["exp_avg"\]'),
        ({"exp_avg": 3}, (TypeError, ucx_md.InvalidParamError), r'\["exp_avg"\]'),
        ([np.ones((2, 3))], ucx_md.InvalidParamError, "list"),
    ],
)
def test_a_mismatch_names_the_leaf_before_a_byte_moves(leaf, error, words):
    dst = {"first": np.zeros(4), "state": {3: {"exp_avg": np.zeros((2, 3))}}}
    with pytest.raises(error, match=words) as caught:
        ucx_md.copy(dst, {"first": np.ones(4), "state": {3: leaf}})
    assert '["state"][3]' in str(caught.value)
    assert not dst["first"].any()


def test_plain_leaves_must_be_equal():
    dst = {"w": np.zeros(1), "lr": 0.1, "loss": float("nan")}
    with pytest.raises(ucx_md.InvalidParamError, match=r'\["lr"\]'):
        ucx_md.copy(dst, {**dst, "w": np.ones(1), "lr": 0.2})
    assert not dst["w"].any()
    ucx_md.copy(dst, {**dst, "w": np.ones(1)})
    assert dst["w"].all()
    with pytest.raises(TypeError, match="no buffer"):
        ucx_md.copy({"lr": 0.1}, {"lr": 0.1})


def test_a_tree_that_contains_itself_or_is_too_deep_is_refused():
    circle, deep = [np.zeros(1)], np.zeros(1)
    circle.append(circle)
    with pytest.raises(ucx_md.InvalidParamError, match="contains itself"):
        ucx_md.copy(circle, circle)
    for _ in range(65):
        deep = [deep]
    assert ucx_md.copy(deep[0], deep[0]).done()
    with pytest.raises(ucx_md.InvalidParamError, match="over 64 levels"):
        ucx_md.copy(deep, deep)


@pytest.mark.parametrize(("kind", "path"), [("pinned", "kernel"), ("pageable", "staged")])
@pytest.mark.parametrize("upload", [True, False])
def test_many_small_buffers_share_their_calls(gpu, upload, kind, path):
    rng = random.Random(0)
    dst, src = (Memory(gpu, each, 4 << 20, n) for n, each in enumerate(("device", kind)))
    dst, src = (dst, src) if upload else (src, dst)
    parts = [
        (2048 * to + rng.randrange(40), rng.randrange(4_000_000), rng.randrange(2000))
        for to in rng.sample(range(2000), 2000)
    ]
    for to, of, length in parts:
        dst.expected[to : to + length] = src.expected[of : of + length]

    def calls():
        return sum(map(sim_cuda.calls, ("cuLaunchKernel", "cuMemcpyAsync")))

    before = calls() if sim_cuda.active() else None
    dsts, srcs = [dst.part(to, n) for to, _, n in parts], [src.part(of, n) for _, of, n in parts]
    assert ucx_md.copy(dsts, srcs).path == path
    dst.check()
    assert before is None or calls() - before < 50
