"""Write one buffer after another by RDMA, between two queue pairs of one device.

The usual way calls ibv_reg_mr and ibv_dereg_mr around each write. ucx_md.register() finds a
buffer that it has seen before in its cache, and notices if the memory has changed since.
"""

import sys
import time
from collections.abc import Callable

import numpy
from queue_pair import QueuePair, fields, ibv

import ucx_md
from ucx_md_ib import IbDomain

SIZE, WRITES = (64 << 10, 20) if "--small" in sys.argv else (1 << 20, 1000)

try:
    ib = IbDomain()  # or ucx_md.open_domain("ib")
except ucx_md.NoDeviceError as error:
    sys.exit(f"This example needs an RDMA device, and Soft-RoCE will do: {error}")

sources = [numpy.full(SIZE, value, numpy.uint8) for value in range(1, 5)]
target = numpy.zeros(SIZE, numpy.uint8)

with (
    ib,
    QueuePair(ib.pd) as sender,
    QueuePair(ib.pd) as receiver,
    ucx_md.register(target, domains=[ib], access=ucx_md.Access.REMOTE_WRITE) as exposed,
):
    sender.connect(receiver.address)
    receiver.connect(sender.address)
    # Between machines, the receiver would send these two numbers to the sender.
    destination = exposed.address, exposed.regions(ib)[0].rkey

    def with_ucx_md(source: numpy.ndarray) -> None:
        with ucx_md.register(source, domains=[ib]) as reg:
            sender.write(reg.address, reg.length, reg.regions(ib)[0].lkey, *destination)

    def with_verbs(source: numpy.ndarray) -> None:
        mr = ibv("reg_mr", ib.pd, source.ctypes.data, source.nbytes, 0)
        sender.write(source.ctypes.data, source.nbytes, fields(mr, "4P2I")[-1], *destination)
        ibv("dereg_mr", mr)

    def measure(name: str, send: Callable[[numpy.ndarray], None]) -> None:
        seconds = 0.0
        for turn in range(WRITES):
            source = sources[turn % len(sources)]
            start = time.perf_counter()
            send(source)
            seconds += time.perf_counter() - start
            if not numpy.array_equal(target, source):
                raise RuntimeError(f"wrong bytes after write {turn} with {name}")
        print(f"{name}: {seconds * 1e3:.1f} ms for {WRITES} writes of {SIZE >> 10} KiB")

    measure("ucx_md", with_ucx_md)
    measure("ibv_reg_mr each time", with_verbs)
