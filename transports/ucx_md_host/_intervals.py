"""An immutable set of half-open ranges, which may overlap or repeat.

It is a treap. A change takes logarithmic time and returns a new tree, and None is the empty tree.
"""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

# A range's start, its end, and a number that tells equal ranges apart and is also its priority.
Interval: TypeAlias = tuple[int, int, int]
# An interval, the trees to its left and right, and the greatest end in all three.
Tree: TypeAlias = "tuple[Interval, Tree, Tree, int] | None"

_serial = itertools.count(1)


def new(start: int, end: int) -> Interval:
    # These steps scramble the serial number, and never give two of them the same result.
    mixed = next(_serial) * 0x9E3779B97F4A7C15 % 2**64
    return start, end, (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64


def _node(interval: Interval, left: Tree, right: Tree) -> Tree:
    reach = interval[1]
    if left and left[3] > reach:
        reach = left[3]
    if right and right[3] > reach:
        reach = right[3]
    return interval, left, right, reach


def _split(tree: Tree, at: Interval) -> tuple[Tree, Tree]:
    if tree is None:
        return None, None
    interval, left, right, _ = tree
    if interval < at:
        below, above = _split(right, at)
        return _node(interval, left, below), above
    below, above = _split(left, at)
    return below, _node(interval, above, right)


def _join(left: Tree, right: Tree) -> Tree:
    if left is None or right is None:
        return left or right
    if left[0][2] > right[0][2]:
        return _node(left[0], left[1], _join(left[2], right))
    return _node(right[0], _join(left, right[1]), right[2])


def add(tree: Tree, added: Interval) -> Tree:
    if tree is None or added[2] > tree[0][2]:
        return _node(added, *_split(tree, added))
    interval, left, right, _ = tree
    if added < interval:
        return _node(interval, add(left, added), right)
    return _node(interval, left, add(right, added))


def remove(tree: Tree, removed: Interval) -> Tree:
    if tree is None:
        return None
    interval, left, right, _ = tree
    if removed == interval:
        return _join(left, right)
    if removed < interval:
        return _node(interval, remove(left, removed), right)
    return _node(interval, left, remove(right, removed))


def first_past(tree: Tree, address: int) -> Interval | None:
    """Return the first interval that ends after `address`."""
    while tree and tree[3] > address:
        interval, left, right, _ = tree
        if left and left[3] > address:
            tree = left
        elif interval[1] > address:
            return interval
        else:
            tree = right
    return None


def gaps(tree: Tree, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the parts of a range that no interval covers, in address order."""
    while start < end:
        # Find how far the intervals that begin by `start` reach, and where the next one begins.
        node, covered, following = tree, start, end
        while node:
            (low, high, _), left, right, _ = node
            if low <= start:
                covered, node = max(covered, high, left[3] if left else 0), right
            else:
                following, node = min(low, end), left
        if covered == start:
            yield start, following
            covered = following
        start = covered
