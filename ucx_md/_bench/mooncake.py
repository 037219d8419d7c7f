"""Measure registering many views of one pool, by the mooncake domain and by Mooncake's own calls.

A Mooncake engine listens on every address. So the engines run in a process of their own, which
first moves into a new network namespace that has only loopback.
"""

import ctypes
import fcntl
import functools
import importlib
import json
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ucx_md
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, check, compare, time_row

_VIEW_BYTES = 4096
_NAME = "mooncake: register + close {:,} NumPy views of one pool"
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_NAMESPACE = "/proc/thread-self/ns/net"
_own_namespaces: set[int] = set()


def leave_the_network() -> None:
    """Move into a new network namespace with only loopback, or raise `OSError`.

    Call this while the process has one thread, because other threads would stay behind.
    """
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET):
        # An ordinary user may make one only inside a new user namespace.
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _own_namespaces.add(os.stat(_NAMESPACE).st_ino)


def obstacle() -> str | None:
    """Leave the network and load Mooncake. Return why not, if either is impossible."""
    try:
        leave_the_network()
    except OSError as error:
        return f"Mooncake listens on every address, and no network namespace can be made ({error})"
    os.environ["MC_FORCE_TCP"] = "1"
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        return f"{error}; install mooncake-transfer-engine, or its -non-cuda build"
    return None


def engine() -> Any:
    """Return a new engine that uses TCP. `obstacle` must have returned None on this thread."""
    if os.stat(_NAMESPACE).st_ino not in _own_namespaces:
        raise RuntimeError("a Mooncake engine must not start outside a namespace made for it")
    made = importlib.import_module("mooncake.engine").TransferEngine()
    if status := made.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
        raise RuntimeError(f"a Mooncake engine did not start: status {status}")
    return made


def session(target: Any) -> str:
    """Return the name by which another engine reaches `target`."""
    return f"127.0.0.1:{target.get_rpc_port()}"


def _measure(count: int, rounds: int) -> list[Row]:
    if reason := obstacle():
        return [Row(_NAME.format(count), skipped=reason)]
    try:
        numpy = importlib.import_module("numpy")
    except ImportError:
        return [Row(_NAME.format(count), skipped="it needs NumPy: pip install numpy")]
    pool = numpy.random.default_rng(0).integers(256, size=(count, _VIEW_BYTES), dtype="uint8")
    views, fetched = list(pool), numpy.zeros_like(pool)
    # Mooncake takes addresses. They are read beforehand, so that only its own calls are timed.
    addresses = [view.ctypes.data for view in views]
    owner, reader = engine(), engine()
    domain = ucx_md.open_domain("mooncake", engine=owner)

    with ucx_md.register_many(views, domains=[domain]):
        request = fetched.ctypes.data, pool.ctypes.data, pool.nbytes
        status = reader.transfer_sync_read(session(owner), *request)
        check(not status and numpy.array_equal(fetched, pool), "a Mooncake read")

    def one_by_one() -> None:
        statuses = [owner.register_memory(address, _VIEW_BYTES) for address in addresses]
        statuses += [owner.unregister_memory(address) for address in addresses]
        if any(statuses):
            raise RuntimeError(f"Mooncake refused a view: status {min(statuses)}")

    def whole_pool() -> None:
        owner.register_memory(addresses[0], pool.nbytes)
        owner.unregister_memory(addresses[0])

    ours, theirs, whole = compare(
        lambda: ucx_md.register_many(views, domains=[domain]).close(),
        one_by_one,
        whole_pool,
        rounds=rounds,
    )
    note = "nothing cached; the gain is from merging the views into one registration"
    row = functools.partial(time_row, _NAME.format(count), "ms", ours)
    return [
        row("Mooncake, one by one", theirs, target_ratio=5, note=note, key=Key.MOONCAKE_VIEWS),
        row("Mooncake, given the pool once", whole, key=Key.MOONCAKE_POOL),
    ]


def rows(quick: bool) -> Iterator[Row]:
    command = [sys.executable, "-P", "-m", __name__, "1000" if quick else "10000"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    yield from (Row(**fields) for fields in json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps([asdict(row) for row in _measure(int(sys.argv[1]), rounds=3)]))
