"""The native types of md/py: what cffi cannot do, or cannot do in a microsecond."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from ucx_md._types import MemoryType

_T = TypeVar("_T")

def generation() -> int:
    """A number that changes in a forked child."""

def is_finalizing() -> bool: ...
def with_room(function: Callable[..., _T], *args: object) -> _T:
    """Call; on `OutOfMemoryError`, release every idle region and, if any was, call again."""

class View:
    """A buffer's memory, kept alive for as long as this object is."""

    object: Any  # what the user gave
    owner: Any  # the base array, storage or keeper; None for a Span without an owner
    address: int  # the lowest byte
    length: int  # up to the highest
    first: int  # where element 0 is
    base: int  # the owner's range
    base_length: int
    mem_type: MemoryType
    device: int | None
    readonly: bool
    contiguous: bool  # in C order
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dlpack_dtype: tuple[int, int] | None  # code and bits, if it came through DLPack
    stream: int | None  # where the producer's work is queued, if it said

def inspect(buffer: object) -> View:
    """Raise `TypeError` for what is no buffer. A `View` is returned as it is."""

class Holder:
    """The base of `Registration` and `RegistrationSet`."""

    _views: tuple[View, ...]  # empty once closed
    _access: int  # the rights that were asked for, or 0 for the default
    @property
    def valid(self) -> bool: ...
    def _close(self) -> None: ...

class Domain:
    """The base of `MemoryDomain`: the attributes that the hit path reads."""

    _closed: bool
    def _configure(
        self,
        name: str,
        reg_types: int,
        cache_types: int,
        alignment: int,
        max_reg: int,
        exclusive: bool,
        cache_remote: bool,
        batches: bool,
        /,
    ) -> None: ...
    def _close(self) -> None: ...

class Lease:
    """Puts off a domain's `shutdown` until this is closed or collected."""

    def __new__(cls, domain: Domain, /) -> Self: ...
    def close(self) -> None: ...

class CudaScope:
    def __new__(cls, device: int, address: int, /) -> Self: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *args: object) -> None: ...
