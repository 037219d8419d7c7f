"""align_ptr_range, MdAttr and Span."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucx_md import InvalidParamError, MdAttr, MdFlag, MemoryType, Span, align_ptr_range


@pytest.mark.parametrize(
    ("asked", "aligned"),
    [
        ((0x1000, 0x1000, 0x1000), (0x1000, 0x1000)),
        ((0x1FFF, 2, 0x1000), (0x1000, 0x2000)),  # rounding the length would lose a page
        ((0xFFF0, 0x20, 0x10000), (0, 0x20000)),
        ((0x1234, 77, 1), (0x1234, 77)),
        ((0x1000, 0, 0x1000), (0x1000, 0)),
        ((0x1001, 0, 0x1000), (0x1000, 0x1000)),
        ((np.uint64(0x1001), np.int32(1), np.int64(16)), (0x1000, 16)),
    ],
)
def test_the_start_is_rounded_down_and_the_end_up(asked, aligned):
    assert align_ptr_range(*asked) == aligned


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**62), st.integers(0, 2**62), st.integers(0, 40))
def test_the_result_is_the_least_aligned_range_that_covers(address, length, shift):
    alignment = 1 << shift
    start, size = align_ptr_range(address, length, alignment)
    assert start % alignment == size % alignment == 0
    assert 0 <= address - start < alignment
    assert 0 <= start + size - (address + length) < alignment


@pytest.mark.parametrize(
    "arguments",
    [
        (0, 1, 0),
        (0, 1, 3),
        (0, 1, -4),
        (-1, 1, 1),
        (0, -1, 1),
        (2**64, 0, 1),
        (2**64 - 1, 1, 1),
        (2**64 - 10, 1, 4096),
        (1.0, 1, 1),
        (0, True, 1),
        (0, "1", 1),
    ],
)
def test_bad_ranges_are_refused(arguments):
    with pytest.raises(InvalidParamError) as caught:
        align_ptr_range(*arguments)
    assert isinstance(caught.value, ValueError)
    assert caught.value.status == "UCS_ERR_INVALID_PARAM"


def test_attributes_have_ucx_defaults():
    attr = MdAttr()
    assert (attr.reg_alignment, attr.max_reg, attr.max_alloc) == (1, 2**64 - 1, 0)
    assert not (attr.flags or attr.reg_mem_types or attr.cache_mem_types or attr.exclusive)


def test_attributes_are_frozen_and_by_keyword():
    attr = MdAttr(reg_mem_types=["host", MemoryType.CUDA])
    assert attr.reg_mem_types == frozenset({MemoryType.HOST, MemoryType.CUDA})
    with pytest.raises(dataclasses.FrozenInstanceError):
        attr.reg_alignment = 2
    with pytest.raises(TypeError):
        MdAttr(MdFlag.REG)


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"reg_alignment": 0}, "reg_alignment"),
        ({"reg_alignment": 48}, "reg_alignment"),
        ({"max_reg": -1}, "max_reg"),
        ({"flags": 2}, "MdFlag"),
        ({"flags": MdFlag.REG, "reg_alignment": 4096, "max_reg": 100}, "below"),
        ({"reg_mem_types": ["gpu"]}, "cuda-managed"),
    ],
)
def test_bad_attributes_are_refused(fields, word):
    with pytest.raises(InvalidParamError, match=word):
        MdAttr(**fields)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((0, 1), {}),
        ((1, -1), {}),
        ((2**64 - 1, 2), {}),
        ((1, 1), {"mem_type": "gpu"}),
        ((1, 1), {"device": -1}),
    ],
)
def test_bad_spans_are_refused(arguments, keywords):
    with pytest.raises(InvalidParamError):
        Span(*arguments, **keywords)
