"""`CopyPlan`: its lifetime, stale memory, indices on the GPU, and graphs."""

import gc
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support.copies import Memory, noise
from support.driver import GLOBAL, Gpu, ok, write
from support.layouts import GpuArray
from support.processes import in_subprocess
from support.waiting import eventually, stays

BLOCKS = 12


def on_gpu(gpu, values, dtype="int64"):
    values = np.array(values, dtype)
    write(address := gpu.alloc(values.nbytes), values.tobytes())
    return GpuArray(address, values.shape, values.dtype.str)


def refill(indices, values):
    write(indices.__cuda_array_interface__["data"][0], np.array(values).tobytes())


class Cache:
    """Two layers on the GPU and on the host, and a plan from one to the other."""

    def __init__(self, gpu, kinds=("device", "pinned"), size=4096, **options):
        self.dsts, self.srcs = (
            [Memory(gpu, kind, BLOCKS * size, 2 * side + n) for n in range(2)]
            for side, kind in enumerate(kinds)
        )
        parts = ([each.part() for each in side] for side in (self.dsts, self.srcs))
        self.plan = ucx_md.CopyPlan(*parts, block_bytes=size, **options)

    def check(self, to=(), of=()):
        for dst, src in zip(self.dsts, self.srcs, strict=True):
            blocks = src.expected.reshape(BLOCKS, -1)[list(of)]
            dst.expected.reshape(BLOCKS, -1)[list(to)] = blocks
            dst.check()
            src.check()


def capture(gpu, stream, queue):
    """Return a graph of what `queue` does, ready to launch."""
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    try:
        queue()
    finally:
        graph = ok(cu.cuStreamEndCapture(stream))
        gpu.callback(cu.cuGraphDestroy, graph)
    return gpu.own(cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy)


def replay(graph, stream):
    ok(cu.cuGraphLaunch(graph, stream))
    ok(cu.cuStreamSynchronize(stream))


@pytest.mark.parametrize("kind", ["pinned", "pageable", "seams", "device"])
def test_a_plan_runs_again_and_again_and_a_side_without_indices_counts(gpu, kind):
    cache = Cache(gpu, ("device", kind))
    assert cache.plan.run(dst_blocks=[3, 1], src_blocks=[0, 0]).nbytes == 4 * 4096
    cache.check([3, 1], [0, 0])
    cache.plan.run(dst_blocks=np.array([9, 4]), stream=gpu.stream()).wait()
    cache.check([9, 4], [0, 1])
    cache.plan.run(src_blocks=(11, 5))
    cache.check([0, 1], [11, 5])
    assert cache.plan.run(dst_blocks=[], src_blocks=[]).path == "none"
    cache.plan.run()
    cache.check(range(BLOCKS), range(BLOCKS))


def test_a_plan_of_whole_trees_copies_todays_values_and_takes_no_indices():
    dst, src = {"a": np.zeros((2, 3))}, {"a": np.zeros((3, 2)).T}
    plan = ucx_md.CopyPlan(dst, src)
    for value in (1, 2):
        src["a"][0] = value
        plan.run()
        assert dst["a"].tolist() == [[value] * 3, [0] * 3]
    with pytest.raises(ucx_md.InvalidParamError, match="indices need blocks"):
        plan.run(dst_blocks=[0])


def test_a_plan_keeps_its_buffers_until_it_is_closed():
    dst, src = np.zeros(8), np.ones(8)
    alive = weakref.ref(src)
    with ucx_md.CopyPlan(dst, src) as plan:
        del src
        plan.run()
        assert dst.all() and alive() is not None
    assert alive() is None
    with pytest.raises(ucx_md.InvalidParamError, match="closed"):
        plan.run()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize(
    "replace",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.resize_(1 << 20),
        lambda t: setattr(t, "data", t.clone()),
        lambda t: t.set_(t.clone()),
        lambda t: t.as_strided_((8,), (1,), 8),
    ],
)
def test_a_tensor_whose_memory_was_replaced_is_stale(replace, device):
    torch = pytest.importorskip("torch")
    dst, src = ({name: torch.full((64,), n, device=device) for name in "ab"} for n in (0, 1))
    plan = ucx_md.CopyPlan(dst, src)
    replace(src["b"])
    for _ in range(2):
        with pytest.raises(ucx_md.StaleError, match=r'source.*\["b"\]'):
            plan.run()
    assert not dst["a"].any()


def test_a_tensor_of_a_torch_that_cannot_be_read_in_c_is_watched_too():
    torch = pytest.importorskip("torch")

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    dst, src = np.zeros(4, np.float32), torch.ones(4).as_subclass(Older)
    plan = ucx_md.CopyPlan(dst, src)
    plan.run()
    assert dst.all()
    src.data = torch.zeros(4)
    with pytest.raises(ucx_md.StaleError, match="source"):
        plan.run()


