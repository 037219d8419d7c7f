"""`dim` and `pad`: the KV caches of serving engines, each in one call, against torch's indexing."""

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support.copies import Memory
from support.driver import MIB, with_gpu
from support.layouts import Layout
from support.processes import in_subprocess

# Layers, blocks, tokens of a block, heads, and a head's size.
L, B, N, H, D = 3, 11, 4, 2, 40
T = B * N


def whole(array):
    return [array]


def stored_as(order):
    """vLLM's cache: logically `[L, B, H, N, 2D]`, and stored in another order."""
    sizes = dict(zip("LBHNC", (L, B, H, N, 2 * D), strict=True))
    axes = [order.index(name) for name in "LBHNC"]
    return [sizes[name] for name in order], lambda a: [a.transpose(axes)], 1


def layers_at(axis):
    return lambda a: list(np.moveaxis(a, axis, 0))


def k_and_v_of_layers(axis):
    return lambda a: [layer for half in np.moveaxis(a, axis, 1) for layer in half]


# Each side is the shape of its memory, the views of it that are passed, and the blocks' dimension.
VLLM_HOST = (B, L, H, N, 2 * D), lambda a: [a.transpose(1, 0, 2, 3, 4)], 1
SGLANG_TOKENS = (2, L, T, H, D), k_and_v_of_layers(1), 0
LMCACHE_HOST = (2, L, T, H * D), lambda a: list(a.reshape(2, L, B, N, H, D).swapaxes(0, 1)), 1
ENGINES = {
    **{
        f"vLLM {order}": (stored_as(order), VLLM_HOST)
        for order in ("LBNHC", "LBHNC", "BLHNC", "BLNHC", "BHLNC", "LHBNC")
    },
    "vLLM, padded pages": (
        ((L, B, H * N * 2 * D + 24), lambda a: list(a[..., :-24]), 0),
        ((B, L, H * N * 2 * D), layers_at(1), 0),
    ),
    "vLLM, K before V": (((L, 2, B, N, H, D), list, 1), ((B, L, 2, N, H, D), layers_at(1), 0)),
    "vLLM, rows of 584 bytes": (((L, B, N, 292), list, 0), ((B, L, N, 292), layers_at(1), 0)),
    "vLLM, rows of 656 bytes": (((L, B, N, 328), whole, 1), ((B, L, N, 328), whole, 0)),
    "SGLang, tokens first": (SGLANG_TOKENS, ((2, T, L, H, D), k_and_v_of_layers(2), 0)),
    "SGLang, layers first": (SGLANG_TOKENS, SGLANG_TOKENS),
    "SGLang, pages first": (
        ((2, L, B, H, N, D), k_and_v_of_layers(1), 0),
        ((2, B, L, N, H, D), lambda a: k_and_v_of_layers(2)(a.swapaxes(3, 4)), 0),
    ),
    "LMCache, K before V": (((L, 2, B, N, H, D), list, 1), LMCACHE_HOST),
    "LMCache, blocks first": (((L, B, 2, N, H, D), list, 0), LMCACHE_HOST),
    "LMCache, a slot for each token": (
        ((L, 2, T, H * D), list, 1),
        ((2, L, T, H * D), layers_at(1), 1),
    ),
}


class Side:
    def __init__(self, gpu, kind, description, seed):
        shape, select, self.dim = description
        self.memory = Memory(gpu, kind, 2 * int(np.prod(shape)), seed)
        self.expected = select(self.memory.expected.view(np.int16).reshape(shape))
        start = self.memory.expected.ctypes.data
        self.views = [
            Layout(each.ctypes.data - start, each.shape, each.strides, 2).view(self.memory)
            for each in self.expected
        ]


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("kind", ["pinned", "pageable"])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_cache_moves_as_torch_would_index_it(gpu, engine, kind, planned):
    torch = pytest.importorskip("torch")
    sides = Side(gpu, "device", ENGINES[engine][0], 1), Side(gpu, kind, ENGINES[engine][1], 2)
    to, of = [7, -1, 2, 10, 3, 0, -1], [0, 5, 10, 4, -1, 4, -1]
    moved = torch.tensor([pair for pair in zip(to, of, strict=True) if -1 not in pair])
    for dst, src in (sides, sides[::-1]):
        for into, out_of in zip(dst.expected, src.expected, strict=True):
            into = torch.from_numpy(into).movedim(dst.dim, 0)
            picked = torch.from_numpy(out_of).movedim(src.dim, 0)[moved[:, 1]]
            into[moved[:, 0]] = picked.reshape(-1, *into.shape[1:])
        options, indices = {"dim": (dst.dim, src.dim), "pad": -1}, {"dst_blocks": to}
        if planned:
            ucx_md.CopyPlan(dst.views, src.views, **options).run(src_blocks=of, **indices)
        else:
            ucx_md.copy_blocks(dst.views, src.views, src_blocks=of, **indices, **options)
        dst.memory.check()
        src.memory.check()


