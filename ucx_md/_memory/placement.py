"""What the kernel says about huge pages and NUMA nodes."""

import os
import re
from collections.abc import Iterator

from ucx_md._base import procfs
from ucx_md._base.resources import Room
from ucx_md._cuda import cuda

_THP = "/sys/kernel/mm/transparent_hugepage"
_NODES = "/sys/devices/system/node"


def huge_page_size(shared: bool = False) -> int:
    """Return the size of the transparent huge pages that can be asked for; 0 if none can."""
    setting = procfs.read(f"{_THP}/{'shmem_enabled' if shared else 'enabled'}")
    if "[" not in setting or ("[deny]" if shared else "[never]") in setting:
        return 0
    return procfs.number(f"{_THP}/hpage_pmd_size") or 0


def must_collapse_shared() -> bool:
    """Tell whether shared memory gets huge pages only through `MADV_COLLAPSE`, not on a fault."""
    return "[never]" in procfs.read(f"{_THP}/shmem_enabled")


def _members(path: str) -> set[int]:
    """Read a list such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", procfs.read(path))
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


def nodes() -> set[int]:
    """Return the NUMA nodes that have memory."""
    return _members(f"{_NODES}/has_memory") or {0}


def node_cpus(node: int) -> set[int]:
    """Return the CPUs of a node that this thread may run on."""
    return _members(f"{_NODES}/node{node}/cpulist") & os.sched_getaffinity(0)


def node_room(node: int) -> Room | None:
    """Return a node's RAM, counting reclaimable cache as free."""
    lines = re.findall(r"(\S+): +(\d+) kB", procfs.read(f"{_NODES}/node{node}/meminfo"))
    memory = {name: int(kib) * 1024 for name, kib in lines}
    if "MemTotal" not in memory:
        return None
    free = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    return Room(sum(memory.get(name, 0) for name in free), memory["MemTotal"])


def gpu_node() -> int | None:
    """Return the node nearest to the GPU in use, if the machine says."""
    with cuda.context() as ordinal:
        return procfs.number(f"/sys/bus/pci/devices/{cuda.bus_id(ordinal)}/numa_node")


def _mappings(file: str, address: int, length: int) -> Iterator[tuple[int, int, str]]:
    """Yield the start of each mapping that a range meets, the bytes they share, and its text."""
    parts = re.split(r"(?m)^([0-9a-f]+)-([0-9a-f]+) ", procfs.read(file))
    for start, end, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        overlap = min(int(end, 16), address + length) - max(int(start, 16), address)
        if overlap > 0:
            yield int(start, 16), overlap, text


def huge_page_bytes(address: int, length: int) -> int:
    """Count a range's bytes on huge pages. For part of a mapping this is an upper bound."""
    total = 0
    for _, overlap, text in _mappings("/proc/self/smaps", address, length):
        kib = re.findall(r"(?m)^(?:AnonHugePages|ShmemPmdMapped): +(\d+)", text)
        total += min(sum(map(int, kib)) * 1024, overlap)
    return total


def node_of(address: int, length: int) -> int | None:
    """Return the node that has every page of the mappings that a range meets, if one does."""
    found = nodes()
    if len(found) > 1:
        starts = {start for start, _, _ in _mappings("/proc/self/maps", address, length)}
        lines = re.findall(r"(?m)^([0-9a-f]+) (.*)$", procfs.read("/proc/self/numa_maps"))
        text = "".join(f" {rest}" for start, rest in lines if int(start, 16) in starts)
        found = set(map(int, re.findall(r" N(\d+)=", text)))
    return found.pop() if len(found) == 1 else None
