"""The native bases of `Buffer` and `Pool`. At run time they are in `_core`."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from ucx_md._buffer import Buffer
from ucx_md._types import MemoryType

_Hook = TypeVar("_Hook", bound=Callable[[object], None])

class BufferBase:
    _closed: bool
    _contiguous: bool  # in C order
    _dlpack_dtype: tuple[int, int]
    _first: int  # where element 0 is
    _keeper: Any  # for a block of a pool, the keeper of the whole region
    _on_close: Callable[[], object] | None
    @property
    def address(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def mem_type(self) -> MemoryType: ...
    @property
    def device(self) -> int | None: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @classmethod
    def _over(
        cls,
        keeper: object,
        address: int,
        length: int,
        mem_type: int,
        device: int,
        readonly: bool,
        inherited: bool,
        /,
    ) -> Self: ...
    def _layout(
        self,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        code: int,
        bits: int,
        readonly: bool,
        /,
    ) -> Self: ...
    def _capsule(self, kind: int, device: int, versioned: bool, copied: bool, /) -> object: ...
    def _check(self) -> None:
        """Raise if this is closed, or its memory stayed in the parent process."""

    def _lend(self) -> None:
        """Keep the memory until this object is collected, whether or not it is closed."""

    def _on_release(self, hook: _Hook, /) -> _Hook:
        """Set the memory's hook unless it has one, and return the one that it has."""

class PoolBase:
    def alloc(self, nbytes: int | str, *, alignment: int | None = None) -> Buffer: ...
    def _open(self, region: Buffer, shift: int, pieces: list[tuple[int, int]], /) -> None:
        """Each piece is a start and an end: addresses, in units of `1 << shift` bytes."""

    def _take(self, nbytes: int, alignment: int, /) -> Buffer | None: ...
    def _counts(self) -> tuple[int, int, int, int, int, int]: ...
    def _close(self) -> None: ...
