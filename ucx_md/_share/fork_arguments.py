"""Shared Buffers among the arguments of a process that `multiprocessing` forks.

The fork method pickles nothing, and the parent drops the arguments as the child starts. A Pool
would then hand their blocks out again under the child. So the parent keeps each until the child has
ended, and gives the child a key with which to send it on.
"""

import collections
import functools
import gc
import os
import sys
import types
import weakref
from typing import Any

from ucx_md._base.errors import Error
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import MemoryType
from ucx_md._cache import progress
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share import exporting, mappings

_KEYS = "_ucx_md_keys"  # an attribute of the Process: the start, end and key of each Buffer
# The arguments may be a whole data set. Reading all of it would take long, and would make the
# kernel copy its pages, as reference counts change.
_LONGEST_CONTAINER, _MOST_OBJECTS = 10_000, 100_000
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)


def inherited_key(buffer: Buffer) -> tuple[bytes, int] | None:
    """Return the parent's key to the argument that a Buffer lies in, and where that one starts."""
    process = sys.modules["multiprocessing.process"].current_process()
    for start, end, key in vars(process).get(_KEYS, ()):
        if start <= buffer.address and buffer.address + buffer.length <= end:
            return key, start
    return None


def _is_pickled_with_its_contents(kind: type) -> bool:
    if issubclass(kind, (functools.partial, types.MethodType)):
        return True
    # A class that pickles itself, such as a Queue, may refer to much that it would not send.
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    plain = all(getattr(kind, name) is getattr(object, name) for name in hooks)
    return plain and not issubclass(kind, _CODE)


def _buffers_in(root: object) -> list[Buffer]:
    """List the Buffers that pickling an object would meet, nearest first."""
    met, seen, is_plain = [root], {id(root)}, functools.cache(_is_pickled_with_its_contents)
    for each in met:
        kind: Any = type(each)
        if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            follow = base.__len__(each) <= _LONGEST_CONTAINER  # type: ignore[arg-type]
        else:
            follow = is_plain(kind)
        for inner in gc.get_referents(each) if follow else ():
            # The collector does not track numbers and strings.
            if gc.is_tracked(inner) and id(inner) not in seen:
                seen.add(id(inner))
                met.append(inner)
        if len(met) > _MOST_OBJECTS:
            break
    return [each for each in met if type(each) is Buffer]


def _is_shared_with_children(buffer: Buffer) -> bool:
    if buffer._closed or not buffer.length or buffer.mem_type is not MemoryType.HOST:
        return False
    allocation = buffer._allocation
    return isinstance(allocation, mappings.Claim) or allocation.shared_with_children


def _has_ended(child: Any) -> bool:
    """Tell whether the process of a `multiprocessing` Popen has ended, without reaping it."""
    if child is None or child.returncode is not None:
        return True
    if not hasattr(child, "pid"):  # the fork is still under way
        return False
    try:
        return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def _release_once_ended(child: weakref.ref[Any], kept: list[Any]) -> bool:
    if not _has_ended(child()):
        return False
    while kept:
        if isinstance(each := kept.pop(), exporting.Export) and each._entry is not None:
            each._entry.end_with_last_lease()
    return True


def _before_fork() -> None:
    caller = sys._getframe().f_back
    if caller is None or caller.f_globals.get("__name__") != "multiprocessing.popen_fork":
        return
    child, process = caller.f_locals["self"], caller.f_locals["process_obj"]
    buffers = list(filter(_is_shared_with_children, _buffers_in(vars(process))))
    if not buffers:
        return
    kept: list[Any] = list(map(exporting.twin, buffers))
    progress.start()
    progress.defer(functools.partial(_release_once_ended, weakref.ref(child), kept))
    keys = vars(process)[_KEYS] = []
    for buffer in buffers:
        end = buffer.address + buffer.length
        if found := inherited_key(buffer):
            keys.append((found[1], end, found[0]))
        elif not isinstance(buffer._allocation, mappings.Claim):
            try:
                kept.append(export := exporting.Export(buffer))
                keys.append((buffer.address, end, export.key))
            except Error as error:  # the child can use the Buffer all the same, but not send it
                reraise_interrupt(error)


os.register_at_fork(before=core.fork_hook(_before_fork))
