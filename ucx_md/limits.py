"""The machine's limits, and errors that name the one that was hit. For plugins too."""

import functools
import os
import re
import resource
from collections.abc import Iterator
from typing import NamedTuple

from ucx_md import _procfs
from ucx_md._errors import OutOfMemoryError

__all__ = [
    "check_pinnable",
    "check_ram",
    "descriptors_exceeded",
    "exceeded",
    "format_size",
    "memlock_exceeded",
    "ram_exceeded",
]

_WORTH_CHECKING = 64 << 20  # below this, reading the limits would slow a pin noticeably
_NO_LIMIT = 2**62  # cgroup v1 spells "unlimited" as a number near 2**63

# Each limit's name in a message, and the way out.
_LIMITS = {
    "gpu": (
        "GPU memory",
        "ask for less, or free GPU memory, such as a framework's cache (torch.cuda.empty_cache())",
    ),
    "bar1": (
        "the GPU's BAR1 window",
        "close other registrations of GPU memory, register less, or enable Resizable BAR",
    ),
    "ram": ("host RAM", "ask for less, or free memory in this or other processes"),
    "cgroup": (
        "the cgroup memory limit",
        "ask for less, or raise the limit (Docker: --memory; Kubernetes: "
        "resources.limits.memory; Slurm: --mem)",
    ),
    "memlock": (
        "the locked-memory limit (RLIMIT_MEMLOCK)",
        "raise it (shell: ulimit -l unlimited; Docker: --ulimit memlock=-1; Kubernetes: add "
        "IPC_LOCK to securityContext.capabilities)",
    ),
    "descriptors": (
        "the limit on open file descriptors (RLIMIT_NOFILE)",
        "close some, or raise it (shell: ulimit -n; Docker: --ulimit nofile=1048576)",
    ),
    "max_alloc": ("the domain's max_alloc", "allocate in smaller pieces, or in another domain"),
    "pool": ("the pool's capacity", "close some of its buffers, or make a larger pool"),
    "fragmentation": (
        "fragmentation of the pool",
        "no free block is large enough: ask for smaller blocks, or close some of its buffers",
    ),
}


class Room(NamedTuple):
    """What is left under a limit, and the limit."""

    available: int
    total: int


def format_size(nbytes: int) -> str:
    """Write a size for people: "512 B", "1.5 GiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 6)
    if not power:
        return f"{nbytes} B"
    number = f"{nbytes / 1024**power:.2f}".rstrip("0").rstrip(".")
    return f"{number} {'KMGTPE'[power - 1]}iB"


def exceeded(
    operation: str, limit: str, requested: int | None, available: int | None, total: int | None
) -> OutOfMemoryError:
    """Return the error for `limit`, one of the names that `OutOfMemoryError` lists.

    `operation` is a noun or a call's name. A figure that is not known may be None.
    """
    what, way_out = _LIMITS[limit]

    def figure(number: int) -> str:
        if limit == "descriptors":
            return str(number)
        return format_size(number) + (f" ({number} bytes)" if number >= 1024 else "")

    known = zip((requested, available, total), ("requested", "free", "in total"), strict=True)
    figures = ", ".join(f"{figure(n)} {label}" for n, label in known if n is not None)
    return OutOfMemoryError(
        f"{operation} ran into {what}{figures and ': '}{figures}; {way_out}",
        requested=requested,
        available=available,
        total=total,
        limit=limit,
    )


def memlock_exceeded(operation: str, requested: int) -> OutOfMemoryError:
    """Return the error for a pin that the locked-memory limit refused."""
    total = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if total == resource.RLIM_INFINITY:
        return exceeded(operation, "memlock", requested, None, None)
    status = _procfs.table("/proc/self/status")
    # mlock and the drivers' long-term pins are counted apart, each against the whole limit.
    used = max(status.get("VmLck", 0), status.get("VmPin", 0)) * 1024
    return exceeded(operation, "memlock", requested, max(total - used, 0), total)


def descriptors_exceeded(operation: str) -> OutOfMemoryError:
    """Return the error for a call that found no free file descriptor."""
    return exceeded(operation, "descriptors", 1, 0, resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def check_ram(operation: str, nbytes: int) -> None:
    """Raise `OutOfMemoryError` if touching `nbytes` of new memory could get the process killed."""
    needed = nbytes + nbytes // 512  # page tables count too
    short = [(room, limit) for room, limit in _rooms() if needed > room.available]
    if short:
        room, limit = min(short)
        raise exceeded(operation, limit, nbytes, *room)


def check_pinnable(operation: str, address: int, length: int) -> None:
    """Like `check_ram`, for those pages of a large range that pinning would have to bring in."""
    if length < _WORTH_CHECKING:
        return
    try:
        check_ram(operation, length)
    except OutOfMemoryError:
        from ucx_md._md import lib

        check_ram(operation, lib.md_maps_absent(address, address + length))


def ram_exceeded(operation: str, requested: int) -> OutOfMemoryError:
    """Return the error for a driver that found no host memory, under the tighter limit."""
    room, limit = min(_rooms(), default=(None, "ram"))
    return exceeded(operation, limit, requested, *(room or (None, None)))


def _rooms() -> list[tuple[Room, str]]:
    rooms = ((cgroup_room(), "cgroup"), (ram_room(), "ram"))
    return [(room, limit) for room, limit in rooms if room]


def ram_room() -> Room | None:
    """Return the machine's RAM, counting reclaimable cache as free; None without /proc."""
    memory = _procfs.table("/proc/meminfo")
    if "MemAvailable" not in memory:
        return None
    return Room(memory["MemAvailable"] * 1024, memory["MemTotal"] * 1024)


