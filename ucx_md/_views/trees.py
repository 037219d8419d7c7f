"""Trees of buffers: mappings, lists and tuples, nested in any way.

A leaf is a buffer, or a plain value: None, a number or a string. At the top, any iterable will do.
"""

import collections
import copy
import enum
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._native import core

MAX_DEPTH = 64


class Kind(enum.Enum):
    BUFFER = enum.auto()  # or something that is no part of a tree, and is refused when it is read
    PLAIN = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()


def _classify(kind: type) -> Kind:
    if issubclass(kind, Mapping):
        return Kind.MAPPING
    if issubclass(kind, list | tuple):
        return Kind.SEQUENCE
    numpy_bool = kind.__module__ == "numpy" and kind.__name__ in ("bool", "bool_")  # no Number
    plain = numpy_bool or issubclass(kind, numbers.Number | str | None)
    return Kind.PLAIN if plain else Kind.BUFFER


kind_of: Callable[[type], Kind] = functools.lru_cache(maxsize=256)(_classify)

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


def name_leaf(error: Exception, where: str) -> None:
    """Make an error say which leaf it is about, keeping its type."""
    if error.args == (str(error),):
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"This is about {where}.")


def _check_depth(operation: str, node: object, path: list[object], ancestors: list[object]) -> None:
    for ancestor in ancestors:
        if ancestor is node:
            raise InvalidParamError(f"{operation}: the tree contains itself at {spell(path)}")
    if len(ancestors) >= MAX_DEPTH:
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
        _check_depth(operation, node, path, ancestors)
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


def _container_like(node: Any, children: list[object]) -> object:
    """Return a new container of `node`'s sort, with other children.

    A class of the user's own becomes the built-in one, as there is no telling how to construct it.
    """
    if isinstance(node, list):
        return children
    if isinstance(node, tuple):
        return node._make(children) if hasattr(node, "_make") else tuple(children)
    items = zip(node, children, strict=True)
    if isinstance(node, collections.defaultdict):
        return collections.defaultdict(node.default_factory, items)
    if not isinstance(node, collections.OrderedDict):
        return dict(items)
    ordered = collections.OrderedDict(items)
    if "_metadata" in vars(node):  # the versions of torch's modules, which `load_state_dict` reads
        vars(ordered)["_metadata"] = copy.deepcopy(vars(node)["_metadata"])
    return ordered


def _rebuild(
    operation: str,
    node: Any,
    replace: Callable[[Any], object],
    path: list[object],
    ancestors: list[object],
) -> Any:
    """Return a copy of a tree in which each buffer is `replace(buffer)`."""
    kind = kind_of(type(node))
    if kind is Kind.BUFFER:
        return replace(node)
    if kind is Kind.PLAIN:
        return node
    _check_depth(operation, node, path, ancestors)
    ancestors.append(node)
    children = []
    for key, child in node.items() if kind is Kind.MAPPING else enumerate(node):
        path.append(key)
        children.append(_rebuild(operation, child, replace, path, ancestors))
        path.pop()
    ancestors.pop()
    return _container_like(node, children)


class Outline(NamedTuple):
    """A tree without its buffers: its own copy of the containers, with `...` for each buffer."""

    root: Any

    def fill(self, buffers: Iterable[object]) -> Any:
        """Return a new tree with these buffers, in order."""
        return _rebuild("fill", self.root, functools.partial(next, iter(buffers)), [], [])

    def place(self, number: int) -> str:
        """Spell the place of the buffer that has this number."""
        return spell([path for path, leaf in leaves("place", self.root) if leaf is ...][number])


def flatten(operation: str, tree: Any) -> tuple[list[Any], Outline]:
    """Split a tree into its buffers, in order, and its outline."""
    buffers: list[Any] = []

    def take(buffer: object) -> object:
        buffers.append(buffer)
        return ...

    outline = Outline(_rebuild(operation, tree, take, [], []))
    if not buffers and any(leaves(operation, outline.root)):
        raise no_buffer(operation)
    return buffers, outline


Names: TypeAlias = Outline | list[Any] | None
"""Where a tree's buffers belong: None for a flat list, and the keys for a flat mapping."""


def split(operation: str, tree: Any) -> tuple[tuple[object, ...], Names]:
    """Like `flatten`, for a container or an iterable, but with no walk if it has only buffers."""
    is_mapping = isinstance(tree, Mapping)
    entries = tuple(tree.values() if is_mapping else tree)
    for kind in core.types_of(entries):
        if kind_of(kind) is not Kind.BUFFER:
            is_container = is_mapping or isinstance(tree, list | tuple)
            buffers, outline = flatten(operation, tree if is_container else list(entries))
            return tuple(buffers), outline
    return entries, list(tree) if is_mapping else None


def name_entry(operation: str, error: Exception, names: Names, entries: Iterable[object]) -> None:
    """If an error is about one of a set's buffers, make its message say which.

    That is the buffer that fails in the same way when it is read, or whose range the error quotes.
    """
    quoted = re.findall(r"\d+ bytes at 0x[0-9a-f]+", str(error))
    for number, entry in enumerate(entries):
        try:
            view = core.inspect(entry)
            if not quoted or f"{view.length} bytes at {view.address:#x}" not in quoted:
                continue
        except Exception as again:
            reraise_interrupt(again)
            if type(again) is not type(error):
                return
        if isinstance(names, Outline):
            place = names.place(number)
        else:
            place = spell([number if names is None else names[number]])
        name_leaf(error, f"entry {place} of {operation}")
        return


class Matched(NamedTuple):
    """The buffers of two trees, side by side."""

    dsts: list[object]
    srcs: list[object]
    # For each container, the number of its first buffer, its path, and the keys of its buffers.
    groups: list[tuple[int, tuple[object, ...], Any]]

    def place(self, number: int) -> str:
        """Spell the place of the buffer that has this number."""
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
        _check_depth(self._operation, dst, self._path, self._ancestors)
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
    """Pair the buffers of two trees by key. Also tell whether they are more than flat lists."""
    if isinstance(dst, set | frozenset) or isinstance(src, set | frozenset):
        raise TypeError(f"{operation}: a set has no order to match by; pass a list or a mapping")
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
