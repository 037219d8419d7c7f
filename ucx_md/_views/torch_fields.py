"""Finding some fields of torch's C++ objects, which md/py/views then reads in place.

torch's methods will not do. `Tensor.is_neg` releases the GIL, so beside a busy thread each call
can take milliseconds; no method tells whether torch allocated a storage; and a plan's run has no
time to call methods of hundreds of tensors. No layout is assumed: a field is found by looking for
its known value in objects that are made for the purpose.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._native.api import ffi, lib


class Field(NamedTuple):
    """Where a field is. The positions count 8-byte words."""

    pointer: int  # in the Python object, of the pointer to the C++ object
    word: int  # in the C++ object
    bits: int  # the bits to test, or the value to compare with; 0 if the field was not found


_SEARCHED_TENSOR_WORDS, _SEARCHED_STORAGE_WORDS = 26, 10


def _word(address: int, index: int) -> int:
    return int(ffi.cast("uint64_t *", address)[index])


def _pointer_index(wrapper: Any) -> int:
    words = range(type(wrapper).__basicsize__ // 8)
    return next(index for index in words if _word(id(wrapper), index) == wrapper._cdata)


def _lazy_bits(torch: Any) -> Field:
    """Find the dispatch keys that mark a tensor as lazily negated or conjugated."""
    plain = torch.empty(1, dtype=torch.complex64, device="cpu").view(1)
    samples = plain, torch._neg_view(plain), plain.conj()
    keys = [torch._C._dispatch_keys(each).raw_repr() for each in samples]
    word = next(
        index
        for index in range(_SEARCHED_TENSOR_WORDS)
        if [_word(each._cdata, index) for each in samples] == keys
    )
    negated, conjugated = keys[1] & ~keys[0], keys[2] & ~keys[0]
    return Field(_pointer_index(plain), word, negated and conjugated and negated | conjugated)


def _storage_word(torch: Any, set_if_wrapped: bool) -> tuple[Field, int]:
    """Find the pointer that torch's own storages share and a wrapper of other memory does not."""
    own = [torch.UntypedStorage(size, device="cpu") for size in (8, 16)]
    wrapped = torch.frombuffer(bytearray(8), dtype=torch.uint8).untyped_storage()
    found = []
    for index in range(_SEARCHED_STORAGE_WORDS):
        first, second, other = (_word(each._cdata, index) for each in (*own, wrapped))
        if first == second != other and bool(other) == set_if_wrapped and lib.md_maps_exist(first):
            found.append((Field(_pointer_index(wrapped), index, 2**64 - 1), first))
    (only,) = found
    return only


def _allocator(torch: Any) -> Field:
    """Find a storage's allocator, which is null if the storage wraps someone else's memory."""
    return _storage_word(torch, set_if_wrapped=False)[0]


def _deleter(torch: Any) -> Field:
    """Find what frees a storage. One from `torch.load` has the usual deleter, but no allocator."""
    field, usual = _storage_word(torch, set_if_wrapped=True)
    return field._replace(bits=usual)


def _only_word(samples: list[Any], value_of: Callable[[Any], int], searched: int) -> Field:
    (word,) = (
        index
        for index in range(searched)
        if all(_word(each._cdata, index) == value_of(each) for each in samples)
    )
    return Field(_pointer_index(samples[0]), word, 2**64 - 1)


def _of_tensors(value_of: Callable[[Any], int], torch: Any) -> Field:
    samples = [torch.empty(size, device="cpu")[size // 3 :] for size in (33, 57)]
    return _only_word(samples, value_of, _SEARCHED_TENSOR_WORDS)


def _of_storages(value_of: Callable[[Any], int], torch: Any) -> Field:
    # A storage of torch's own would have its address twice: once more as what to free.
    arrays = (torch.frombuffer(bytearray(size), dtype=torch.uint8) for size in (33, 57))
    samples = [each.untyped_storage() for each in arrays]
    return _only_word(samples, value_of, _SEARCHED_STORAGE_WORDS)


@functools.cache
def find() -> tuple[Field, ...]:
    """Return the fields in the order in which md/py/views/kinds.c numbers them."""
    searches: tuple[Callable[[Any], Field], ...] = (
        _lazy_bits,
        functools.partial(_of_tensors, lambda tensor: tensor.untyped_storage()._cdata),
        functools.partial(_of_tensors, lambda tensor: tensor.storage_offset()),
        _allocator,
        _deleter,
        functools.partial(_of_storages, lambda storage: storage.data_ptr()),
        functools.partial(_of_storages, lambda storage: storage.nbytes()),
    )
    fields = []
    for search in searches:
        try:
            fields.append(search(sys.modules["torch"]))
        except Exception as error:  # this torch differs, and its tensors take a slower route
            reraise_interrupt(error)
            fields.append(Field(0, 0, 0))
    return tuple(fields)
