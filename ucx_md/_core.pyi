"""The native types of md/py: what cffi cannot do, or cannot do in a microsecond."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from ucx_md._domain import MemoryDomain
from ucx_md._memory import BufferBase as BufferBase
from ucx_md._memory import PoolBase as PoolBase
from ucx_md._registration import Registration, RegistrationSet
from ucx_md._types import Access, MemoryType

_T = TypeVar("_T")

def generation() -> int:
    """A number that changes in a forked child."""

def is_finalizing() -> bool: ...
def with_room(function: Callable[..., _T], *args: object) -> _T:
    """Call; on `OutOfMemoryError`, release every idle region and, if any was, call again."""

def evict(start: int, end: int, /) -> None:
    """Unpin the idle regions, of any context, that overlap a range. Safe in a finalizer."""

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

def view_of_capsule(
    buffer: object, capsule: object, readonly: bool, stream: int | None, /
) -> View: ...
def view_of_fields(
    buffer: object,
    owner: object,
    anchor: int,
    first: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    type_code: int,
    device: int,
    readonly: bool,
    stream: int | None,
    /,
) -> View: ...

class Holder:
    """The base of `Registration` and `RegistrationSet`."""

    _views: tuple[View, ...]  # empty once closed
    _access: int  # the rights that were asked for, or 0 for the default
    _address: int
    _length: int
    _type_code: int
    _device: int
    _domains: tuple[MemoryDomain, ...]
    _context: Any
    _names: list[Any] | None
    _on_close: Callable[[], object] | None
    _state: Literal["open", "stale", "closed", "inherited"]  # as last seen
    @property
    def valid(self) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...
    def _enrol(self, domains: object, /) -> None: ...
    def _regions(self, domain: MemoryDomain, /) -> list[tuple[int, int, Any]]: ...

class Context:
    _closed: bool
    def _set_up(self, keep: bool, max_regions: int, max_bytes: int, /) -> None: ...
    def _register(
        self, buffer: object, domains: object, access: Access | None, extent: str, /
    ) -> Registration: ...
    def _register_private(
        self, buffer: object, domains: object, access: Access | None, extent: str, /
    ) -> Registration: ...
    def _register_many(
        self, buffers: tuple[object, ...], domains: object, access: Access | None, extent: str, /
    ) -> RegistrationSet: ...
    def _stats(self) -> tuple[int, int, int, int, int, int]: ...
    def _regions(self) -> list[tuple[str, int, int, int, int, int]]: ...
    def _flush(self) -> None: ...
    def _close(self) -> None: ...

def bind(registration: type, registration_set: type, opened: dict[str, Any], /) -> None: ...
def start_watcher() -> str | None:
    """Return why there is no watcher, if there is none."""

def wake_janitor() -> None: ...
def rest(seconds: float | None, /) -> None:
    """Sleep until woken or for a time, then unpin what is dead."""

def sweep() -> bool | None:
    """Check a few registrations or regions. After the last, tell whether there were any."""

class Domain:
    """The base of `MemoryDomain`: the attributes that the hit path reads."""

    _md_closed: bool
    def _md_configure(
        self,
        name: str,
        reg_types: int,
        cache_types: int,
        alignment: int,
        max_reg: int,
        exclusive: bool,
        cache_remote: bool,
        pins_many: bool,
        unpins_many: bool,
        /,
    ) -> None: ...
    def _md_close(self) -> None: ...

class Lease:
    """Puts off a domain's `shutdown` until this is closed or collected."""

    def __new__(cls, domain: Domain, /) -> Self: ...
    def close(self) -> None: ...

class Transit:
    """Keeps views alive and the exclusive pins under them in place, stale pins removed."""

    def __new__(cls, *views: View) -> Self: ...
    def close(self) -> None: ...

def read_indices(source: tuple[object, ...] | View, signed: bool, /) -> tuple[bytes, int, int]:
    """Return the indices as int64, with the lowest and the highest."""

def find_repeat(indices: bytes, highest: int, /) -> int | None: ...

class CudaScope:
    def __new__(cls, device: int, address: int, context: int = 0, /) -> Self: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *args: object) -> None: ...
