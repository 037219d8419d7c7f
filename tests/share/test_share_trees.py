"""Nested trees through `register_many`, `export` and `attach_many`."""

import fractions
import json
import math
import random

import numpy as np
import pytest

import ucx_md
from support.trees import paired, random_array, random_tree
from ucx_md._share import keys

pytest_plugins = ["support.peer"]


def shared(nbytes=8):
    return ucx_md.alloc(nbytes, shared=True, domains=())


def exported(tree):
    with ucx_md.register_many(tree, domains=()) as registrations:
        key = registrations.export()
        return key, ucx_md.attach_many(key)


def built_in(kind):
    return next(each for each in (dict, list, tuple) if issubclass(kind, each))


@pytest.mark.parametrize("seed", range(30))
def test_random_trees_arrive_as_they_were_given(seed):
    rng = random.Random(seed)

    def array():
        dtype = rng.choice(("bool", "int16", "float32", "complex128"))
        return random_array(rng, dtype, lambda nbytes, _: np.asarray(shared(nbytes)))

    tree = random_tree(rng, array)
    for given, got in paired(tree, exported(tree)[1], built_in):
        arrived = np.asarray(got)
        assert (arrived.shape, arrived.dtype) == (given.shape, given.dtype)
        assert arrived.tobytes() == given.tobytes()
        assert arrived.ctypes.data == given.ctypes.data or not given.size


@pytest.mark.parametrize("mem_type", ["host", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_an_optimizers_snapshot_reaches_another_process(peer, mem_type):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3).bfloat16()).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()
    snapshot = ucx_md.alloc_like(state, mem_type=mem_type, shared=True, domains=())
    for given, got in paired(state, snapshot):
        got.copy_(given)
    with ucx_md.register_many(snapshot, domains=()) as registrations:
        assert len(registrations) == 6
        peer("got = ucx_md.attach_many(key)", key=registrations.export())
    assert peer("got['param_groups']") == state["param_groups"]
    arrived = peer("{k: (v.dtype, v.shape, contents(v)) for k, v in got['state'][0].items()}")
    assert arrived == {
        name: (str(t.dtype)[6:], t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for name, t in state["state"][0].items()
    }


def test_only_what_version_1_cannot_express_takes_version_2():
    buffer = shared()
    flat = [[buffer], (buffer,), {"a": buffer, 1: buffer}, iter([buffer]), [], {}]
    nested = [[[buffer]], [buffer, None], {"a": []}, iter([(buffer,)])]
    assert [exported(tree)[0][4] for tree in flat + nested] == [1] * 6 + [2] * 4


def test_the_layout_of_a_tree_in_a_key_is_pinned():
    key, _ = exported({"a": (shared(), None, 1j), 3: [True, -math.inf, "é", []]})
    names = rb'["dict","a",["tuple",[],null,["complex",0.0,1.0]],3,["list",true,-Infinity,"\u00e9",'
    assert key[12] == 5 and key[:-4].endswith(names + b'["list"]]]')


def test_scalars_of_numpy_arrive_as_pythons():
    _, got = exported([shared(), np.float32(0.5), np.int8(3), np.True_, math.nan])
    assert repr(got[1:]) == "[0.5, 3, True, nan]"


def test_a_key_has_the_tree_as_it_was_registered():
    tree = {"a": [shared()], "step": 1}
    with ucx_md.register_many(tree, domains=()) as registrations:
        tree["a"].clear()
        tree["step"] = 2
        got = ucx_md.attach_many(registrations.export())
    assert (len(got["a"]), got["step"]) == (1, 1)


def test_the_deepest_tree_travels():
    tree = shared()
    for _ in range(64):
        tree = [tree]
    assert len(list(paired(tree, exported(tree)[1]))) == 1


@pytest.mark.parametrize(
    "leaf",
    [fractions.Fraction(1, 3), 1 << 20000, np.timedelta64(1, "ns"), {1.5: None}],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_plain_leaf_that_cannot_travel_is_named(leaf):
    with pytest.raises(ucx_md.InvalidParamError, match=r'at \["b"\]\[0\]'):
        exported({"a": shared(), "b": [leaf]})


def test_a_buffer_that_cannot_travel_is_named():
    for leaf in bytearray(8), np.asarray(shared()).view(">f4"):
        with pytest.raises(ucx_md.UnsupportedError, match=r'entry \["b"\]\[1\] .* cannot export'):
            exported({"a": shared(), "b": [None, leaf]})


def test_a_buffer_that_a_domain_refuses_is_named(gpu):
    tree = {"a": bytearray(8), "b": [None, ucx_md.alloc(8, mem_type="cuda")]}
    with pytest.raises(ucx_md.UnsupportedError, match=r'entry \["b"\]\[1\] .* not host'):
        ucx_md.register_many(tree, domains="host")


@pytest.mark.parametrize(
    "names",
    [
        *('["list"]', '["list",[],[]]', "[]", "1", '["set",[]]', '["list",[],{}]', "[[],[]]"),
        *('["dict","a",[],"a",1]', '["dict","a",[],"b"]', '["dict",true,[]]', '["dict",[],1]'),
        *('["list",[],["complex","1",2]]', '["list",' * 65 + "[]" + "]" * 65, "[" * 100_000),
    ],
    ids=lambda names: names[:30],
)
def test_a_malformed_tree_is_refused(names, monkeypatch):
    parsed = keys.decode(exported([[shared()]])[0])
    with monkeypatch.context() as patch:
        patch.setattr(json, "dumps", lambda *_, **__: names)
        key = keys.encode(parsed)
    with pytest.raises(ucx_md.InvalidParamError, match="altered: its tree"):
        ucx_md.attach_many(key)
