"""The driver's own copies across the link between host and GPU, which the copy rows face."""

import ctypes
from typing import Any

from ucx_md import cuda
from ucx_md._bench.measure import Work, check

WAYS = ("upload", "download")
LINK = "cuMemcpyAsync from cuMemHostAlloc"
BATCH = "cuMemcpyBatchAsync"


def ends(way: str, device: Any, host: Any) -> tuple[Any, Any]:
    """Return the destination and the source."""
    return (device, host) if way == "upload" else (host, device)


def bare_copy(way: str, device: int, pinned: int, size: int) -> Work:
    """Return work that copies one run of bytes between two addresses, and waits for it."""
    driver = cuda.driver()
    dst, src = ends(way, device, pinned)
    return lambda: check(
        not driver.cuMemcpyAsync(dst, src, size, 0)[0] and not driver.cuStreamSynchronize(0)[0],
        "cuMemcpyAsync",
    )


class Link:
    """One copy that is long enough to show the link's rate. It needs torch."""

    size = 256 << 20

    def __init__(self, torch: Any) -> None:
        self._device = torch.zeros(self.size, dtype=torch.uint8, device="cuda")
        self._pinned = torch.zeros(self.size, dtype=torch.uint8, pin_memory=True)

    def copy(self, way: str) -> Work:
        return bare_copy(way, self._device.data_ptr(), self._pinned.data_ptr(), self.size)


def batch_copy(dsts: Any, srcs: Any, sizes: Any, stream: int) -> Work | None:
    """Return work that queues the driver's batch call, or None if the driver lacks it.

    It goes through ctypes on ready arrays, so that the peer's time includes no conversion of lists.
    """
    function = getattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync_v2", None)
    if function is None:
        return None
    # The six integers are one CUmemcpyAttributes, whose first field is the access order.
    # It is set to CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, a name that older bindings lack.
    in_stream_order, first = (ctypes.c_int * 6)(1), ctypes.c_size_t(0)
    arguments = (
        *(each.ctypes.data_as(ctypes.c_void_p) for each in (dsts, srcs, sizes)),
        ctypes.c_size_t(len(sizes)),
        in_stream_order,
        ctypes.byref(first),
        ctypes.c_size_t(1),
        ctypes.c_void_p(stream),
    )
    return lambda: cuda.check("cuMemcpyBatchAsync", function(*arguments))


def and_wait(queue: Work, stream: int) -> Work:
    """Return work that queues on a stream, and then waits for it."""

    def work() -> None:
        queue()
        cuda.call("cuStreamSynchronize", stream)

    return work
