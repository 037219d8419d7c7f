"""The native types of md/py: what cffi cannot do, or cannot do in a microsecond."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeVar

from ucx_md._base.dtypes import DType
from ucx_md._base.types import MemoryType, Region

_T = TypeVar("_T")
_Hook = TypeVar("_Hook", bound=Callable[[object], None])

def generation() -> int:
    """A number that changes in a forked child."""

def is_finalizing() -> bool: ...
def require_main_interpreter() -> None: ...
def fill_standard_descriptors() -> None:
    """Put a placeholder on each closed descriptor from 0 to 2. Call it before opening one."""

def fork_hook(hook: Callable[[], object], /) -> Callable[[], None]:
    """Wrap a hook so that an interrupt repeats it, and is raised when `fork` has returned."""

def retry_after_eviction(function: Callable[..., _T], *args: object) -> _T:
    """Call a function. On `OutOfMemoryError`, unpin any idle regions and call it again."""

def evict(start: int, end: int, /) -> None:
    """Unpin the idle regions, of any context, that overlap a range. Safe in a finalizer."""

class View:
    """A buffer's memory, kept alive for as long as this object is."""

    object: Any  # what the user gave
    owner: Any  # the base array, storage or allocation; None for a Span without an owner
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
    dtype: DType
    dtype_code: int  # DLPack's, or -1 if the buffer came by another protocol
    dtype_bits: int
    stream: int | None  # where the producer's work is queued, if it said
    masked: bool  # a masked array of NumPy's

    def check_writable(self, operation: str, /) -> None: ...

def is_readable(address: int, /) -> bool:
    """Tell whether the CPU can read at an address."""

def inspect(buffer: object) -> View:
    """Raise `TypeError` for what is no buffer. A `View` is returned as it is."""

def types_of(objects: tuple[object, ...], /) -> set[type]:
    """Return `set(map(type, objects))`, several times faster where neighbours are of one type."""

def view_of_capsule(
    buffer: object, capsule: object, readonly: bool, stream: int | None, /
) -> View: ...
def view_of_fields(
    buffer: object,
    owner: object,
    owner_check: Literal["none", "span", "storage"],
    layout: tuple[int, tuple[int, ...], tuple[int, ...], int],  # first, shape, strides, itemsize
    mem_type: MemoryType,
    device: int | None,
    readonly: bool,
    stream: int | None,
    /,
) -> View: ...

class NativeRegistration:
    """The base of `Registration` and `RegistrationSet`."""

    _views: tuple[View, ...]  # empty once closed
    _access: int  # the rights that were asked for, or 0 for the default
    _address: int
    _length: int
    _type_code: int
    _device: int
    _domains: tuple[Any, ...]
    _context: Any
    _names: Any  # a set's `trees.Names`
    _on_close: Callable[[], object] | None
    _state: Literal["open", "stale", "closed", "inherited"]  # as last seen
    @property
    def valid(self) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...
    def regions(self, domain: str | Domain) -> tuple[Region, ...]: ...
    def _member_regions(self, domain: str | Domain, view: View, /) -> tuple[Region, ...] | None: ...
    def _regions(self, domain: Domain, /) -> list[tuple[int, int, Any]]: ...
    def _withhold(self, ranges: tuple[tuple[int, int], ...], /) -> None:
        """Leave ranges of whole pages out of forked children, while this is valid."""

def withholding() -> list[NativeRegistration]:
    """List the open registrations that keep pages from forked children."""

def withheld_ranges() -> list[tuple[int, int]]:
    """List the ranges that a fork would leave out now, those of `alloc` included."""

def host_pins(least: int, /) -> list[tuple[Domain, int, int]]:
    """List every context's host regions, if they add up to more than `least` bytes."""

