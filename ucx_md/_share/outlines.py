"""A tree's containers and plain leaves, as the JSON in a key. docs/key-format.md has the layout."""

from collections.abc import Iterable, Iterator
from typing import Any

from ucx_md._base.errors import InvalidParamError
from ucx_md._views import trees

_MAX_INT_BITS = 2048  # Python can be set to refuse longer integers as text


def pack(outline: trees.Outline) -> list[object]:
    """Return an outline as values that JSON has."""
    return list(_pack(outline.root, ()))


def _pack(node: Any, path: tuple[object, ...]) -> Any:
    if node is ...:
        return []
    if isinstance(node, list | tuple):
        children = (_pack(child, (*path, index)) for index, child in enumerate(node))
        return ["list" if isinstance(node, list) else "tuple", *children]
    if not isinstance(node, dict):
        return _pack_plain(node, path)
    packed = ["dict"]
    for name, child in node.items():
        if not isinstance(name, str | int) or isinstance(name, bool):
            raise InvalidParamError(
                f"export takes names that are str or int, not {name!r} "
                f"(at {trees.spell((*path, name))})"
            )
        packed += _pack_plain(name, path), _pack(child, (*path, name))
    return packed


def _pack_plain(leaf: Any, path: tuple[object, ...]) -> Any:
    value = leaf.item() if hasattr(leaf, "item") else leaf  # a scalar of NumPy's
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, str | float | None):
        return value
    # NumPy's timedelta64 gives an integer for some units, but that integer has lost the unit.
    has_unit = getattr(getattr(leaf, "dtype", None), "kind", "") == "m"
    if isinstance(value, int) and value.bit_length() <= _MAX_INT_BITS and not has_unit:
        return value
    raise InvalidParamError(
        f"cannot export the {type(leaf).__name__} at {trees.spell(path)}: a key carries None, str, "
        f"bool, float, complex and int of up to {_MAX_INT_BITS} bits; convert it, or leave it out"
    )


def unpack(packed: object, buffers: Iterable[object]) -> Any:
    """Return the tree with these buffers in it. Raise `ValueError` unless all of them just fit."""
    remaining = iter(buffers)
    tree = _unpack(packed, remaining, 0)
    if not isinstance(tree, dict | list | tuple) or next(remaining, None) is not None:
        raise ValueError("the tree has too few places")
    return tree


def _unpack(node: object, buffers: Iterator[object], depth: int) -> Any:
    match node:
        case None | str() | int() | float():
            return node
        case []:
            if (buffer := next(buffers, None)) is not None:
                return buffer
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["list" | "tuple" as kind, *children] if depth < trees.MAX_DEPTH:
            values = [_unpack(child, buffers, depth + 1) for child in children]
            return values if kind == "list" else tuple(values)
        case ["dict", *items] if depth < trees.MAX_DEPTH:
            names = items[::2]
            if {str, int}.issuperset(map(type, names)) and len(set(names)) == len(names):
                values = [_unpack(child, buffers, depth + 1) for child in items[1::2]]
                return dict(zip(names, values, strict=True))
    raise ValueError("a node of the tree is malformed")
