"""The cases of the group `growth` that register buffers. Each returns the seconds for `count`."""

import contextlib
import ctypes
import importlib
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import ucx_md
from ucx_md import limits
from ucx_md._bench.measure import check, timed
from ucx_md._bench.registration import NullDomain

_PAGE = mmap.PAGESIZE


class _KeyedDomain(NullDomain):
    """A domain that pins nothing, but may be asked for remote rights."""

    def describe(self) -> ucx_md.MdAttr:
        flags = ucx_md.MdFlag.REG | ucx_md.MdFlag.NEED_RKEY
        return ucx_md.MdAttr(flags=flags, reg_mem_types=frozenset({ucx_md.MemoryType.HOST}))


def _pages(count: int) -> memoryview:
    memory = mmap.mmap(-1, count * _PAGE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return memoryview(memory)


def _open_and_close(context: ucx_md.Context, buffers: Iterable[object], **options: Any) -> float:
    """Time registering all of the buffers, and then closing them in the same order."""
    listed = list(buffers)

    def work() -> None:
        for registration in [context.register(each, **options) for each in listed]:
            registration.close()

    return timed(work)


def _prefixes(count: int) -> list[memoryview]:
    whole = _pages(count)
    return [whole[: number * _PAGE] for number in range(1, count + 1)]


def host_prefixes(count: int) -> float:
    with ucx_md.Context(domains="host") as context:
        return _open_and_close(context, _prefixes(count))


def cuda_host_prefixes(count: int) -> float:
    with ucx_md.Context(domains=ucx_md.open_domain("cuda_copy")) as context:
        return _open_and_close(context, _prefixes(count), extent="exact")


def cuda_device_prefixes(count: int) -> float:
    with (
        ucx_md.Context(domains=ucx_md.open_domain("cuda_copy")) as context,
        ucx_md.alloc(count * _PAGE, mem_type="cuda", domains=()) as memory,
    ):
        ends = range(_PAGE, (count + 1) * _PAGE, _PAGE)
        spans = (ucx_md.Span(memory.address, end, owner=memory) for end in ends)
        return _open_and_close(context, spans)


def file_slices(count: int) -> float:
    with tempfile.TemporaryFile() as file, ucx_md.Context(domains="host") as context:
        file.truncate(count * 256)
        memory = mmap.mmap(file.fileno(), 0)
        # Each slice is its own owner, as the tensors that a loader makes over a mapped file are.
        slices = [(ctypes.c_char * 256).from_buffer(memory, 256 * each) for each in range(count)]
        with context.register(memory):
            return _open_and_close(context, slices)


def locked_rows(count: int) -> float:
    memory, libc = _pages(2 * count), ctypes.CDLL(None)
    rows = [memory[start : start + _PAGE] for start in range(0, len(memory), 2 * _PAGE)]
    for row in rows:
        if libc.mlock(ctypes.c_void_p(ucx_md.query(row).address), ctypes.c_size_t(_PAGE)):
            raise limits.memlock_exceeded("locking a row", _PAGE)
    with ucx_md.Context(domains="host") as context:
        return _open_and_close(context, rows)


def remote_rights(count: int) -> float:
    with ucx_md.Context(domains=_KeyedDomain()) as context:
        return _open_and_close(context, [_pages(1)] * count, access=ucx_md.Access.REMOTE_READ)


def _members(count: int) -> list[Any]:
    numpy = importlib.import_module("numpy")
    return [numpy.ones(256, "uint8") for _ in range(count)]


def set_members(count: int) -> float:
    members = _members(count)
    with ucx_md.Context(domains=NullDomain()) as context, context.register_many(members):
        return _open_and_close(context, members)


def unwatched_set_members(count: int) -> float:
    # The watcher cannot be stopped, so this case runs in a process that never starts it.
    program = f"import {__name__} as cases; cases.set_members(1); print(cases.set_members({count}))"
    environment = os.environ | {"UCXMD_WATCHER": "no"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def member_regions(count: int) -> float:
    members = _members(count)
    with (
        ucx_md.Context(domains=NullDomain()) as context,
        context.register_many(members) as together,
    ):
        return timed(
            lambda: check(all(together.regions(NullDomain.name, each) for each in members), "sets")
        )


def flushes(count: int) -> float:
    memory = _pages(count)
    with ucx_md.Context(domains=NullDomain()) as context, contextlib.ExitStack() as stack:
        for start in range(0, len(memory), _PAGE):
            stack.enter_context(context.register(memory[start : start + 64]))
        return timed(context.flush, count) * count