class Context:
    _closed: bool
    def _set_up(self, cache_enabled: bool, max_regions: int, max_bytes: int, /) -> None: ...
    # Each takes a buffer or a tuple of them, domains, access and extent.
    _register: Callable[..., NativeRegistration]
    _register_private: Callable[..., NativeRegistration]
    _register_many: Callable[..., NativeRegistration]
    def _add_domains(self, registration: NativeRegistration, domains: object, /) -> None: ...
    def _stats(self) -> tuple[int, int, int, int, int, int]: ...
    def _regions(self) -> list[tuple[str, int, int, int, int, int]]: ...
    def _flush(self) -> None: ...
    def _close(self) -> None: ...

def set_callbacks(table: object, /) -> None: ...
def start_watcher() -> tuple[str | None, bool]:
    """Start the unmap watcher. Return why it proves nothing, or None, and whether that may pass."""

def wake_progress() -> None: ...
def wait_for_work(seconds: float | None, /) -> None:
    """Sleep until woken or until the time is up, then unpin the regions queued for that."""

def sweep() -> bool | None:
    """Check the next few registrations or regions for staleness.

    Return None while more remain, and after the last whether there were any.
    """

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
        exclusive_types: int,
        cache_remote: bool,
        gives_remote_keys: bool,
        pins_many: bool,
        unpins_many: bool,
        /,
    ) -> None: ...
    def _md_close(self) -> None: ...
    def _md_retain(self) -> Self: ...
    def _md_release(self) -> None: ...

class UndoStack:
    def call(
        self,
        function: Callable[..., _T],
        /,
        *args: object,
        undo: Callable[[Any], object],
        key: Callable[[_T], object] | None = None,
    ) -> _T: ...
    def push(self, step: Callable[[], object], /) -> None: ...
    def close(self) -> None: ...
    def __bool__(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

class InFlightCopy:
    """Keeps a running copy's views alive, and the exclusive pins under them in place.

    Making one first removes the stale pins under the views.
    """

    def __new__(cls, *views: View) -> Self: ...
    def close(self) -> None: ...

class Pairs:
    """The two sides of a copy, read and checked."""

    def __new__(
        cls,
        operation: str,
        dsts: Sequence[object],
        srcs: Sequence[object],
        name: Callable[[int], str] | None,
        same_shapes: bool,
        blocks: tuple[int, int, int, int | None] | None,  # see `ucx_md._copy.blocks.Blocks`
        /,
    ) -> Self: ...
    def keep(self) -> None:
        """Prepare for many runs, each of which checks that the memory is still the same."""

    def run(self, dst_blocks: object, src_blocks: object, stream: object, /) -> Any: ...

class TransferBase:
    _paths: str
    _nbytes: int
    _pending: bool
    def _wait(self, seconds: float, /) -> int | None:
        """Return the copy's status, or None if it has not run within `seconds`."""

def copy(dst: object, src: object, stream: object, /) -> Any: ...
def configure_copies(kernels: bytes, threads: int, /) -> None: ...
def finish_transfers() -> None: ...

class CudaScope:
    def __new__(cls, device: int, address: int, context: int = 0, /) -> Self: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *args: object) -> None: ...

class BufferBase:
    _closed: bool
    _contiguous: bool  # in C order
    _dlpack_dtype: tuple[int, int]
    _first: int  # where element 0 is
    _allocation: Any  # for a block of a pool, the whole region's allocation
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
        allocation: object,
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
        """Raise if this is closed, or its memory is the parent's or ended with its CUDA context."""

    def _lend(self) -> None:
        """Keep the memory until this object is collected, whether or not it is closed."""

    def _on_release(self, hook: _Hook, /) -> _Hook:
        """Set the hook that runs when the last view dies, unless one is set. Return the hook."""

class PoolBase:
    def _open(self, region: BufferBase, shift: int, pieces: list[tuple[int, int]], /) -> None:
        """Each piece is a start and an end: addresses, in units of `1 << shift` bytes."""

    def _take(self, nbytes: int, alignment: int, /) -> Any: ...
    def _counts(self) -> tuple[int, int, int, int, int, int]: ...
    def _close(self) -> None: ...
