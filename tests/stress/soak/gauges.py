"""Measure the resources that a process holds, to find leaks."""

import ctypes
import gc
import os
import re

import ucx_md
from doubles import sim_cuda
from ucx_md import cuda
from ucx_md._base import procfs

_M_MMAP_THRESHOLD = -3


def prepare() -> None:
    """Fix glibc's mmap threshold, so that freed memory goes back to the system.

    With its adaptive threshold, glibc keeps tens of MiB a thread that malloc_trim cannot release.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def _gpu_bytes() -> int:
    if sim_cuda.active():
        return sim_cuda.device_bytes_used()
    # This counts every process on the GPU, so read it only while both members rest.
    with cuda.context(0):
        free, total = cuda.call("cuMemGetInfo")
    return total - free


def _staging_bytes() -> int:
    """Return the resident part of what CUDA has pinned. At rest that is the copies' staging."""
    with open("/proc/self/smaps") as file:
        mappings = re.findall(r"(?ms)^([0-9a-f]+)-.*?^Rss: *(\d+)", file.read())
    return sum(int(size) << 10 for start, size in mappings if cuda.pinned_range(int(start, 16)))


def read() -> dict[str, int]:
    gc.collect()
    ucx_md.flush()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    staging, status = _staging_bytes(), procfs.table("/proc/self/status")
    return {
        "resident bytes": (status["VmRSS"] << 10) - staging,
        "staging bytes": staging,
        "locked bytes": status["VmLck"] << 10,
        "pinned bytes": status["VmPin"] << 10,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": status["Threads"],
        "GPU bytes": _gpu_bytes(),
        "regions": ucx_md.stats().regions,
        "CUDA host pins": len(sim_cuda.host_pins()) if sim_cuda.active() else 0,
    }


def growth(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    # malloc and the real driver keep some pages of their own. The rest must come back exactly.
    slack = {"resident bytes": 16 << 20, "GPU bytes": 0 if sim_cuda.active() else 8 << 20}
    # Staging grows with the number of copies that happen to run at once, up to its stated bound.
    slack["staging bytes"] = (128 << 20) - before["staging bytes"]
    return {
        name: after[name] - before[name]
        for name in before
        if after[name] - before[name] > slack.get(name, 0)
    }
