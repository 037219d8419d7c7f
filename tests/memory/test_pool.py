"""`Pool`: the allocator against a model, its errors, and when a block comes back."""

import _thread
import itertools
import operator
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support.waiting import eventually
from ucx_md import InvalidParamError, OutOfMemoryError, Pool, cuda

UNIT, KIB, MIB = 256, 1 << 10, 1 << 20


def is_empty(pool):
    stats = pool.stats()
    return (stats.requested, stats.used, stats.blocks, stats.free) == (0, 0, 0, stats.capacity)


@pytest.mark.parametrize("seed", range(12))
def test_random_use_matches_a_model(seed):
    """A block is the lowest aligned fit, a refusal means there is none, and all merges back."""
    rng = random.Random(seed)
    chunk = rng.choice([None, 64 * KIB, 192 * KIB])
    pool = Pool(rng.randint(1, 2000) * UNIT, chunk_size=chunk)
    region, fresh = pool.buffer, pool.stats()
    edges = [0, *(seam // UNIT for seam in region.seams), region.length // UNIT]
    pieces = list(itertools.pairwise(edges))
    taken, live = bytearray(edges[-1]), []

    def lowest_fit(count, alignment):
        for start, end in pieces:
            while (start := taken.find(bytes(count), start, end)) >= 0:
                if (region.address + start * UNIT) % alignment == 0:
                    return start
                start += 1
        return None

    def mark(block, value):
        start, count = (block.address - region.address) // UNIT, -(-block.length // UNIT)
        taken[start : start + count] = bytes([value]) * count

    for _ in range(1500):
        if live and rng.random() < 0.45:
            with live.pop(rng.randrange(len(live))) as block:
                mark(block, 0)
        else:
            size = rng.randint(1, 1 << rng.randint(1, 17))
            alignment = rng.choice([None, 1 << rng.randint(0, 18)])
            expected = lowest_fit(-(-size // UNIT), alignment or 1)
            try:
                live.append(pool.alloc(size, alignment=alignment))
            except OutOfMemoryError as error:
                assert expected is None
                assert error.limit == ("pool" if size > taken.count(0) * UNIT else "fragmentation")
            else:
                assert (live[-1].address, live[-1].length) == (
                    region.address + expected * UNIT,
                    size,
                )
                mark(live[-1], 1)
        stats = pool.stats()
        runs = (run for start, end in pieces for run in taken[start:end].split(b"\1"))
        assert stats.largest_free == max(map(len, runs)) * UNIT
        assert (stats.used, stats.free) == (taken.count(1) * UNIT, taken.count(0) * UNIT)
        assert (stats.requested, stats.blocks) == (sum(each.length for each in live), len(live))
    live.clear()
    assert pool.stats() == fresh


@pytest.mark.parametrize("mem_type", ["host", "cuda"])
@pytest.mark.parametrize(("size", "count"), [(3 * MIB, 1), (5 * UNIT, 999), (257 * KIB, 7)])
def test_the_whole_capacity_can_be_handed_out(mem_type, size, count):
    with Pool(size * count, mem_type=mem_type) as pool:
        blocks = [pool.alloc(size) for _ in range(count)]
        region = pool.buffer
        assert [b.address for b in blocks] == [region.address + n * size for n in range(count)]
        assert {(b.mem_type, b.device) for b in blocks} == {(mem_type, region.device)}
        assert pool.stats().free == 0
        blocks.clear()
        assert pool.alloc(size * count).length == size * count


def test_blocks_have_the_pools_alignment_and_the_domains():
    with Pool(100_000, alignment="32K") as pool:
        blocks = [pool.alloc(1) for _ in range(4)]
        assert (pool.alignment, pool.stats().capacity) == (32 * KIB, 128 * KIB)
        assert {block.address % (32 * KIB) for block in blocks} == {0}
    with Pool("64K", domains=["host"]) as pool:
        assert pool.alignment == max(UNIT, ucx_md.open_domain("host").attr.reg_alignment)


def test_a_block_is_already_registered():
    with Pool("1M") as pool, pool.alloc("4K") as block:
        misses = ucx_md.stats().misses
        with ucx_md.register(block), ucx_md.register(np.from_dlpack(block)):
            assert (ucx_md.stats().misses, block.domains) == (misses, ("cuda_copy",))


def test_full_and_fragmented_are_told_apart():
    pool = Pool("4K")
    blocks = [pool.alloc("1K") for _ in range(4)]
    with pytest.raises(OutOfMemoryError, match="larger pool") as caught:
        pool.alloc(1)
    assert (caught.value.limit, caught.value.available, caught.value.total) == ("pool", 0, 4096)
    del blocks[::2]
    with pytest.raises(OutOfMemoryError, match="largest free block of 1 KiB") as caught:
        pool.alloc(2048)
    assert (caught.value.limit, caught.value.available) == ("fragmentation", 2048)
    blocks.pop(0).close()
    assert pool.alloc(3072).length == 3072


def test_arguments():
    pool = Pool("1M")
    assert pool.alloc(np.int32(5)).length == pool.alloc(nbytes=5, alignment="4K").length == 5
    assert bytes(pool.alloc(0)) == b""
    for size in (-1, 1.5, True, None, "much", 2**63, 2**70):
        with pytest.raises(InvalidParamError, match="nbytes"):
            pool.alloc(size)
    for alignment in (0, 3, -4, 2.5, 2**64):
        with pytest.raises(InvalidParamError, match="alignment"):
            pool.alloc(1, alignment=alignment)
    for size, alignment in ((2**63 - 1, None), (1, 2**62)):
        with pytest.raises(OutOfMemoryError):
            pool.alloc(size, alignment=alignment)
    for call in (pool.alloc, lambda: pool.alloc(1, 2), lambda: pool.alloc(1, align=2)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(InvalidParamError):
        Pool(0)
    assert is_empty(pool)


def test_a_block_returns_with_its_last_view():
    pool = Pool("4K")
    with pool.alloc(1000) as block:
        users = [np.from_dlpack(block.view(4, "int8")), memoryview(block), ucx_md.register(block)]
    while users:
        assert pool.stats().requested == 1000
        users.pop()
    assert is_empty(pool)


@pytest.mark.parametrize("close", [True, False])
def test_the_region_goes_with_the_pool_and_its_last_block(close):
    pool = Pool("1M")
    region = weakref.ref(pool.buffer._allocation)
    array = np.from_dlpack(pool.alloc(64))
    if close:
        pool.close()
        pool.close()
        with pytest.raises(InvalidParamError, match="closed"):
            pool.alloc(1)
    else:
        del pool
    array[:] = 1
    assert region() is not None
    del array
    assert region() is None


def test_threads_never_get_the_same_bytes():
    pool = Pool("1M")

    def churn(tag):
        rng, held = random.Random(tag), []
        for _ in range(2000):
            held.append(np.from_dlpack(pool.alloc(rng.randint(1, 4000))))
            held[-1][:] = tag
            if len(held) > 8:
                assert (held.pop(rng.randrange(8)) == tag).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert is_empty(pool)


@pytest.fixture
def stream():
    with cuda.context():
        context = cuda.call("cuCtxGetCurrent")
    cuda.call("cuCtxPushCurrent", context)
    made = cuda.call("cuStreamCreate", 1)
    yield int(made)
    cuda.call("cuStreamSynchronize", made)
    cuda.call("cuStreamDestroy", made)
    cuda.call("cuCtxPopCurrent")


def test_a_block_waits_for_the_copies_queued_on_it(stream):
    pool, device = Pool("4K"), ucx_md.alloc("4K", mem_type="cuda")
    with pool.alloc("4K") as block:
        sim_cuda.stall(stream, 0.5)
        ucx_md.copy(device, block, stream=stream)
    with pytest.raises(OutOfMemoryError):
        pool.alloc(1)
    cuda.call("cuStreamSynchronize", stream)
    assert pool.alloc("4K").length == 4096


@pytest.mark.parametrize("mem_type", ["host", "cuda"])
def test_a_block_waits_for_work_queued_after_record_stream(stream, mem_type):
    pool = Pool("4K", mem_type=mem_type)
    with pool.alloc("4K") as block:
        block.view(1, "uint8").record_stream(stream)
        block.record_stream(0)
        sim_cuda.stall(stream, 0.5)
    with pytest.raises(OutOfMemoryError):
        pool.alloc(1)
    cuda.call("cuStreamSynchronize", stream)
    assert pool.alloc("4K").length == 4096


def test_an_allocation_waits_for_its_streams_too(stream):
    with ucx_md.alloc("4K") as buffer:
        memory = weakref.ref(buffer._allocation)
        buffer.record_stream(stream)
        sim_cuda.stall(stream, 0.5)
    assert memory() is not None
    assert eventually(lambda: memory() is None)


@pytest.mark.sim_gpu
@pytest.mark.parametrize("function", ["cuEventCreate", "cuEventRecord"])
def test_a_block_waits_even_without_an_event(stream, function):
    pool = Pool("4K")
    with pool.alloc(1) as block:
        block.record_stream(stream)
        sim_cuda.stall(stream, 0.3)
        sim_cuda.fail(function, 2, times=-1)
    assert pool.stats().blocks == 1
    assert eventually(lambda: is_empty(pool))


def test_releasing_memory_does_not_break_a_graph_capture(stream):
    pool = Pool("4K")
    buffers = [pool.alloc(1), pool.alloc(1), ucx_md.alloc(1), ucx_md.alloc(1, mem_type="cuda")]
    buffers[0].record_stream(stream)
    buffers[1].record_stream(0)
    mode = cuda.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    cuda.call("cuStreamBeginCapture", stream, mode)
    try:
        buffers.clear()
        assert pool.stats().blocks >= 1
    finally:
        graph = cuda.call("cuStreamEndCapture", stream)
    cuda.call("cuGraphDestroy", graph)
    assert eventually(lambda: is_empty(pool))


def test_what_is_no_stream_is_refused():
    with Pool("4K") as pool, pytest.raises((TypeError, InvalidParamError), match="stream"):
        pool.alloc(1).record_stream("default")


@pytest.mark.real_gpu
def test_a_torch_stream_holds_a_block():
    torch = pytest.importorskip("torch")
    side, pool = torch.cuda.Stream(), Pool("4K")
    device = torch.zeros(4096, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with pool.alloc("4K") as block, torch.cuda.stream(side):
        block.record_stream(side)
        memoryview(block)[:] = b"\5" * 4096
        sim_cuda.stall(side.cuda_stream, 0.5)
        device.copy_(torch.from_dlpack(block), non_blocking=True)
    assert pool.stats().blocks == 1
    assert eventually(lambda: is_empty(pool))
    assert device.cpu().tolist() == [5] * 4096


def test_a_block_longer_than_a_chunk_is_told_of_the_seams():
    with (
        ucx_md.Pool("2M", chunk_size="1M") as pool,
        pytest.raises(ucx_md.OutOfMemoryError, match="chunk_size"),
    ):
        pool.alloc("2M")


def test_a_context_must_be_one():
    with pytest.raises(ucx_md.InvalidParamError, match="Context"):
        ucx_md.Pool(4096, context=3)


def test_ctrl_c_as_a_block_dies_is_passed_on_and_the_block_still_waits(gpu):
    with ucx_md.Pool(4096) as pool:
        block, stream = pool.alloc(4096), gpu.stream()
        block.record_stream(stream)
        sim_cuda.stall(stream, 0.5)
        with pytest.raises(KeyboardInterrupt):
            # With no Python between the two, the signal is first seen inside the finalizer.
            list(map(operator.call, [_thread.interrupt_main, block.close]))
            time.sleep(0.01)
        assert pool.stats().used
        assert eventually(lambda: not pool.stats().used)


@pytest.mark.sim_gpu
@pytest.mark.parametrize("delay", [0, 0.15], ids=["at once", "later"])
def test_a_full_pool_does_not_wait_for_another_buffers_release(gpu, delay):
    pool, other = Pool(KIB, domains=()), ucx_md.alloc(KIB, mem_type="cuda")
    block, busy, first, second = pool.alloc(KIB), gpu.stream(), gpu.stream(), gpu.stream()
    other.record_stream(first)
    block.record_stream(second)
    for stream, seconds in (busy, 1.5), (first, 0.02), (second, 0.04):
        sim_cuda.stall(stream, seconds)
    del other, block  # freeing `other` will wait for `busy`
    cuda.call("cuStreamSynchronize", second)
    time.sleep(delay)
    with pool.alloc(KIB), pytest.raises(OutOfMemoryError):
        pool.alloc(KIB)
    assert cuda.driver().cuStreamQuery(busy)[0] == cuda.driver().CUresult.CUDA_ERROR_NOT_READY
