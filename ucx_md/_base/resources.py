"""How much RAM and how many CPUs this process may use, by the machine and by its cgroups."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ucx_md._base import procfs

_CAP_IPC_LOCK = 14
_NO_LIMIT = 2**62  # cgroup v1 spells "unlimited" as a number near 2**63


class Room(NamedTuple):
    """What is left under a limit, and the limit."""

    available: int
    total: int


def ram_room() -> Room | None:
    """Return the machine's RAM, counting reclaimable cache as free; None without /proc."""
    memory = procfs.table("/proc/meminfo")
    if "MemAvailable" not in memory:
        return None
    return Room(memory["MemAvailable"] * 1024, memory["MemTotal"] * 1024)


def cgroup_room() -> Room | None:
    """Return the tightest cgroup memory limit, counting reclaimable cache as free, if any."""
    rooms = []
    for version, folder in _cgroups("memory"):
        if version == 2:
            total = procfs.number(f"{folder}/memory.max")
            if total is None:
                continue
            used = procfs.number(f"{folder}/memory.current")
            stat = procfs.table(f"{folder}/memory.stat")
            # "file" would include tmpfs and locked pages, which cannot be dropped.
            cache = ["active_file", "inactive_file", "slab_reclaimable"]
        else:
            used = procfs.number(f"{folder}/memory.usage_in_bytes")
            stat = procfs.table(f"{folder}/memory.stat")
            # Prefer the hierarchical limit, which includes the limits of ancestor cgroups that a
            # container cannot see.
            total = stat.get("hierarchical_memory_limit")
            total = total or procfs.number(f"{folder}/memory.limit_in_bytes")
            cache = ["total_active_file", "total_inactive_file"]
        if total is not None and total < _NO_LIMIT:
            held = max((used or 0) - sum(stat.get(name, 0) for name in cache), 0)
            rooms.append(Room(max(total - held, 0), total))
    return min(rooms, default=None)


def may_lock_freely() -> bool:
    """Tell whether this process is exempt from the locked-memory limit."""
    capabilities = re.search(r"CapEff:\s*(\w+)", procfs.read("/proc/self/status"))
    # CAP_IPC_LOCK lifts the limit only in the initial user namespace, which maps every user id to
    # itself.
    users = procfs.read("/proc/self/uid_map").split()
    first = users in ([], ["0", "0", "4294967295"])
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1 and first)


def usable_cpus() -> int:
    """Return how many threads can run at once, by the affinity mask and the cgroup CPU quota."""
    count = len(os.sched_getaffinity(0))
    for version, folder in _cgroups("cpu"):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in procfs.read(f"{folder}/{name}").split()]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


@functools.lru_cache(maxsize=1)
def _cgroup_mounts(root: str, membership: str) -> list[tuple[list[str], str, str]]:
    """List the controllers ("" for v2), the cgroup and the folder of each cgroup mount.

    The arguments are only the cache's key, so that the mounts are read again if either changes.
    """
    mounts = []
    for line in procfs.read("/proc/self/mountinfo").splitlines():
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        if source[0] in ("cgroup", "cgroup2"):
            controllers = source[-1].split(",") if source[0] == "cgroup" else [""]
            top, folder = (
                re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
                for path in mount[3:5]
            )
            mounts.append((controllers, top.rstrip("/"), folder))
    return mounts


def _cgroups(controller: str) -> Iterator[tuple[int, str]]:
    """Yield the version and folder of this process's cgroup, and of each visible ancestor."""
    membership = procfs.read("/proc/self/cgroup")
    paths = {
        name: path
        for names, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", membership)
        for name in names.split(",")
    }
    name = controller if controller in paths else ""
    if name not in paths:
        return
    for controllers, top, folder in _cgroup_mounts(procfs.ROOT, membership):
        if name in controllers:
            # In a container, /proc may give the cgroup's path on the host, while the mount shows
            # only the container's own cgroup. If the path is outside the mount, use the mount
            # itself.
            path = paths[name] + "/"
            inside = path.startswith(top + "/") and "/../" not in path
            steps = path[len(top) :].split("/") if inside else []
            steps = [step for step in steps if step]
            for depth in range(len(steps), -1, -1):
                yield 1 if name else 2, "/".join([folder, *steps[:depth]])
