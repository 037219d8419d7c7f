"""`copy_blocks` against a plain reference, on every path."""

import array
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support import command
from support.copies import Memory, noise, shuffle
from support.driver import Gpu, ok
from support.paths import TESTS

ROUTES = [
    ("device", "pinned", "kernel"),
    ("registered", "device", "kernel"),
    ("device", "device", "kernel"),
    ("vmm", "managed", "kernel"),
    ("device", "pageable", "staged"),
    ("pageable", "vmm", "staged"),
    ("seams", "device", "staged"),
    ("pageable", "pinned", "memmove"),
    ("pinned", "registered", "memmove"),
]


@pytest.mark.parametrize(("dst_kind", "src_kind", "path"), ROUTES)
def test_any_size_and_alignment_arrives_and_touches_nothing_else(gpu, dst_kind, src_kind, path):
    dst, src = Memory(gpu, dst_kind, 4 << 20, 1), Memory(gpu, src_kind, 4 << 20, 2)
    for size, count, gaps, offsets in [
        (1, 9000, (0, 2), (0, 1)),
        (7, 300, (1, 0), (3, 2)),
        (16, 5000, (0, 0), (0, 0)),
        (4096, 700, (0, 0), (0, 0)),
        (4096, 100, (0, 16), (5, 5)),
        (4099, 100, (4, 1), (1, 2)),
        (70001, 40, (3, 0), (8, 4)),
    ]:
        strides = (size + gaps[0], size + gaps[1])
        assert shuffle([dst], [src], count, size, strides=strides, offsets=offsets).path == path
        dst.check()
    src.check()


@pytest.mark.parametrize(("dst_kind", "src_kind", "path"), ROUTES)
def test_stream_order_holds_on_every_path(gpu, dst_kind, src_kind, path):
    dst, src = Memory(gpu, dst_kind, 1 << 20, 1), Memory(gpu, src_kind, 1 << 20, 2)
    fresh, stream = Memory(gpu, "device", 1 << 20, 3), gpu.stream()
    shuffle([dst], [src], 100, 4096)  # loading the kernel may wait for the GPU
    sim_cuda.stall(stream, 0.5)
    ucx_md.copy(src.part(), fresh.part(), stream=stream)
    src.expected = fresh.expected
    transfers = [shuffle([dst], [src], 100, 512, stream=stream)]
    if "pageable" not in (dst_kind, src_kind) and dst_kind != "seams":
        assert not transfers[0].done()
    transfers += [shuffle([dst], [src], 100, 512, seed=n, stream=stream) for n in range(1, 40)]
    transfers[-1].wait()
    assert all(each.done() and each.path == path for each in transfers)
    dst.check()


@pytest.mark.parametrize("kind", ["pinned", "pageable", "device"])
def test_long_blocks_go_to_the_copy_engines(gpu, kind):
    size = (4 << 20) + 11
    device, other = Memory(gpu, "device", 3 * size, 1), Memory(gpu, kind, 3 * size, 2)
    path = "staged" if kind == "pageable" else "direct"
    assert shuffle([device], [other], 2, size).path == path
    assert shuffle([other], [device], 2, size, seed=1).path == path
    device.check()
    other.check()


def test_k_and_v_of_80_layers_go_in_one_call(gpu):
    """Each layer has its own K and V on the GPU; on the host one block holds them all."""
    size, blocks, parts = 512, 64, 160
    layers = [Memory(gpu, "device", size * blocks, n) for n in range(parts)]
    host = Memory(gpu, "registered", parts * size * blocks, 999)
    to, of = list(range(40, 10, -1)), list(range(0, 60, 2))
    for part, layer in enumerate(layers):
        rows = layer.expected.reshape(blocks, size)
        host.expected.reshape(blocks, parts, size)[to, part] = rows[of]
    interleaved = host.array.reshape(blocks, parts, size)
    transfer = ucx_md.copy_blocks(
        [interleaved[:, part] for part in range(parts)],
        [layer.part() for layer in layers],
        dst_blocks=to,
        src_blocks=of,
        block_bytes=size,
        dst_stride=parts * size,
    )
    assert transfer.path == "kernel"
    host.check()