def test_a_tensor_that_was_empty_and_has_got_memory_is_stale():
    torch = pytest.importorskip("torch")
    dst, src = ({"a": torch.ones(4)[2:2], "b": torch.empty(0), "c": torch.ones(4)} for _ in "ds")
    plan = ucx_md.CopyPlan(dst, src)
    src["a"].data = src["b"].data = torch.empty(0)
    assert plan.run().nbytes == 16
    src["b"].data = torch.ones(4)
    with pytest.raises(ucx_md.StaleError, match=r'source.*\["b"\]'):
        plan.run()


@pytest.mark.parametrize("named_at_first", [False, True])
@pytest.mark.parametrize("in_span", [False, True])
def test_without_a_stream_a_run_follows_the_producers_stream_of_the_moment(
    gpu, named_at_first, in_span
):
    device, host, later = Memory(gpu, "device", 4096, 1), bytearray(4096), gpu.stream()
    array = GpuArray(device.address, (4096,), "|u1")
    array.__cuda_array_interface__["stream"] = int(gpu.stream()) if named_at_first else None
    source = ucx_md.Span(device.address, 4096, owner=array) if in_span else array
    plan = ucx_md.CopyPlan(host, source)
    array.__cuda_array_interface__["stream"] = int(later)
    sim_cuda.stall(later, 0.2)
    ok(cu.cuMemsetD8Async(device.address, 6, 4096, later))
    plan.run()
    assert host == bytes([6]) * 4096


def test_every_layer_of_one_owner_is_watched():
    torch = pytest.importorskip("torch")
    layers, other = list(torch.zeros(3, 4)), torch.ones(4)
    plan = ucx_md.CopyPlan(layers, [other] * 3)
    layers[2].set_(torch.zeros(4))
    with pytest.raises(ucx_md.StaleError, match=r"destination.*\[2\]"):
        plan.run()
    array = np.zeros((3, 4), np.float32)
    plan = ucx_md.CopyPlan(list(array), [other] * 3)
    array.resize((3000, 4), refcheck=False)
    with pytest.raises(ucx_md.StaleError, match="destination"):
        plan.run()


def test_a_tensor_that_is_copied_on_write_never_changes_its_twin():
    torch = pytest.importorskip("torch")
    first = torch.ones(4)
    second = torch._lazy_clone(first)
    ucx_md.copy(second, torch.zeros(4))
    assert first.all() and not second.any()
    plan = ucx_md.CopyPlan(first, second)
    third = torch._lazy_clone(first)
    with pytest.raises(ucx_md.StaleError):
        plan.run()
    assert third.all()


def test_gpu_memory_that_was_freed_and_allocated_again_is_stale(gpu):
    address, kept = gpu.alloc(4096), gpu.alloc(4096)
    plan = ucx_md.CopyPlan([ucx_md.Span(each, 4096) for each in (kept, address)], [bytes(4096)] * 2)
    plan.run()
    gpu.free(address)
    gpu.alloc(4096)
    with pytest.raises(ucx_md.StaleError, match="destination"):
        plan.run()


def test_a_plan_follows_its_host_memory_as_it_is_pinned_and_unpinned(gpu):
    device, host = Memory(gpu, "device", 1 << 16, 1), Memory(gpu, "pageable", 1 << 16, 2)

    def path(seed):
        host.array[:] = device.expected[:] = noise(1 << 16, seed)
        device.expected = device.expected.reshape(2, 32, -1)[:, ::-1].flatten()
        transfer = plan.run(dst_blocks=range(31, -1, -1))
        device.check()
        return transfer.path

    with ucx_md.register(host.array):
        halves = [device.part(n << 15, 1 << 15) for n in range(2)], np.split(host.array, 2)
        plan = ucx_md.CopyPlan(*halves, block_bytes=1024)
        assert path(3) == "kernel"
    assert path(4) == "staged"
    with ucx_md.register(host.array):
        assert path(5) == "kernel"


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("size", [24, 4096 + 48])
@pytest.mark.parametrize("kinds", [("device", "pinned"), ("pinned", "device"), ("vmm", "device")])
def test_indices_on_the_gpu_are_read_there(gpu, kinds, size, dtype):
    cache = Cache(gpu, kinds, size, pad=-1)
    to, of = on_gpu(gpu, [11, -1, 0, 4], dtype), on_gpu(gpu, [2, 3, 11, -1], dtype)
    assert cache.plan.run(dst_blocks=to, src_blocks=of).path == "kernel"
    cache.check([11, 0], [2, 11])
    cache.plan.run(dst_blocks=to, src_blocks=[5, 6, -1, 7])
    cache.check([11, 4], [5, 7])
    cache.plan.run(src_blocks=of)
    cache.check([0, 1, 2], [2, 3, 11])


def test_indices_on_the_gpu_are_read_in_stream_order_with_no_wait_on_the_host(gpu):
    cache, stream = Cache(gpu), gpu.stream()
    to = on_gpu(gpu, [0], "uint8")
    cache.plan.run(dst_blocks=to, stream=stream).wait()
    cache.check([0], [0])
    sim_cuda.stall(stream, 0.5)
    ok(cu.cuMemsetD8Async(to.__cuda_array_interface__["data"][0], 7, 1, stream))
    transfer = cache.plan.run(dst_blocks=to, src_blocks=[3], stream=stream)
    assert not transfer.done()
    transfer.wait()
    cache.check([7], [3])


