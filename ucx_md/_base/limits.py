"""Errors that name the limit that was hit, and the way out."""

import errno
import os
import resource

from ucx_md._base import procfs, resources
from ucx_md._base.errors import OutOfMemoryError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.resources import Room

# Each limit's name in a message, and the way out.
LIMITS = {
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
        "raise it (shell: ulimit -l unlimited; Docker: --ulimit memlock=-1; a systemd service: "
        "LimitMEMLOCK=infinity; Kubernetes: LimitMEMLOCK=infinity in the node's "
        "containerd.service, which pods inherit, or for a root user add IPC_LOCK to "
        "securityContext.capabilities)",
    ),
    "descriptors": (
        "the limit on open file descriptors (RLIMIT_NOFILE)",
        "close some, or raise it (shell: ulimit -n; Docker: --ulimit nofile=1048576)",
    ),
    "mappings": (
        "the limit on a process's memory mappings (vm.max_map_count)",
        "make fewer and larger allocations, as a Pool does, or raise it (sysctl -w "
        "vm.max_map_count=1048576)",
    ),
    "threads": (
        "the limit on threads",
        "end some, or raise it (shell: ulimit -u, and ulimit -v for their stacks; Docker: "
        "--pids-limit; systemd: TasksMax)",
    ),
    "max_alloc": ("the domain's max_alloc", "allocate in smaller pieces, or in another domain"),
    "pool": ("the pool's capacity", "close some of its buffers, or make a larger pool"),
    "fragmentation": (
        "fragmentation of the pool",
        "no free block is large enough: ask for smaller blocks, or close some of its buffers",
    ),
}


def format_size(nbytes: int) -> str:
    """Write `nbytes` for people: "512 B", "1.5 GiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 6)
    if not power:
        return f"{nbytes} B"
    number = f"{nbytes / 1024**power:.2f}".rstrip("0").rstrip(".")
    return f"{number} {'KMGTPE'[power - 1]}iB"


def exceeded(
    operation: str, limit: str, requested: int | None, available: int | None, total: int | None
) -> OutOfMemoryError:
    """Return the error for `limit`, one of the names that `OutOfMemoryError` lists.

    `operation` is a noun or a call's name. `requested`, `available` and `total` are the figures,
    and one that is not known may be None.
    """
    what, way_out = LIMITS[limit]

    def figure(number: int) -> str:
        if limit in ("descriptors", "mappings"):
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
    """Return the error for an `operation` whose `requested` bytes `ulimit -l` refused to lock."""
    total = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if total == resource.RLIM_INFINITY:
        return exceeded(operation, "memlock", requested, None, None)
    status = procfs.table("/proc/self/status")
    # The kernel counts mlock and the drivers' long-term pins separately, and allows each the whole
    # limit. So the larger count is the one nearer to it.
    used = max(status.get("VmLck", 0), status.get("VmPin", 0)) * 1024
    return exceeded(operation, "memlock", requested, max(total - used, 0), total)


def descriptors_exceeded(operation: str) -> OutOfMemoryError:
    """Return the error for an `operation` that found no free file descriptor."""
    return exceeded(operation, "descriptors", 1, 0, resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def require_descriptors(operation: str, count: int) -> None:
    """Raise `OutOfMemoryError` unless `count` more file descriptors can be opened."""
    opened: list[int] = []
    try:
        opened.extend(map(os.open, ["/"] * count, [os.O_PATH] * count))
    except OSError as error:
        reraise_interrupt(error)
        if error.errno in (errno.EMFILE, errno.ENFILE):
            total = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise exceeded(operation, "descriptors", count, len(opened), total) from None
    finally:
        for fd in opened:
            os.close(fd)


def check_ram(operation: str, nbytes: int) -> None:
    """Raise `OutOfMemoryError` if touching `nbytes` of new memory could get the process killed.

    The message names `operation`.
    """
    needed = nbytes + nbytes // 512  # page tables count too
    short = [(room, limit) for room, limit in _rooms() if needed > room.available]
    if short:
        room, limit = min(short)
        raise exceeded(operation, limit, nbytes, *room)


def ram_exceeded(operation: str, requested: int) -> OutOfMemoryError:
    """Return the error for an `operation` whose driver found no `requested` bytes of host memory.

    It names vm.max_map_count if that is used up. Otherwise it names the cgroup's limit or the
    machine's RAM, whichever has less left.
    """
    if error := mappings_exceeded(operation):
        return error
    room, limit = min(_rooms(), default=(None, "ram"))
    return exceeded(operation, limit, requested, *(room or (None, None)))


def mappings_exceeded(operation: str) -> OutOfMemoryError | None:
    """Return the error for a process that has used up its mappings; None if it has not.

    The kernel reports that as a lack of memory.
    """
    total = procfs.number("/proc/sys/vm/max_map_count")
    used = procfs.count_lines("/proc/self/maps")
    # The call that failed may have made a few mappings, and removed them again.
    if total is None or used + 8 < total:
        return None
    return exceeded(operation, "mappings", None, max(total - used, 0), total)


def _rooms() -> list[tuple[Room, str]]:
    rooms = ((resources.cgroup_room(), "cgroup"), (resources.ram_room(), "ram"))
    return [(room, limit) for room, limit in rooms if room]