@pytest.mark.parametrize("layers_first", [False, True])
@pytest.mark.parametrize("kind", ["pinned", "registered"])
def test_long_host_runs_go_through_scratch_on_the_gpu_in_stream_order(gpu, kind, layers_first):
    layers, count, size, stream = 33, 80, 32 << 10, gpu.stream()
    host_shape = (layers, count, size // 2) if layers_first else (count, layers, size // 2)
    device = Side(gpu, "device", ((layers, count, size // 2), list, 0), 1)
    host = Side(gpu, kind, (host_shape, layers_at(0 if layers_first else 1), 0), 2)
    rng = np.random.default_rng(0)
    for dst, src in ((device, host), (host, device)):
        blocks = {device: rng.permutation(count)[:70], host: np.arange(70) + 5}
        if not layers_first:
            rng.shuffle(blocks[host])
        for into, out_of in zip(dst.expected, src.expected, strict=True):
            into[blocks[dst]] = out_of[blocks[src]]
        indices = {"dst_blocks": blocks[dst], "src_blocks": blocks[src]}
        transfer = ucx_md.copy_blocks(dst.views, src.views, dim=0, stream=stream, **indices)
        assert transfer.nbytes > 64 * MIB
    transfer.wait()
    device.memory.check()
    host.memory.check()


@with_gpu
def relay_with_its_own_stream_stalled(gpu):
    device, host = Memory(gpu, "device", 72 * MIB, 1), Memory(gpu, "pageable", 72 * MIB, 2)
    for half in np.split(host.array, [35 * MIB + 4096]):  # A run passes from one pin into the next.
        gpu.enter_context(ucx_md.register(half, extent="exact"))
    plan, stream = ucx_md.CopyPlan(host.array, device.part(), block_bytes="32K"), gpu.stream()
    for seed in range(2):
        blocks = np.random.default_rng(seed).permutation(72 * 32)
        host.expected = device.expected.reshape(len(blocks), -1)[blocks].flatten()
        if seed:
            sim_cuda.stall(sim_cuda.newest_stream(), 1)
        plan.run(src_blocks=blocks, stream=stream).wait()
        host.check()
    return sim_cuda.calls("cuMemcpyBatchAsync")


@pytest.mark.sim_gpu
def test_a_relay_ends_only_when_both_of_its_streams_have():
    assert in_subprocess(relay_with_its_own_stream_stalled).value > 0


def test_a_negative_dim_counts_from_the_end():
    dst, src = np.zeros((2, 3), int), np.arange(8).reshape(2, 4)
    ucx_md.copy_blocks(dst, src, dst_blocks=[2, 0], src_blocks=[1, 3], dim=-1)
    assert dst.tolist() == [[3, 0, 1], [7, 0, 5]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "one of dim and block_bytes"),
        ({"dim": 0, "block_bytes": 8}, "one of dim and block_bytes"),
        ({"dim": 0, "dst_stride": 8}, "strides are the arrays' own"),
        ({"dim": 2}, "dim=2 is out of range"),
        ({"dim": 0.0}, "must be an integer"),
        ({"dim": (0, 1)}, "blocks differ"),
        ({"dim": 0, "pad": -2}, "index -1 in src_blocks is out of range"),
    ],
)
def test_bad_arguments_raise_before_a_byte_moves(options, words):
    dst = np.zeros((2, 3))
    with pytest.raises(ucx_md.InvalidParamError, match=words):
        ucx_md.copy_blocks(dst, np.ones((2, 3)), dst_blocks=[0, 1], src_blocks=[0, -1], **options)
    assert not dst.any()