@pytest.mark.parametrize("bad", [BLOCKS, -1, 2**62, -(2**63)])
@pytest.mark.parametrize("size", [24, 4096])
def test_an_index_on_the_gpu_that_is_out_of_range_writes_nothing_and_raises(gpu, size, bad):
    cache, stream = Cache(gpu, size=size), gpu.stream()
    good, wrong = on_gpu(gpu, [1, 2]), on_gpu(gpu, [5, bad])
    transfer = cache.plan.run(dst_blocks=wrong, src_blocks=good, stream=stream)
    with pytest.raises(ucx_md.InvalidParamError, match="out of range"):
        transfer.wait()
    cache.check([5], [1])
    with pytest.raises(ucx_md.InvalidParamError, match="out of range"):
        cache.plan.run(dst_blocks=good, src_blocks=wrong)
    cache.check([1], [5])
    cache.plan.run(dst_blocks=good, src_blocks=good, stream=stream).wait()
    cache.check([1, 2], [1, 2])


def test_indices_on_the_gpu_need_memory_that_a_kernel_reaches(gpu):
    cache = Cache(gpu, ("device", "pageable"))
    with pytest.raises(ucx_md.UnsupportedError, match="register the host memory"):
        cache.plan.run(dst_blocks=on_gpu(gpu, [1]))
    cache.check()


def test_a_graph_replays_a_run_with_the_indices_of_the_moment(gpu):
    cache, stream = Cache(gpu, pad=-1), gpu.stream()
    to, of = on_gpu(gpu, [0, 1]), on_gpu(gpu, [2, 3])
    graph = capture(
        gpu, stream, lambda: cache.plan.run(dst_blocks=to, src_blocks=of, stream=stream)
    )
    cache.check()
    replay(graph, stream)
    cache.check([0, 1], [2, 3])
    refill(to, [-1, 9])
    refill(of, [4, 11])
    replay(graph, stream)
    cache.check([9], [11])


def test_a_replay_passes_over_a_bad_index_and_reports_nothing(gpu):
    cache, stream, to, runs = Cache(gpu), gpu.stream(), on_gpu(gpu, [BLOCKS, 5]), []
    graph = capture(gpu, stream, lambda: runs.append(cache.plan.run(dst_blocks=to, stream=stream)))
    replay(graph, stream)
    cache.check([5], [1])
    assert runs[0].done()


def poll_a_captured_run_after_a_reset():
    gpu, runs = Gpu(), []
    cache, stream, to = Cache(gpu), gpu.stream(), on_gpu(gpu, [5])
    capture(gpu, stream, lambda: runs.append(cache.plan.run(dst_blocks=to, stream=stream)))
    ok(cu.cuDevicePrimaryCtxReset(0))
    return runs[0].done()


def test_a_captured_run_outlives_its_context():
    assert in_subprocess(poll_a_captured_run_after_a_reset).value


def test_a_graph_keeps_the_buffers_of_a_closed_plan(gpu):
    device, stream, source = Memory(gpu, "device", 1 << 16, 1), gpu.stream(), noise(1 << 16, 2)
    alive, device.expected = weakref.ref(source), source.copy()
    with type(gpu)() as graphs:
        with ucx_md.register(source), ucx_md.CopyPlan(device.part(), source) as plan:
            graph = capture(graphs, stream, lambda: plan.run(stream=stream))
        del source
        gc.collect()
        assert stays(lambda: alive() is not None)
        replay(graph, stream)
        device.check()
    assert eventually(lambda: alive() is None)


def test_a_run_on_pageable_memory_is_not_captured_and_the_capture_goes_on(gpu):
    pageable, pinned, stream = Cache(gpu, ("device", "pageable")), Cache(gpu), gpu.stream()

    def queue():
        with pytest.raises(ucx_md.UnsupportedError, match="register the host memory"):
            pageable.plan.run(stream=stream)
        pinned.plan.run(dst_blocks=[4, 2], stream=stream)

    replay(capture(gpu, stream, queue), stream)
    pageable.check()
    pinned.check([4, 2], [0, 1])


@pytest.mark.real_gpu
def test_torch_captures_a_plan_between_its_own_kernels():
    torch = pytest.importorskip("torch")
    layers = [torch.zeros(8, 512, device="cuda") for _ in range(3)]
    pages = torch.zeros(8, 3, 512).pin_memory()
    slots, graph = torch.tensor([0, 1], device="cuda"), torch.cuda.CUDAGraph()
    plan = ucx_md.CopyPlan(pages.unbind(1), layers, dim=0)
    with torch.cuda.graph(graph):
        torch._foreach_add_(layers, 1)
        plan.run(dst_blocks=slots, src_blocks=slots, stream=torch.cuda.current_stream())
        slots += 2
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    assert pages.mean((1, 2)).tolist() == [1, 1, 2, 2, 3, 3, 0, 0]