def test_blocks_move_within_one_gpu_buffer_unless_they_chain(gpu):
    cache = Memory(gpu, "device", 6400, 1)
    both = (cache.part(), cache.part())
    with pytest.raises(ucx_md.InvalidParamError, match="source overlaps"):
        ucx_md.copy_blocks(*both, dst_blocks=[1, 5], src_blocks=[5, 9], block_bytes=64)
    cache.check()
    ucx_md.copy_blocks(*both, dst_blocks=[1, 7, 3], src_blocks=[5, 9, 3], block_bytes=64)
    rows = cache.expected.reshape(-1, 64)
    rows[[1, 7]] = rows[[5, 9]]
    cache.check()


def test_host_blocks_may_chain():
    data = bytearray(b"aabbccdd")
    ucx_md.copy_blocks(data, data, dst_blocks=[1, 2, 0], src_blocks=[0, 1, 2], block_bytes=2)
    assert data == b"ccaabbdd"


@pytest.mark.sim_gpu
def test_two_gpus_and_a_driver_that_refuses_the_kernel_use_the_engines(gpu):
    here = Memory(gpu, "device", 65536, 1)
    with Gpu(1) as other:
        there = Memory(other, "device", 65536, 2)
        assert shuffle([there], [here], 20, 1000).path == "direct"
        context = ok(
            cu.cuCtxCreate(None, 0, 1) if cu.CUDA_VERSION >= 13000 else cu.cuCtxCreate(0, 1)
        )
        other.callback(cu.cuCtxDestroy, context)
        own, pinned = Memory(other, "device", 65536, 3), Memory(other, "pinned", 65536, 4)
        sim_cuda.fail("cuModuleLoadData", 222)
        assert shuffle([own], [pinned], 20, 1000).path == "direct"
        own.check()
        there.check()


@pytest.mark.sim_gpu
def test_layers_on_two_gpus_each_go_through_their_own(gpu):
    hosts, here = [Memory(gpu, "pinned", 65536, n) for n in (1, 2)], Memory(gpu, "vmm", 65536, 3)
    with Gpu(1) as other:
        there = Memory(other, "vmm", 65536, 4)
        sim_cuda.stall(0, 0.05)
        ok(cu.cuMemsetD8Async(there.address, 9, 65536, 0))
        there.expected[:] = 9
        assert shuffle(hosts, [here, there], 20, 1000).path == "kernel"
    for host in hosts:
        host.check()


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        bytes,
        lambda values: array.array("H", values),
        lambda values: [np.int32(value) for value in values],
        lambda values: np.array(values[::-1], np.int8)[::-1],
        lambda values: np.array(values, np.uint64),
        lambda values: pytest.importorskip("torch").tensor(values),
    ],
)
def test_indices_are_sequences_or_integer_arrays(make):
    dst = bytearray(6)
    ucx_md.copy_blocks(dst, b"aabbcc", dst_blocks=make([2, 0]), src_blocks=range(2), block_bytes=2)
    assert dst == b"bb\0\0aa"


def test_indices_may_be_on_the_gpu():
    dst, indices = bytearray(6), ucx_md.alloc(8, mem_type="cuda").view((2,), "int32")
    ucx_md.copy(indices, np.array([2, 0], np.int32))
    ucx_md.copy_blocks(dst, b"aabbcc", dst_blocks=indices, src_blocks=[0, 1], block_bytes=2)
    assert dst == b"bb\0\0aa"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"dst_blocks": [0, 8]}, ucx_md.InvalidParamError, "index 8 in dst_blocks .* 8 blocks"),
        ({"src_blocks": [0, -1]}, ucx_md.InvalidParamError, "index -1 in src_blocks"),
        ({"src_blocks": [0, 2**70]}, ucx_md.InvalidParamError, "out of range"),
        ({"src_blocks": np.array([0, 2**63], np.uint64)}, ucx_md.InvalidParamError, "of range"),
        ({"dst_blocks": [3, 3]}, ucx_md.InvalidParamError, "block 3 is repeated"),
        ({"dst_blocks": [1]}, ucx_md.InvalidParamError, "1 dst_blocks, but 2"),
        ({"dst_blocks": [0.0, 1.0]}, TypeError, "integer"),
        ({"dst_blocks": [False, True]}, TypeError, "integers"),
        ({"dst_blocks": np.array([0.0, 1.0])}, TypeError, "integers"),
        ({"dst_blocks": np.array([0, 1], ">i4")}, TypeError, "byte order"),
        ({"dst_blocks": np.array([[0, 1]])}, ucx_md.InvalidParamError, "one dimension"),
        ({"dst_blocks": {0, 1}}, TypeError, "sequence"),
        ({"dst_blocks": ucx_md.Span(4096, 2, mem_type="cuda", device=0)}, TypeError, "integers"),
        ({"dst_blocks": range(2**70)}, ucx_md.OutOfMemoryError, "reading dst_blocks"),
        ({"dst_blocks": np.broadcast_to(0, 2**50)}, ucx_md.OutOfMemoryError, "reading dst_blocks"),
        ({"block_bytes": 0}, ucx_md.InvalidParamError, "at least 1"),
        ({"block_bytes": 65}, ucx_md.InvalidParamError, "has 0 blocks"),
        ({"dst_stride": 4}, ucx_md.InvalidParamError, "below block_bytes"),
        ({"dst_stride": 57}, ucx_md.InvalidParamError, "has 1 blocks"),
        ({"src": np.ones((8, 16), np.uint8)[:, :8]}, ucx_md.InvalidParamError, "has gaps"),
    ],
)
def test_bad_arguments_raise_before_a_byte_moves(change, error, words):
    dst = np.zeros(64, np.uint8)
    good = {"src": noise(64), "dst_blocks": [0, 1], "src_blocks": [2, 3], "block_bytes": 8}
    with pytest.raises(error, match=words):
        ucx_md.copy_blocks(dst, **{**good, **change})
    assert not dst.any()


