"""What the copy engine in C asks of Python: starting it, reading a stream, and its errors."""

import functools
import os

from ucx_md._base import limits, options, resources
from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._cuda import constants, cuda, streams
from ucx_md._native import core

_MAX_THREADS = 14  # more threads do not make a copy over one link faster

# The engine's own statuses, as md/copy/copy.h numbers them.
_CAPTURING, _NO_STAGING, _NO_MEMORY, _NEEDS_KERNEL, _NEEDS_PINNED, _BAD_INDEX = range(-1, -7, -1)


def thread_limit() -> int:
    """Return the most threads that one copy may use."""
    threads = options.resolve("copy_threads", None, options.parse_count, 0)
    return min(threads or min(resources.usable_cpus(), _MAX_THREADS), 1024)


@functools.cache
def _configure() -> None:
    limits.require_descriptors("the first copy", 1)
    with open(os.path.join(os.path.dirname(__file__), "kernels.ptx"), "rb") as file:
        kernels = file.read()
    core.configure_copies(kernels, thread_limit())


def start(needs_cuda: bool) -> None:
    if needs_cuda:
        cuda.driver()
    _configure()


def stream_of(stream: object) -> tuple[int, int, bool]:
    """Return a stream's handle, the GPU that a default stream names or -1, and if it is torch's."""
    handle = streams.handle(stream)
    device = streams.device(stream) if handle <= constants.PER_THREAD_STREAM else None
    return handle, -1 if device is None else device, hasattr(type(stream), "cuda_stream")


def allow_memory(purpose: str, operation: str, nbytes: int) -> None:
    core.retry_after_eviction(limits.check_ram, f"allocating {purpose} {operation}", nbytes)


def check(operation: str, status: int, staging: int = 0) -> None:
    """Raise the error for a status of the copy engine's, unless it is success."""
    if status == _CAPTURING:
        raise UnsupportedError(
            f"{operation} cannot run while its stream is capturing a graph, which would replay it "
            "after its buffers are gone; capture a CopyPlan's run on that stream, or copy outside "
            "the capture"
        )
    if status == _NEEDS_PINNED:
        raise UnsupportedError(
            f"{operation} cannot be captured in a graph, because it needs the calling thread: a "
            "buffer is pageable or overlaps another; register the host memory first"
        )
    if status == _NEEDS_KERNEL:
        raise UnsupportedError(
            f"{operation} cannot read its indices on the GPU: that needs buffers that do not "
            "overlap, on one GPU or in pinned memory with a GPU on the other side; register the "
            "host memory, or pass the indices on the host"
        )
    if status == _BAD_INDEX:
        raise InvalidParamError(
            f"{operation}: an index on the GPU was out of range; its block was passed over, and "
            "the other blocks were copied"
        )
    if status == _NO_STAGING:
        raise limits.ram_exceeded(f"allocating pinned staging for {operation}", staging)
    if status == _NO_MEMORY:
        raise limits.exceeded(f"listing the blocks of {operation}", "ram", None, None, None)
    cuda.check(operation, status)
