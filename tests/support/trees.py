"""Seeded random trees, and a walk over them that owes nothing to the package's."""

import collections

import numpy as np

Pair = collections.namedtuple("Pair", "left right")
PLAIN = (None, True, 0, -3, 2**70, 0.1, float("inf"), 1 + 2j, "", "é")


def random_array(rng, dtype, take=np.zeros):
    """Return random bytes in a random layout. `take(nbytes, "uint8")` gives the memory."""
    shape = [rng.choice((0, 1, 2, 3, 3, 4, 5, 7)) for _ in range(rng.randrange(4))]
    flat = take(int(np.prod(shape)) * np.dtype(dtype).itemsize, "uint8")
    flat[:] = np.frombuffer(rng.randbytes(flat.size), "uint8") & (1 if dtype == "bool" else 255)
    array = flat.view(dtype).reshape(shape).transpose(rng.sample(range(len(shape)), len(shape)))
    if shape and rng.random() < 0.3:
        array = array[..., :: rng.choice((2, -1))]
    return array


def random_tree(rng, new_buffer):
    """Return a mapping with plain leaves, at least one buffer, and some buffers twice."""
    made = [new_buffer()]

    def grow(depth):
        if depth == 0 or rng.random() < 0.35:
            if (choice := rng.random()) < 0.25:
                return rng.choice(PLAIN)
            made.append(rng.choice(made) if choice < 0.4 else new_buffer())
            return made[-1]
        kind = rng.choice((dict, collections.OrderedDict, list, tuple, Pair))
        children = [grow(depth - 1) for _ in range(2 if kind is Pair else rng.randrange(5))]
        if issubclass(kind, dict):
            return kind(zip(rng.sample([0, "0", 7, "a.b", "é"], 5), children, strict=False))
        return Pair(*children) if kind is Pair else kind(children)

    return {"first": made[0], "rest": [grow(4), grow(2)]}


def paired(given, got, becomes=lambda kind: kind):
    """Assert that two trees have the same containers and plain leaves, and yield their buffers."""
    if isinstance(given, dict | list | tuple):
        assert type(got) is becomes(type(given)) and len(got) == len(given)
        assert got is not given or got == ()
        if isinstance(given, dict):
            assert list(got) == list(given)
        for key in given if isinstance(given, dict) else range(len(given)):
            yield from paired(given[key], got[key], becomes)
    elif hasattr(given, "shape"):
        yield given, got
    else:
        assert type(got) is type(given) and got == given
