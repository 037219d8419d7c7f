"""Checks and arithmetic on addresses and sizes."""

import operator
from collections.abc import Sequence
from typing import Any

from ucx_md._base.errors import InvalidParamError

SIZE_MAX = 2**64 - 1


def unsigned(name: str, value: Any) -> int:
    """Return `value` as an unsigned 64-bit integer, or raise an error that calls it `name`."""
    try:
        number = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number <= SIZE_MAX:
        raise InvalidParamError(f"{name} must be an integer from 0 to 2**64 - 1, not {value!r}")
    return number


def power_of_two(name: str, value: Any) -> int:
    number = unsigned(name, value)
    if number.bit_count() != 1:
        raise InvalidParamError(f"{name} must be a power of two, not {value!r}")
    return number


def byte_range(address: Any, length: Any) -> tuple[int, int]:
    address, length = unsigned("address", address), unsigned("length", length)
    if address + length > SIZE_MAX:
        raise InvalidParamError(f"{length} bytes at {address:#x} overflow a 64-bit address")
    return address, length


def align_ptr_range(address: int, length: int, alignment: int) -> tuple[int, int]:
    """Widen `length` bytes at `address` to multiples of `alignment`, a power of two.

    The start is rounded down and the end up. Returns the new address and length.
    """
    address, length = byte_range(address, length)
    alignment = power_of_two("alignment", alignment)
    start = address & -alignment
    end = (address + length + alignment - 1) & -alignment
    if end > SIZE_MAX:
        raise InvalidParamError(
            f"{length} bytes at {address:#x} overflow a 64-bit address when aligned to {alignment}"
        )
    return start, end - start


def dense_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    """Return the strides, in bytes, of an array in C order."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return strides[::-1]
