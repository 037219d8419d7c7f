"""Measure how long a copy takes from the thread that asks for it."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ucx_md
from ucx_md._bench import peers
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, Trial, Work, check, medians, time_row, timed
from ucx_md._copy.engine import thread_limit
from ucx_md.limits import format_size

_NON_BLOCKING = "torch copy_(non_blocking=True)"


def rows(quick: bool) -> Iterator[Row]:
    if not (torch := peers.cuda_torch()):
        yield Row("queueing", skipped="no torch that sees a GPU")
        return
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        yield from _calls(torch, stream)
        yield _behind_kernels(torch, stream)
    yield _beside_a_large_copy(torch, 64 << 20 if quick else 1 << 30)


def _noise(torch: Any, *shape: int) -> Any:
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def _calls(torch: Any, stream: Any) -> Iterator[Row]:
    def queueing(work: Work, calls: int) -> Trial:
        def trial() -> float:
            seconds = timed(work, calls)
            stream.synchronize()
            return seconds

        return trial

    src = _noise(torch, 4096).pin_memory()
    dst = torch.zeros_like(src, device="cuda")
    ucx_md.copy(dst, src, stream=stream)
    check(torch.equal(dst.cpu(), src), "a queued copy")

    pages = torch.zeros(32, 128, 32 << 10, dtype=torch.uint8, pin_memory=True)
    layers = [_noise(torch, 32, 32 << 10).cuda() for _ in range(128)]
    to, of = (torch.randperm(32)[:16].tolist() for _ in range(2))
    plan = ucx_md.CopyPlan(pages.unbind(1), layers, dim=0)
    plan.run(dst_blocks=to, src_blocks=of, stream=stream).wait()
    check(torch.equal(pages[to], torch.stack(layers, 1)[of].cpu()), "a plan's run")

    one, run, theirs = medians(
        queueing(lambda: ucx_md.copy(dst, src, stream=stream), 200),
        queueing(lambda: plan.run(dst_blocks=to, src_blocks=of, stream=stream), 20),
        queueing(lambda: dst.copy_(src, non_blocking=True), 200),
        rounds=21,
    )
    name = "queue one pinned 4 KiB copy"
    yield time_row(name, "µs", one, _NON_BLOCKING, theirs, target_ratio=1, key=Key.QUEUE_ONE)
    name, peer = "plan.run for 16 blocks of 128 layers", f"one {_NON_BLOCKING} of 4 KiB"
    yield time_row(name, "µs", run, peer, theirs, target_ratio=1 / 3, key=Key.QUEUE_PLAN)


def _behind_kernels(torch: Any, stream: Any) -> Row:
    srcs = [*(_noise(torch, 1 << 16).pin_memory() for _ in range(100)), torch.tensor(7.0)]
    dsts = [torch.zeros_like(each, device="cuda") for each in srcs]
    ucx_md.copy(dsts, srcs, stream=stream)
    check(all(map(torch.equal, (each.cpu() for each in dsts), srcs)), "a queued list")

    def behind(work: Work) -> float:
        peers.sleep_on_gpu(torch, 0.25)
        seconds = timed(work)
        stream.synchronize()
        return seconds

    ours, theirs = medians(
        lambda: behind(lambda: ucx_md.copy(dsts, srcs, stream=stream)),
        lambda: behind(lambda: torch._foreach_copy_(dsts, srcs, non_blocking=True)),
        rounds=3,
    )
    name = "queue 100 pinned tensors and a pageable scalar, behind 250 ms of kernels"
    return time_row(
        name,
        "ms",
        ours,
        "torch._foreach_copy_",
        theirs,
        target_value=5,
        key=Key.QUEUE_BEHIND_KERNELS,
    )


def _beside_a_large_copy(torch: Any, size: int) -> Row:
    large, small = torch.ones(size, dtype=torch.uint8), _noise(torch, 2 << 20)
    large_dst, small_dst = (torch.zeros_like(each, device="cuda") for each in (large, small))
    stream = torch.cuda.Stream()

    def trial(copy: Callable[[Any, Any], object]) -> float:
        def copy_large() -> None:
            with torch.cuda.stream(stream):
                copy(large_dst, large)

        small_dst.zero_()
        other = threading.Thread(target=copy_large)
        other.start()
        time.sleep(size / 200e9)  # a fifth or less of the large copy's time
        seconds = timed(lambda: (copy(small_dst, small), torch.cuda.current_stream().synchronize()))
        other.join()
        check(torch.equal(small_dst.cpu(), small), "a small copy beside a large one")
        return seconds

    ours, theirs = medians(
        *(functools.partial(trial, f) for f in (ucx_md.copy, torch.Tensor.copy_))
    )
    name = f"a pageable 2 MiB upload while another thread uploads {format_size(size)}"
    more = {"target_value": 2, "threads": thread_limit(), "key": Key.BESIDE_LARGE_COPY}
    return time_row(name, "ms", ours, "torch copy_", theirs, **more)
