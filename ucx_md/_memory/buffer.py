"""`Buffer`: allocated or attached memory, its views, and the protocols that export it."""

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

from ucx_md._base import dtypes, loading
from ucx_md._base.errors import InvalidParamError
from ucx_md._base.limits import format_size
from ucx_md._base.options import parse_size
from ucx_md._base.ranges import dense_strides
from ucx_md._base.types import CUDA_TYPES, DEFINED_TYPES, TYPE_CODES, MemoryType
from ucx_md._memory import placement, stream_release
from ucx_md._native import callbacks, core

_DL_CPU, _DL_CUDA_MANAGED = (1, 0), 13
# Managed memory passes as CUDA memory, because torch and JAX refuse DLPack's type for it.
_DL_DEVICES = {
    MemoryType.HOST: 1,
    MemoryType.CUDA: 2,
    MemoryType.CUDA_MANAGED: 2,
    MemoryType.ROCM: 10,
    MemoryType.ROCM_MANAGED: 10,
}


class Buffer(core.BufferBase):
    """Memory from `alloc`, a `Pool` or `attach`. New memory is flat `uint8` until it is viewed.

    Other libraries take it without a copy, and keep the memory alive:

    - Host memory: `memoryview`, `numpy.asarray`, and `from_dlpack` of NumPy, torch and JAX. torch
      sees it as pinned.
    - CUDA memory: `cupy.asarray`, and `from_dlpack` of torch, CuPy and JAX.
    - Managed memory: `memoryview`, NumPy, torch and CuPy, as above.

    Only DLPack can name `bfloat16` and `float8`; `memoryview` shows them as unsigned integers. A
    Buffer has no stream of its own, so none of these waits for queued work.

    `__cuda_array_interface__` and `numpy.ndarray(buffer=...)` never say when they are done. After
    either, that Buffer object holds the memory until it is collected, even if it is closed.

    `multiprocessing` can send a Buffer of shareable memory. `pickle` and Python's `copy` module
    raise `TypeError`, because their result could outlast the memory.
    """

    __slots__ = ("__weakref__",)

    @classmethod
    def _wrap(
        cls,
        allocation: object,
        address: int,
        length: int,
        mem_type: MemoryType,
        device: int | None,
        *,
        readonly: bool = False,
        inherit: bool = True,
    ) -> Self:
        """Return a flat Buffer over memory that stays valid for as long as `allocation` lives.

        The Buffer and its views keep `allocation` alive. So `allocation` must not refer to any of
        them: the memory would never be released from that cycle.
        """
        code, ordinal = TYPE_CODES[mem_type], -1 if device is None else device
        inherited = inherit and mem_type == MemoryType.HOST
        return cls._over(allocation, address, length, code, ordinal, readonly, inherited)

    def _derive(
        self,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: object,
        *,
        readonly: bool = False,
    ) -> Self:
        """Return a view whose element 0 is `offset` bytes past `address`, checking its bounds."""
        _, code, bits, _ = dtypes.resolve(dtype)
        return self._layout(offset, tuple(shape), tuple(strides), code, bits, readonly)

    @property
    def dtype(self) -> str:
        """The elements' type, by name: "uint8", "bfloat16"."""
        return dtypes.resolve(self._dlpack_dtype).name

    @property
    def domains(self) -> tuple[str, ...]:
        """The names of the domains that `alloc` registered the memory in."""
        return tuple(getattr(self._allocation, "domains", ()))

    @property
    def seams(self) -> tuple[int, ...]:
        """The offsets at which one pin ends and the next begins.

        `ucx_md.copy` splits there; another library's copy fails if it crosses one.
        """
        offsets = (seam - self.address for seam in getattr(self._allocation, "seams", ()))
        return tuple(offset for offset in offsets if 0 < offset < self.length)

    @property
    def huge_page_bytes(self) -> int:
        """How much of the memory is on huge pages now. This reads /proc, which takes a while."""
        self._check()
        host = self.mem_type is MemoryType.HOST
        return placement.huge_page_bytes(self.address, self.length) if host else 0

    @property
    def numa_node(self) -> int | None:
        """The NUMA node that has all of the host allocation's pages, if there is one."""
        self._check()
        host = self.mem_type is MemoryType.HOST
        return placement.node_of(self.address, self.length) if host else None

    def view(self, shape: int | Iterable[int], dtype: object, offset: int | str = 0) -> Self:
        """Return a Buffer over the same memory, in C order, which keeps that alive by itself.

        - `shape`: one size or several, of which one may be -1.
        - `dtype`: a name, or a dtype of NumPy, torch, CuPy or JAX: `bool`, `int8` to `int64`,
          `uint8` to `uint64`, `float16` to `float64`, `bfloat16`, `complex32` to `complex128`, the
          eight `float8_*` types, and `float4_e2m1fn_x2`, whose element is a byte with two values.
        - `offset`: where it starts. That address must be a multiple of an element's size.
        """
        element, offset = dtypes.resolve(dtype), parse_size("offset", offset)
        if (self.address + offset) % element.itemsize:
            raise InvalidParamError(
                f"a view of {element.name} cannot start at offset {offset}: its address, "
                f"{self.address + offset:#x}, must be a multiple of {element.itemsize}"
            )
        sizes = _dimensions(shape, max(self.length - offset, 0), element.itemsize)
        return self._derive(offset, sizes, dense_strides(sizes, element.itemsize), element)

    def record_stream(self, stream: object) -> None:
        """Name a CUDA `stream` on which another library uses the memory.

        When the last view dies, the memory is kept until the work that is queued on the stream by
        then has run. A stream given as an integer must not be destroyed before that. Another
        library's captured graph is not tracked: keep the Buffer for as long as the graph.
        """
        self._check()
        self._on_release(stream_release.StreamUses()).add(stream, self.device)

    def export(self) -> bytes:
        """Return a key for `ucx_md.attach` in another process, good until this is closed."""
        note = getattr(self._allocation, "on_export", None)
        key = callbacks.table.export(self)
        if note is not None:
            note(self)
        return key

    def __reduce__(self) -> Any:
        # Only `multiprocessing` may pickle a Buffer: any other pickle could outlast the memory, or
        # be loaded twice. It is recognised as the caller, because registering with its pickler
        # would make every program import it.
        if sys._getframe(1).f_globals.get("__name__") != "multiprocessing.reduction":
            raise TypeError(
                f"cannot pickle or copy {self!r}: only multiprocessing can send a Buffer. "
                "Otherwise send the key from export(), or copy the bytes with ucx_md.copy()"
            )
        return callbacks.table.reduce(self)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        # NumPy calls this after the buffer protocol has refused. Asking for a memoryview raises
        # that refusal again; without this method NumPy would make an object array that contains the
        # Buffer.
        memory = memoryview(self)
        options = {} if copy is None else {"copy": copy}
        return loading.import_module("numpy").asarray(memory, dtype, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device_type = _DL_DEVICES.get(self.mem_type) or DEFINED_TYPES.get(self.mem_type)
        if device_type is None:
            raise BufferError(f"{self.mem_type} memory cannot be exported through DLPack")
        return device_type, self.device or 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export through DLPack. A Buffer has no stream of its own for `stream` to wait for."""
        own = self.__dlpack_device__()
        target = own if dl_device is None else tuple(dl_device)
        if stream is not None and (operator.index(stream) < -1 or (own == _DL_CPU and stream > 0)):
            raise InvalidParamError(f"{stream} is no DLPack stream for {self.mem_type} memory")
        versioned = max_version is not None and max_version[0] >= 1
        if target not in (own, _DL_CPU):
            raise BufferError(
                f"cannot export {self!r} to DLPack device {target}; use ucx_md.copy()"
            )
        managed = self.mem_type is MemoryType.CUDA_MANAGED
        if copy or (target != own and not managed):
            if copy is not None and not copy:
                raise BufferError(f"exporting {self!r} to the CPU needs a copy")
            mem_type = self.mem_type if target == own else MemoryType.HOST
            return callbacks.table.duplicate(self, mem_type)._capsule(*target, versioned, True)
        if managed and stream is None and dl_device is None:
            # Report managed memory by its true type only to NumPy, which accepts that type and
            # refuses CUDA's. NumPy is recognised by naming no stream, which GPU libraries do.
            target = _DL_CUDA_MANAGED, own[1]
        return self._capsule(*target, versioned, False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.mem_type not in CUDA_TYPES:
            raise AttributeError(f"a Buffer of {self.mem_type} memory has no CUDA array interface")
        # A consumer of this protocol never says that it is done, and only keeps a reference to this
        # object. So the memory must stay until this object is collected, even after `close()`.
        self._lend()
        return {
            "version": 3,
            "data": (self._first if self.length else 0, self.readonly),
            "shape": self.shape,
            "strides": None if self._contiguous else self.strides,
            "typestr": dtypes.resolve(self._dlpack_dtype).typestr,
            "stream": None,
        }

    def __repr__(self) -> str:
        device = "" if self.device is None else f":{self.device}"
        return (
            f"<Buffer {self.dtype}{list(self.shape)}: {format_size(self.length)} of "
            f"{self.mem_type}{device} memory at {self.address:#x}{' (closed)' * self._closed}>"
        )


def _dimensions(shape: Any, nbytes: int, itemsize: int) -> list[int]:
    """Return a shape as a list, with a -1 replaced by what fills `nbytes`."""
    try:
        try:
            sizes = [operator.index(shape)]
        except TypeError:
            sizes = [operator.index(size) for size in shape]
    except TypeError:
        raise InvalidParamError(f"a shape is one integer or several, not {shape!r}") from None
    if [size for size in sizes if size < 0] not in ([], [-1]):
        raise InvalidParamError(f"the shape {shape!r} is negative; only one dimension may be -1")
    if -1 in sizes:
        row = -math.prod(sizes) * itemsize
        if not row or nbytes % row:
            raise InvalidParamError(
                f"the shape {shape!r} cannot fill {nbytes} bytes with {itemsize}-byte items"
            )
        sizes[sizes.index(-1)] = nbytes // row
    return sizes
