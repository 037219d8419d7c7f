"""Foreseeing what the kernel would say to a pin of host pages, without making one.

A built-in domain names its way of pinning in `_md_host_pin`. Each check raises the reason why the
pin would fail, and passes what it cannot know, as where /proc is missing.
"""

import errno
import mmap
import os
import re
import resource
from typing import NamedTuple

from ucx_md._base import limits, loading, procfs, resources
from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._base.ranges import align_ptr_range
from ucx_md._cuda import cuda
from ucx_md._native.api import lib

_IN_MEMORY = ("tmpfs", "devtmpfs", "hugetlbfs", "ramfs", "rootfs")
_MADV_POPULATE_READ, _MS_INVALIDATE = 22, 2


class _Mapping(NamedTuple):
    start: int
    end: int
    rights: str  # as in /proc/self/maps, such as "rw-s"
    device: tuple[int, int]
    path: str  # empty for anonymous memory


def check(method: str, operation: str, start: int, end: int, write: bool, idle: int) -> None:
    """Check a pin by "mlock", "cuda" or "rdma". Evicting idle regions would free `idle` bytes."""
    if method == "cuda":
        # What any library has pinned already is used as it is.
        while start < end and (pinned := cuda.pinned_range(start)):
            start = pinned[1]
        if start >= end:
            return
    start, length = align_ptr_range(start, end - start, mmap.PAGESIZE)
    parts = mappings(operation, start, start + length)
    for mapping in parts:
        _check_present(operation, mapping)
        if method != "mlock" and write:
            _check_writable(operation, mapping)
        elif method == "cuda" and "w" not in mapping.rights and not _a_gpu_pins_read_only():
            raise UnsupportedError(
                f"{operation}: the mapping is read-only, which this GPU cannot pin "
                "(copy needs no registration)"
            )
        elif method == "rdma" and mapping.rights[1::2] == "-s" and _kernel() < (6, 2):
            raise UnsupportedError(
                f"{operation}: before Linux 6.2, RDMA cannot pin a shared mapping that is "
                "read-only; map the file privately"
            )
    if method == "mlock":
        unlocked = sum(each.end - each.start for each in parts if not _is_locked(each))
        _check_memlock(operation, "VmLck", unlocked - idle, length)
    elif method == "rdma":
        _check_memlock(operation, "VmPin", length - idle, length)
    if absent := lib.md_maps_absent(start, start + length):
        limits.check_ram(f"{operation}: bringing the pages in", absent)


def mappings(operation: str, start: int, end: int) -> list[_Mapping]:
    """Return the part of each mapping that lies in a range, which must have no hole."""
    lines = procfs.read("/proc/self/maps").split("\n")[:-1]
    found = []
    for line in lines:
        edges, rights, _offset, device, inode, *name = line.split(maxsplit=5)
        low, high = (int(edge, 16) for edge in edges.split("-"))
        if low <= start < min(high, end):
            major, minor = (int(number, 16) for number in device.split(":"))
            path = "".join(name) if int(inode) else ""
            found.append(_Mapping(start, min(high, end), rights, (major, minor), path))
            start = found[-1].end
    if lines and start < end:
        raise InvalidParamError(f"{operation}: nothing is mapped at {start:#x}")
    return found


def _errno_of(function: str, start: int, end: int, flags: int) -> int:
    ctypes = loading.import_module("ctypes")  # the core starts faster without it
    call = getattr(ctypes.CDLL(None, use_errno=True), function)
    failed = call(ctypes.c_void_p(start), ctypes.c_size_t(end - start), flags)
    return int(ctypes.get_errno()) if failed else 0


def _is_locked(mapping: _Mapping) -> bool:
    return _errno_of("msync", mapping.start, mapping.end, _MS_INVALIDATE) == errno.EBUSY


def _check_present(operation: str, mapping: _Mapping) -> None:
    if mapping.rights.startswith("---"):
        raise InvalidParamError(f"{operation}: the pages at {mapping.start:#x} are inaccessible")
    # Reading the last page in fails, with no signal, if the file has become too short for it.
    last = mapping.end - mmap.PAGESIZE
    if (
        mapping.path
        and _errno_of("madvise", last, mapping.end, _MADV_POPULATE_READ) == errno.EFAULT
    ):
        raise InvalidParamError(f"{operation}: some pages lie past the end of {mapping.path}")


def _check_writable(operation: str, mapping: _Mapping) -> None:
    if "w" not in mapping.rights:
        raise InvalidParamError(
            f"{operation} for writing: the mapping at {mapping.start:#x} is read-only; "
            "pass access=Access.READ"
        )
    if mapping.rights.endswith("s") and refuses_disk_pages() and _is_on_disk(mapping):
        raise UnsupportedError(
            f"{operation} for writing: they are a shared mapping of the disk file {mapping.path}, "
            "which the kernel lets no device write to; pass access=Access.READ, map the file "
            "privately, or put it on tmpfs"
        )


def refuses_disk_pages() -> bool:
    """Tell whether the kernel refuses a lasting, writable pin of pages that it must write back."""
    return _kernel() >= (6, 5)


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _is_on_disk(mapping: _Mapping) -> bool:
    # A file system with no block device is on disk too (NFS, Btrfs, an overlay), unless it is one
    # of the few that live in memory. The kernel's own, such as that of memfds, are not mounted.
    device = "{}:{}".format(*mapping.device)
    mount = re.search(rf"(?m)^\d+ \d+ {device} .*? - (\S+)", procfs.read("/proc/self/mountinfo"))
    return mount[1] not in _IN_MEMORY if mount else bool(mapping.device[0])


def _a_gpu_pins_read_only() -> bool:
    devices = range(cuda.device_count())
    return any(cuda.attribute("READ_ONLY_HOST_REGISTER_SUPPORTED", each) for each in devices)


def _check_memlock(operation: str, counter: str, growth: int, length: int) -> None:
    """Raise if the kernel's `counter` of locked memory cannot grow by that many bytes."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or resources.may_lock_freely():
        return
    used = procfs.table("/proc/self/status").get(counter)
    if used is not None and used * 1024 + growth > limit:
        free = max(limit - used * 1024, 0)
        raise limits.exceeded(f"{operation}: the pin", "memlock", length, free, limit)