def cgroup_room() -> Room | None:
    """Return the tightest cgroup memory limit, counting reclaimable cache as free, if any."""
    rooms = []
    for version, folder in _cgroups("memory"):
        if version == 2:
            total = _procfs.number(f"{folder}/memory.max")
            if total is None:
                continue
            used = _procfs.number(f"{folder}/memory.current")
            stat = _procfs.table(f"{folder}/memory.stat")
            # "file" would include tmpfs and locked pages, which cannot be dropped.
            cache = ["active_file", "inactive_file", "slab_reclaimable"]
        else:
            used = _procfs.number(f"{folder}/memory.usage_in_bytes")
            stat = _procfs.table(f"{folder}/memory.stat")
            # This one covers ancestors that a container cannot see.
            total = stat.get("hierarchical_memory_limit")
            total = total or _procfs.number(f"{folder}/memory.limit_in_bytes")
            cache = ["total_active_file", "total_inactive_file"]
        if total is not None and total < _NO_LIMIT:
            held = max((used or 0) - sum(stat.get(name, 0) for name in cache), 0)
            rooms.append(Room(max(total - held, 0), total))
    return min(rooms, default=None)


def usable_cpus() -> int:
    """Return how many threads can run at once, by the affinity mask and the cgroup CPU quota."""
    count = len(os.sched_getaffinity(0))
    for version, folder in _cgroups("cpu"):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in _procfs.read(f"{folder}/{name}").split()]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


@functools.lru_cache(maxsize=1)
def _cgroup_mounts(root: str, membership: str) -> list[tuple[list[str], str, str]]:
    """List the controllers ("" for v2), cgroup and folder of each mount. Arguments are the key."""
    mounts = []
    for line in _procfs.read("/proc/self/mountinfo").splitlines():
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
    """Yield the version and folder of this process's cgroup, and of each ancestor in sight."""
    membership = _procfs.read("/proc/self/cgroup")
    paths = {
        name: path
        for names, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", membership)
        for name in names.split(",")
    }
    name = controller if controller in paths else ""
    if name not in paths:
        return
    for controllers, top, folder in _cgroup_mounts(_procfs.ROOT, membership):
        if name in controllers:
            # A container may be told a path of the host's, while its own cgroup is the mount.
            path = paths[name] + "/"
            inside = path.startswith(top + "/") and "/../" not in path
            steps = path[len(top) :].split("/") if inside else []
            steps = [step for step in steps if step]
            for depth in range(len(steps), -1, -1):
                yield 1 if name else 2, "/".join([folder, *steps[:depth]])
