"""Trees of buffers: mappings, lists and tuples, nested in any way.

A leaf is a buffer, or a plain value: None, a number or a string. At the top, any iterable will do.
"""

import enum
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ucx_md._base.errors import InvalidParamError
from ucx_md._native import core

MAX_DEPTH = 64


class Kind(enum.Enum):
    BUFFER = enum.auto()  # or something that is no part of a tree, and is refused when it is read
    PLAIN = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()


@functools.lru_cache(maxsize=256)
def kind_of(kind: type) -> Kind:
    if issubclass(kind, Mapping):
        return Kind.MAPPING
    if issubclass(kind, list | tuple):
        return Kind.SEQUENCE
    return Kind.PLAIN if issubclass(kind, numbers.Number | str | None) else Kind.BUFFER


buffer_types: set[type] = set()
"""Types that were seen to be buffers, so that the usual call need not ask again."""


def listed(tree: Any) -> Any:
    """Return the top of a tree as it is, or as a list if it is an iterable such as a generator."""
    kind = type(tree)
    if kind in buffer_types or kind_of(kind) is not Kind.BUFFER:
        return tree
    if isinstance(tree, Iterable) and not hasattr(kind, "shape"):
        try:
            core.inspect(tree)
        except TypeError:
            return list(tree)
    if len(buffer_types) < 256:
        buffer_types.add(kind)
    return tree


def spell(path: Iterable[object]) -> str:
    """Write a leaf's place as it would be indexed: `["state"][3]["exp_avg"]`."""
    return "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)


def _check_depth(operation: str, path: list[object], ancestors: list[object]) -> None:
    if len(ancestors) < MAX_DEPTH:
        return
    seen: set[int] = set()
    for depth, ancestor in enumerate(ancestors):
        if id(ancestor) in seen:
            raise InvalidParamError(
                f"{operation}: the tree contains itself at {spell(path[:depth])}"
            )
        seen.add(id(ancestor))
    raise InvalidParamError(
        f"{operation}: the tree is over {MAX_DEPTH} levels deep at {spell(path[:4])}..."
    )


def leaves(operation: str, tree: Any) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Yield the path and the value of every leaf, plain ones included, in order."""

    def walk(node: Any) -> Iterator[tuple[tuple[object, ...], Any]]:
        kind = kind_of(type(node))
        if kind in (Kind.BUFFER, Kind.PLAIN):
            yield tuple(path), node
            return
        _check_depth(operation, path, ancestors)
        ancestors.append(node)
        for key, child in node.items() if kind is Kind.MAPPING else enumerate(node):
            path.append(key)
            yield from walk(child)
            path.pop()
        ancestors.pop()

    path: list[object] = []
    ancestors: list[object] = []
    return walk(tree)


def no_buffer(operation: str) -> TypeError:
    return TypeError(f"{operation}: there is no buffer here, only numbers, strings and None")


class Matched(NamedTuple):
    """The buffers of two trees, side by side. Call it with a number for that buffer's place."""

    dsts: list[object]
    srcs: list[object]
    # For each container, the number of its first buffer, its path, and the keys of its buffers.
    groups: list[tuple[int, tuple[object, ...], Any]]

    def __call__(self, number: int) -> str:
        first, path, keys = next(each for each in reversed(self.groups) if each[0] <= number)
        return spell((*path, keys[number - first]))


class _Matcher:
    def __init__(self, operation: str) -> None:
        self.matched = Matched([], [], [])
        self.plain = False  # a plain leaf was met
        self._operation = operation
        self._path: list[object] = []
        self._ancestors: list[object] = []

    def _error(self, problem: str) -> InvalidParamError:
        place = f" (at {spell(self._path)})" if self._path else ""
        return InvalidParamError(f"{self._operation}: {problem}{place}")

    def _children(self, dst: Any, src: Any, kind: Kind) -> tuple[Any, Any, Any]:
        """Return a container's keys, and both sides' values in the order of those keys."""
        if kind is Kind.SEQUENCE:
            is_list = kind_of(type(src)) is kind
            if not is_list or len(src) != len(dst):
                given = f"{len(src)} sources" if is_list else "no list of sources"
                raise self._error(f"a list of {len(dst)} destinations, but {given}")
            return range(len(dst)), dst, src
        if kind_of(type(src)) is not kind:
            raise self._error(
                f"a mapping of destinations, but the source is a {type(src).__name__}"
            )
        keys = list(dst)
        if dst.keys() != src.keys():
            missing = [key for key in keys if key not in src]
            self._path.append((missing or [key for key in src if key not in dst])[0])
            raise self._error(
                f"the {'source' if missing else 'destination'} lacks a key that the other side has"
            )
        return keys, list(dst.values()), list(map(src.__getitem__, keys))

    def add(self, dst: Any, src: Any, kind: Kind) -> None:
        """Match two containers."""
        _check_depth(self._operation, self._path, self._ancestors)
        keys, dsts, srcs = self._children(dst, src, kind)
        if all(kind_of(each) is Kind.BUFFER for each in set(map(type, dsts))):
            self._take(keys, dsts, srcs)
            return
        self._ancestors.append(dst)
        for key, dst_child, src_child in zip(keys, dsts, srcs, strict=True):
            kind = kind_of(type(dst_child))
            if kind is Kind.BUFFER:
                self._take((key,), (dst_child,), (src_child,))
                continue
            self._path.append(key)
            if kind is Kind.PLAIN:
                self._compare(dst_child, src_child)
            else:
                self.add(dst_child, src_child, kind)
            self._path.pop()
        self._ancestors.pop()

    def _take(self, keys: Any, dsts: Any, srcs: Any) -> None:
        self.matched.groups.append((len(self.matched.dsts), tuple(self._path), keys))
        self.matched.dsts.extend(dsts)
        self.matched.srcs.extend(srcs)

    def _compare(self, dst: object, src: object) -> None:
        self.plain = True
        # A value that differs from itself is a NaN.
        if kind_of(type(src)) is not Kind.PLAIN or (dst != src and (dst == dst or src == src)):
            found = repr(src) if kind_of(type(src)) is Kind.PLAIN else f"a {type(src).__name__}"
            raise self._error(
                f"the destination is {dst!r}, which is no buffer and cannot be written, but the "
                f"source is {found}; make the two equal, or leave them out"
            )


def match(operation: str, dst: Any, src: Any) -> tuple[Matched, bool]:
    """Pair the buffers of two trees by key. Also tell whether the trees are more than flat lists."""
    dst, src = listed(dst), listed(src)
    kind = kind_of(type(dst))
    if kind in (Kind.BUFFER, Kind.PLAIN):
        return Matched([dst], [src], []), False
    matcher = _Matcher(operation)
    matcher.add(dst, src, kind)
    matched = matcher.matched
    if matcher.plain and not matched.dsts:
        raise no_buffer(operation)
    return matched, kind is Kind.MAPPING or any(path for _, path, _ in matched.groups)
