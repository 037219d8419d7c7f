"""The latency of one word to and from the GPU: through a gdr_copy mapping, and by the driver."""

from collections.abc import Iterator

import ucx_md
from ucx_md import cuda
from ucx_md._bench.measure import Row, check, compare, time_row

_WRITE, _READ = "gdr_copy: write 8 B", "gdr_copy: read 8 B"


def rows(quick: bool) -> Iterator[Row]:
    try:
        domain = ucx_md.open_domain("gdr_copy")
    except ucx_md.NoDeviceError as error:
        yield from (Row(name, skipped=str(error)) for name in (_WRITE, _READ))
        return
    with domain, cuda.context():
        address = int(cuda.call("cuMemAlloc", 2 << 20))
        try:
            with ucx_md.register(ucx_md.Span(address, 8), domains=[domain]) as registration:
                measured = _measure(registration, calls=200 if quick else 2000)
        finally:
            cuda.call("cuMemFree", address)
    yield from measured


def _measure(registration: ucx_md.Registration, calls: int) -> list[Row]:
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
    return [
        time_row(_WRITE, "µs", write, "cuMemcpyHtoD", upload),
        time_row(_READ, "µs", read, "cuMemcpyDtoH", download),
    ]
