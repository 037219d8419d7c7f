"""Strided views of a `Memory`, and the same views of what it should hold."""

import math
from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    """A view's place in its memory. The offset and the strides are in bytes."""

    offset: int
    shape: tuple
    strides: tuple
    itemsize: int

    @classmethod
    def of(cls, select, shape, itemsize):
        """Return the layout of `select(array)`, for a contiguous array of this shape."""
        whole = np.empty(shape, f"V{itemsize}")
        part = select(whole)
        return cls(part.ctypes.data - whole.ctypes.data, part.shape, part.strides, itemsize)

    @property
    def end(self):
        reach = sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True) if s > 0)
        return self.offset + reach + self.itemsize

    def over(self, data):
        return np.ndarray(self.shape, f"V{self.itemsize}", data, self.offset, self.strides)

    def view(self, memory):
        """Return what a program would pass: a NumPy array, or an array on the GPU."""
        if memory.array is not None:
            return self.over(memory.array)
        return GpuArray(
            memory.address + self.offset, self.shape, f"|V{self.itemsize}", self.strides
        )


class GpuArray:
    def __init__(self, address, shape, typestr, strides=None):
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "version": 3,
        }


def random_shape(rng, most):
    """Return up to five dimensions with at most `most` elements, some of them long."""
    while True:
        sizes = (1, 2, 3, 5, 8, 16, 17, 33, 64, 130, 1024, 1500)
        shape = tuple(rng.choice(sizes) for _ in range(rng.randint(1, 5)))
        if math.prod(shape) <= most:
            return shape


def random_layout(rng, shape, itemsize, broadcast=False):
    """Return a layout that may be permuted, padded, stepped, reversed and misaligned."""
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.5:
        rng.shuffle(order)
    strides, stride, offset = [0] * len(shape), itemsize, rng.choice((64, 64, 64 + itemsize, 67))
    for axis in order:
        if broadcast and rng.random() < 0.1:
            continue
        stride *= rng.choice((1, 1, 1, 1, 1, 1, 1, 2))
        strides[axis] = stride
        if rng.random() < 0.15:
            strides[axis], offset = -stride, offset + (shape[axis] - 1) * stride
        stride *= shape[axis] + rng.choice((0, 0, 0, 1))
    return Layout(offset, shape, tuple(strides), itemsize)