def test_a_repeat_is_found_among_sparse_indices_and_across_buffers():
    dst, src = np.zeros(1 << 20, np.uint8), noise(16)
    with pytest.raises(ucx_md.InvalidParamError, match="block 900001 is repeated"):
        ucx_md.copy_blocks(
            dst, src, dst_blocks=[900001, 0, 900001], src_blocks=[0, 1, 2], block_bytes=1
        )
    with pytest.raises(ucx_md.InvalidParamError, match="two destinations"):
        ucx_md.copy_blocks(
            [dst, dst[9:]], [src, src], dst_blocks=[0, 1], src_blocks=[0, 1], block_bytes=8
        )
    assert not dst.any()


def test_threads_share_the_kernels_lists(gpu):
    jobs = [
        (Memory(gpu, "device", 1 << 18, n), Memory(gpu, "pinned", 1 << 18, 9 + n), gpu.stream())
        for n in range(6)
    ]

    def work(job):
        device, host, stream = job
        for seed in range(15):
            shuffle([device], [host], 200, 256, seed=seed, stream=stream)
        shuffle([host], [device], 200, 256, stream=stream).wait()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, jobs))
    for device, host, _ in jobs:
        device.check()
        host.check()


@pytest.mark.real_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_kernels_stay_within_their_blocks_under_compute_sanitizer():
    # The first and last blocks end with their allocations, where the tool sees any overrun.
    program = """
import struct, pytest, ucx_md
from support.copies import Memory, shuffle
from support.driver import Gpu, write
from support.layouts import GpuArray, Layout
with Gpu() as gpu:
    for size in (1, 3, 9, 17, 4096, 4101, 12290):
        for kind in ("device", "pinned"):
            for to, of in ((0, 0), (1, 0), (0, 3), (2, 2)):
                dst = Memory(gpu, "device", 4 * size + to, 1)
                src = Memory(gpu, kind, 4 * size + of, 2)
                assert shuffle([dst], [src], 4, size, offsets=(to, of), seed=2).path == "kernel"
                dst.check()
    # A list of ranges, and then short rows that are reversed, with indices on the GPU.
    dst, src = Memory(gpu, "device", 50_000, 1), Memory(gpu, "device", 50_001, 2)
    parts = ([m.part(n * 5000 + i, 5000) for n in range(10)] for i, m in enumerate((dst, src)))
    assert ucx_md.copy(*parts).path == "kernel"
    write(indices := gpu.alloc(12), struct.pack("3i", 9, 10, 0))
    to, of = Layout(0, (10, 2500), (5000, 2), 2), Layout(4999, (10, 2500), (5000, -2), 2)
    with ucx_md.CopyPlan(to.view(dst), of.view(src), dim=0) as plan:
        with pytest.raises(ucx_md.InvalidParamError, match="out of range"):
            plan.run(dst_blocks=GpuArray(indices, (3,), "<i4"))
"""
    sanitizer = ("compute-sanitizer", "--report-api-errors=no")
    output = command.run(*sanitizer, sys.executable, "-c", program, path=TESTS).stdout
    assert "ERROR SUMMARY: 0 errors" in output, output
