"""Check the process's options and limits and the kernel's features, for the doctor."""

import os
import re
import resource
from collections.abc import Iterator

from ucx_md import options
from ucx_md._base import limits, procfs, resources
from ucx_md._cache import watcher
from ucx_md._cli import variables
from ucx_md._cli.finding import Finding
from ucx_md.limits import format_size

_LITTLE = 1 << 30


def _options() -> Iterator[Finding]:
    problems = variables.mistakes()
    for problem in problems:
        yield Finding("options", "fail", problem, "correct the variable, or unset it")
    if not problems:
        used = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("UCXMD_") and v)
        yield Finding("options", "ok", " ".join(used) or "no UCXMD_ variable is set")


def _memlock() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY:
        yield Finding("memlock", "ok", "locked memory is unlimited")
    elif resources.may_lock_freely():
        yield Finding("memlock", "ok", f"CAP_IPC_LOCK lifts the limit of {format_size(soft)}")
    else:
        advice = limits.LIMITS["memlock"][1]
        if hard != resource.RLIM_INFINITY:
            advice += f"; above the hard limit of {format_size(hard)}, a login shell first needs "
            advice += "a memlock line in /etc/security/limits.conf"
        detail = f"at most {format_size(soft)} can be locked or registered for RDMA; "
        yield Finding("memlock", "warn", detail + "CUDA's pins do not count", advice)


def _memory() -> Iterator[Finding]:
    for limit, room in (("cgroup", resources.cgroup_room()), ("ram", resources.ram_room())):
        if room is None:
            yield Finding(limit, "ok", "no limit is in sight")
            continue
        detail = f"{format_size(room.available)} free of {format_size(room.total)}"
        if room.available < max(_LITTLE, room.total // 20):
            yield Finding(limit, "warn", detail, limits.LIMITS[limit][1])
        else:
            yield Finding(limit, "ok", detail)


def _huge_pages() -> Iterator[Finding]:
    setting = "/sys/kernel/mm/transparent_hugepage/enabled"
    mode = re.search(r"\[(\w+)\]", procfs.read(setting))
    if not options.resolve("huge_pages", None, options.parse_bool, True):
        problem, advice = "UCXMD_HUGE_PAGES turns them off", "unset that variable"
    elif mode is None:
        problem, advice = "the kernel has none", "use one with CONFIG_TRANSPARENT_HUGEPAGE"
    elif mode[1] == "never":
        problem, advice = "set to never", f"as root: echo madvise > {setting}"
    elif procfs.table("/proc/self/status").get("THP_enabled") == 0:
        problem, advice = "off for this process", "start it without PR_SET_THP_DISABLE"
    else:
        yield Finding("huge-pages", "ok", f"transparent huge pages are set to {mode[1]}")
        return
    yield Finding("huge-pages", "warn", f"{problem}, so large allocations are slow", advice)


def _userfaultfd() -> Iterator[Finding]:
    on, reason = watcher.mode()
    if on:
        yield Finding("userfaultfd", "ok", f"the unmap watcher is on: {reason}")
        return
    advice = (
        "use Linux 5.15 or later, and allow the userfaultfd system call (Docker: --security-opt "
        "seccomp=PROFILE; Kubernetes: securityContext.seccompProfile); or keep registrations open"
    )
    if not options.resolve("watcher", None, options.parse_bool, True):
        advice = "unset UCXMD_WATCHER"
    elif reason.startswith("this kernel"):
        advice = "use Linux 5.15 or later (on arm64, 6.10); or keep registrations open"
    detail = f"the unmap watcher is off, so no host region is kept idle: {reason}"
    yield Finding("userfaultfd", "warn", detail, advice)


CHECKS = {
    "options": _options,
    "memlock": _memlock,
    "ram": _memory,
    "huge-pages": _huge_pages,
    "userfaultfd": _userfaultfd,
}
