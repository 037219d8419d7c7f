"""For plugins: loading the CUDA driver, checked calls, contexts and pointer queries."""

import ucx_md._api  # noqa: F401  (it fills the table of callbacks)
from ucx_md._cuda.cuda import (
    attribute,
    call,
    check,
    context,
    device_count,
    driver,
    identify,
    no_context,
    out_of_memory,
    pinned_range,
)

__all__ = [
    "attribute",
    "call",
    "check",
    "context",
    "device_count",
    "driver",
    "identify",
    "no_context",
    "out_of_memory",
    "pinned_range",
]
