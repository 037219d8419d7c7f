"""Shared Buffers among the arguments of a process that `multiprocessing` forks.

The fork method pickles nothing, and the parent drops the arguments as the child starts. A Pool
would then hand their blocks out again under the child. So the parent keeps each until the child has
ended, and gives the child a key with which to send it on. It keeps arrays and tensors over shared
memory too.
"""

import bisect
import collections
import functools
import gc
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ucx_md._base.errors import Error
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import MemoryType
from ucx_md._cache import progress
from ucx_md._domains import handles
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share import exporting, mappings

_KEYS = "_ucx_md_keys"  # an attribute of the Process: the start, end and key of each Buffer
# The arguments may be a whole data set. Reading all of it would take long, and would make the
# kernel copy its pages, as reference counts change.
_LONGEST_CONTAINER, _MOST_OBJECTS = 10_000, 100_000
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_CODE = (type, types.ModuleType, types.FrameType, types.GeneratorType)
_ATOMS = frozenset({int, float, bool, str, bytes, types.NoneType})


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


def _reader_for(kind: type) -> Callable[[Any], Iterable[object]]:
    """Return a function that lists what to follow from an object of this type."""
    if kind is types.FunctionType:
        return operator.attrgetter("__closure__", "__defaults__", "__kwdefaults__")
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        length: Any = base.__len__
        return lambda each: gc.get_referents(each) if length(each) <= _LONGEST_CONTAINER else ()
    return gc.get_referents if _is_pickled_with_its_contents(kind) else lambda _: ()


def _objects_in(root: object) -> list[object]:
    """List the objects that pickling one would meet, and those of closures, nearest first."""
    met, seen, reader_for = [root], {id(root)}, functools.cache(_reader_for)
    for each in met:
        kind: Any = type(each)
        for inner in reader_for(kind)(each):
            if type(inner) not in _ATOMS and id(inner) not in seen:
                seen.add(id(inner))
                met.append(inner)
        if len(met) > _MOST_OBJECTS:
            break
    return met


def _views_of_shared_memory(objects: list[object]) -> list[core.View]:
    """Return views of those arrays and tensors that lie in shared host memory, ours or a peer's."""
    kinds = (
        memoryview,
        getattr(sys.modules.get("numpy"), "ndarray", ()),
        getattr(sys.modules.get("torch"), "Tensor", ()),
    )
    cache = mappings.current.existing
    mapped = cache.mappings.copy().values() if cache else ()
    attached = sorted((each.address, each.address + each.length) for each in mapped)
    reach = [0, *itertools.accumulate((end for _, end in attached), max)]  # of the first n
    views = []
    for each in (each for each in objects if issubclass(type(each), kinds)):
        try:
            view = core.inspect(each)
        except Exception as error:  # it has no plain bytes, as a sparse tensor or an object array
            reraise_interrupt(error)
            continue
        if view.mem_type is MemoryType.HOST and (
            handles.shareable().around(MemoryType.HOST, view.address, view.length)
            or view.address < reach[bisect.bisect_left(attached, (view.address + 1,))]
        ):
            views.append(view)
    return views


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
    objects = _objects_in(vars(process))
    buffers = [each for each in objects if type(each) is Buffer and _is_shared_with_children(each)]
    kept: list[Any] = [*map(exporting.twin, buffers), *_views_of_shared_memory(objects)]
    if not kept:
        return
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
