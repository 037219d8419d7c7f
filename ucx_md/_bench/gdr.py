"""Measure the latency of one word to and from the GPU, through gdr_copy and by the driver."""

from collections.abc import Iterator

import ucx_md
from ucx_md import cuda
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, check, compare, time_row

_WRITE, _READ = "gdr_copy: write 8 B", "gdr_copy: read 8 B"


def rows(quick: bool) -> Iterator[Row]:
    try:
        domain = ucx_md.open_domain("gdr_copy")
    except ucx_md.NoDeviceError as error:
        yield from (Row(name, skipped=str(error)) for name in (_WRITE, _READ))
        return
    with domain, cuda.context(), ucx_md.alloc(2 << 20, mem_type="cuda", domains=()) as memory:
        word = ucx_md.Span(memory.address, 8)
        with ucx_md.register(word, domains=[domain]) as registration:
            yield from _measure(registration, calls=200 if quick else 2000)


def _measure(registration: ucx_md.Registration, calls: int) -> Iterator[Row]:
    driver, address = cuda.driver(), registration.address
    ours, theirs, back = b"gdr_copy", b"cuMemcpy", bytearray(8)
    registration.write(0, ours)
    cuda.call("cuMemcpyDtoH", back, address, 8)
    check(back == ours, "a gdr_copy write")
    # The domain has set SYNC_MEMOPS, so the driver's copy is complete when it returns.
    cuda.call("cuMemcpyHtoD", address, theirs, 8)
    check(registration.read(0, 8) == theirs, "a gdr_copy read")
    write, upload, read, download = compare(
        lambda: registration.write(0, ours),
        lambda: driver.cuMemcpyHtoD(address, theirs, 8),
        lambda: registration.read(0, 8),
        lambda: driver.cuMemcpyDtoH(back, address, 8),
        calls=calls,
    )
    yield time_row(_WRITE, "µs", write, "cuMemcpyHtoD", upload, key=Key.GDR_WRITE)
    yield time_row(_READ, "µs", read, "cuMemcpyDtoH", download, key=Key.GDR_READ)
