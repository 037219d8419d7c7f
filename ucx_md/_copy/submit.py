"""Choosing the stream for a checked copy, and handing the copy to the engine in md/copy."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from ucx_md._base import limits, options, resources
from ucx_md._base.types import CUDA_TYPES, MemoryType
from ucx_md._copy.pairs import Pair, check, overlaps
from ucx_md._copy.plugin import by_plugin
from ucx_md._copy.transfer import Transfer
from ucx_md._cuda import constants, cuda, streams
from ucx_md._native import core
from ucx_md._native.api import ffi, lib

_HOST = MemoryType.HOST
_MAX_THREADS = 14  # more threads do not make a copy over one link faster
_PATHS = {
    lib.MD_MEMMOVE: "memmove",
    lib.MD_DIRECT: "direct",
    lib.MD_DRIVER_STAGED: "driver-staged",
    lib.MD_STAGED: "staged",
    lib.MD_KERNEL: "kernel",
}


@functools.cache
def _configure() -> None:
    threads = options.resolve("copy_threads", None, options.parse_count, 0)
    with open(os.path.join(os.path.dirname(__file__), "copy_blocks.ptx"), "rb") as file:
        kernel = file.read()
    lib.md_copy_configure(kernel, min(threads or min(resources.usable_cpus(), _MAX_THREADS), 1024))


@functools.cache
def _path(bits: int) -> str:
    return "+".join(name for bit, name in _PATHS.items() if bits & bit) or "none"


def _recover(operation: str, status: int, packed: Any, request: Any) -> None:
    """Handle a failed copy: repeat it if it only needs staging memory that fits, or else raise."""

    def repeat() -> None:
        limits.check_ram(f"allocating pinned staging for {operation}", request.staging)
        request.may_stage = True
        check(operation, lib.md_copy(packed, len(packed), request), request.staging)

    if status == lib.MD_NO_STAGING:
        core.retry_after_eviction(repeat)
    else:
        check(operation, status)


def submit(
    operation: str, views: Sequence[core.View], pairs: Sequence[Pair], stream: object
) -> Transfer:
    """Copy `pairs`. They lie in `views`, which has each destination and then its source."""
    handle = None if stream is None else streams.handle(stream)
    # For each GPU and stream that may still be writing a buffer, an address on that GPU.
    producers: dict[tuple[int | None, int], int] = {}
    for view in views:
        mem_type = view.mem_type
        if mem_type is not _HOST and view.length:
            if mem_type not in CUDA_TYPES:
                return by_plugin(operation, views, pairs, handle)
            producers[view.device, 0 if handle is not None else view.stream or 0] = view.address
        elif handle is None and view.stream is not None and lib.md_cuda_running():
            check(operation, lib.md_stream_finish(view.stream, 0))
    if not pairs:
        return Transfer("none")
    if (producers or handle is not None) and not lib.md_cuda_running():
        cuda.driver()
    _configure()
    packed = ffi.new("md_pair[]", pairs)
    # Skip the search for overlaps if there is only one block, and either its two ranges are apart
    # or both are on the host, where memmove handles an overlap.
    length, count = pairs[0][2:]
    dst, src = (
        base + (stride * index[0] if index else 0) for base, stride, index, _ in pairs[0][:2]
    )
    plain = len(pairs) == count == 1 and (not producers or abs(dst - src) >= length)
    if not plain and overlaps(operation, packed, not producers):
        return _through_temporary(operation, views, pairs, stream)
    if handle is not None:
        addresses = {device: address for (device, _), address in producers.items()}
        several_gpus = len(addresses) > 1
        # A default stream has the same handle on every GPU, so only the stream object or the
        # memory can tell which GPU is meant.
        named = streams.device(stream) if handle <= constants.PER_THREAD_STREAM else None
        if named is None or addresses.keys() == {named}:
            address = next(iter(addresses.values())) if len(addresses) == 1 else 0
            return _queue(operation, views, packed, (handle, True, address, several_gpus))
        with cuda.context(named):
            return _queue(operation, views, packed, (handle, True, 0, several_gpus))
    # Without a stream, copy on one producer's stream once all the others have finished.
    (device, own), device_address = producers.popitem() if producers else ((None, 0), 0)
    request = ffi.new("md_copy_request *", (own, False, device_address))
    for (other_device, other), address in producers.items():
        request.several_gpus |= other_device != device
        check(operation, lib.md_stream_finish(other, address))
    in_flight = core.InFlightCopy(*views)
    try:
        if status := lib.md_copy(packed, len(pairs), request):
            _recover(operation, status, packed, request)
    finally:
        in_flight.close()
    return Transfer(_path(request.paths))


def _queue(operation: str, views: Sequence[core.View], packed: Any, fields: object) -> Transfer:
    """Queue a copy on a stream. `fields` are the first fields of its md_copy_request."""
    request = ffi.gc(ffi.new("md_copy_request *", fields), lib.md_copy_request_free)
    in_flight = core.InFlightCopy(*views)
    try:
        if status := lib.md_copy(packed, len(packed), request):
            _recover(operation, status, packed, request)
        transfer = Transfer(_path(request.paths))
        transfer._follow(request, in_flight)
    except BaseException:
        if request.event:
            lib.md_copy_request_poll(request, True)
        in_flight.close()
        raise
    return transfer


def _through_temporary(
    operation: str, views: Sequence[core.View], pairs: Sequence[Pair], stream: object
) -> Transfer:
    """Copy overlapping host blocks by reading every source before writing any destination."""
    total = sum(length * count for _, _, length, count in pairs)
    limits.check_ram(f"{operation} between overlapping blocks", total)
    temporary = core.inspect(bytearray(total))
    gather: list[Pair] = []
    scatter: list[Pair] = []
    address = temporary.address
    for dst, src, length, count in pairs:
        gather.append(((address, length, ffi.NULL, True), src, length, count))
        scatter.append((dst, (address, length, ffi.NULL, True), length, count))
        address += length * count
    submit(operation, (*views, temporary), gather, stream)
    return submit(operation, (*views, temporary), scatter, stream)
