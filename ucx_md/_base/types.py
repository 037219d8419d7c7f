"""The vocabulary: memory types, rights, attributes and the records that calls return."""

import enum
import functools
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ucx_md._base import threads
from ucx_md._base.errors import InvalidParamError
from ucx_md._base.per_process import PerProcess
from ucx_md._base.ranges import SIZE_MAX, byte_range, power_of_two, unsigned


class MemoryType(enum.StrEnum):
    """Where memory lives. Each member is a string, and a call accepts either.

    The order is UCX's, and the C core depends on it. The types that plugins `define` follow.
    """

    HOST = "host"
    CUDA = "cuda"
    CUDA_MANAGED = "cuda-managed"
    ROCM = "rocm"
    ROCM_MANAGED = "rocm-managed"
    RDMA = "rdma"
    ZE_HOST = "ze-host"
    ZE_DEVICE = "ze-device"
    ZE_MANAGED = "ze-managed"
    GAUDI = "gaudi"
    UNKNOWN = "unknown"

    @classmethod
    def define(cls, name: str, *, dlpack_device: int | None = None) -> "MemoryType":
        """Add a plugin's own type, such as "npu", and return it. Call this as the plugin loads.

        - `name`: up to 32 lower-case letters, digits and hyphens, starting with a letter.
        - `dlpack_device`: the `DLDeviceType` of its tensors, for reading them and for exporting a
          `Buffer` as one. A torch tensor on such a device is read only if torch has DLPack's C
          exchange table; otherwise pass a `Span`.

        The type is then a member like any other: `MemoryType.NPU`, or `mem_type="npu"` in a call.
        It lasts as long as the process, which has room for 21. Two plugins may define the same type
        in the same way, but a name has one `dlpack_device`, and a `dlpack_device` one type;
        anything else is an `InvalidParamError`. Users need not import the plugin, because an
        unknown name or DLPack device loads the installed ones. A pickle carries the definition, so
        it loads without the plugin.

        For such a type, a domain needs:

        - `detect_mem_types` and `identify`, for `query`, a bare `Span`, and `register` with no
          `domains`;
        - `cache_mem_types` and `buffer_id`, for regions that stay idle;
        - `ALLOC`, for `alloc` and `Pool`;
        - `MEMTYPE_COPY`, with the type and `host` in `access_mem_types`, for `copy`;
        - `RKEY_PTR`, for `export` and `attach`.
        """
        if dlpack_device is not None:
            dlpack_device = unsigned("dlpack_device", dlpack_device)
        with _defining():
            _check_definition(name, dlpack_device)
            return _add(str(name), dlpack_device)

    @classmethod
    def _missing_(cls, value: object) -> "MemoryType":
        if isinstance(value, str) and _TYPE_NAME.fullmatch(value):
            type_hooks.load_plugins()
            for each in cls:
                if each == value:
                    return each
        raise InvalidParamError(f"{value!r} is no memory type; use one of {', '.join(cls)}")

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self not in DEFINED_TYPES:
            return MemoryType, (self.value,)
        # The pickle carries the definition, so that it loads where the plugin is not installed.
        define = functools.partial(MemoryType.define, dlpack_device=DEFINED_TYPES[self])
        return define, (self.value,)


class _TypeHooks:
    """What defining a type needs of the layers above. `ucx_md._api` fills it in."""

    def __init__(self) -> None:
        self.load_plugins: Callable[[], object] = lambda: None
        self.tell_core: Callable[[], object] = lambda: None


type_hooks = _TypeHooks()

# C names a memory type by its code, which is its index here. A defined type's code depends on the
# order of the definitions, so keys use codes only for the built-in types.
MEMORY_TYPES = list(MemoryType)
TYPE_CODES = {mem_type: code for code, mem_type in enumerate(MEMORY_TYPES)}
BUILT_IN_TYPES = tuple(MEMORY_TYPES)
DEFINED_TYPES: dict[MemoryType, int | None] = {}  # with the DLPack device type of each
CUDA_TYPES = frozenset({MemoryType.CUDA, MemoryType.CUDA_MANAGED})

_MAX_TYPES = 32  # MD_MAX_TYPES in md/py/base/runtime.h
_TYPE_NAME = re.compile(r"[a-z][a-z0-9-]{0,31}")
_BUILT_IN_DLPACK_DEVICES = (1, 2, 3, 10, 11, 13, 14)  # those of md/py/views/read_dlpack.c
_defining = PerProcess(threads.RLock)


def _check_definition(name: str, dlpack_device: int | None) -> None:
    if not isinstance(name, str) or not _TYPE_NAME.fullmatch(name):
        why = "use up to 32 lower-case letters, digits and hyphens, starting with a letter"
    elif name in BUILT_IN_TYPES:
        why = f"it is built in; use MemoryType({name!r})"
    elif (known := next((each for each in DEFINED_TYPES if each == name), None)) is not None:
        if DEFINED_TYPES[known] == dlpack_device:
            return
        why = f"it is already defined with dlpack_device={DEFINED_TYPES[known]}; use another name"
    elif dlpack_device is not None and not 0 < dlpack_device < 2**31:
        why = f"dlpack_device={dlpack_device} is no DLDeviceType; use 1 to 2**31 - 1"
    elif dlpack_device in _BUILT_IN_DLPACK_DEVICES:
        why = f"dlpack_device={dlpack_device} means a built-in type; use that type, or leave it out"
    elif dlpack_device is not None and (other := defined_for_dlpack(dlpack_device)):
        why = f"dlpack_device={dlpack_device} already means {other}; use that type, or leave it out"
    elif len(MEMORY_TYPES) == _MAX_TYPES:
        why = (
            f"a process has room for {len(DEFINED_TYPES)}, and has {', '.join(DEFINED_TYPES)}; "
            "load fewer plugins"
        )
    else:
        return
    raise InvalidParamError(f"cannot define the memory type {name!r}: {why}")


def _add(name: str, dlpack_device: int | None) -> MemoryType:
    """Extend the enum, which has no public way to do that.

    Each step can be repeated, so a second call completes one that Ctrl-C stopped. The core learns
    of the type before any other thread can look it up.
    """
    attribute, member = name.upper().replace("-", "_"), str.__new__(MemoryType, name)
    vars(member).update(_name_=attribute, _value_=name, __objclass__=MemoryType)
    DEFINED_TYPES.setdefault(member, dlpack_device)
    MEMORY_TYPES[len(BUILT_IN_TYPES) :] = DEFINED_TYPES
    code = MEMORY_TYPES.index(member)
    member = MEMORY_TYPES[code]
    TYPE_CODES[member] = code
    type_hooks.tell_core()
    type.__setattr__(MemoryType, attribute, member)
    MemoryType._member_map_[attribute] = MemoryType._value2member_map_[name] = member
    if attribute not in MemoryType._member_names_:
        MemoryType._member_names_.append(attribute)
    return member


def defined_for_dlpack(device_type: int) -> MemoryType | None:
    """Return the defined type that has this DLPack device type, if there is one."""
    return next((each for each, own in list(DEFINED_TYPES.items()) if own == device_type), None)


class Access(enum.Flag):
    """Rights to registered memory, which combine with `|`.

    `READ` and `WRITE` are for the local device, and the others for a peer. `REMOTE_READ` implies
    `READ`; `REMOTE_WRITE` and `REMOTE_ATOMIC` imply `WRITE`.
    """

    READ = 1
    WRITE = 2
    REMOTE_READ = 4
    REMOTE_WRITE = 8
    REMOTE_ATOMIC = 16


class MdFlag(enum.Flag):
    """What a domain can do, with UCX's bits.

    - `ALLOC`, `REG`: it allocates memory; it registers memory.
    - `NEED_MEMH`, `NEED_RKEY`: its transport needs the local handle; a peer needs a key.
    - `ADVISE`: it takes `mem_advise`.
    - `RKEY_PTR`: it maps a peer's memory, as `attach` needs.
    - `REG_DMABUF`: it registers device memory as a dma-buf.
    - `MEMTYPE_COPY`: it copies between its `access_mem_types`, for `ucx_md.copy`.
    """

    ALLOC = 1 << 0
    REG = 1 << 1
    NEED_MEMH = 1 << 2
    NEED_RKEY = 1 << 3
    ADVISE = 1 << 4
    RKEY_PTR = 1 << 6
    REG_DMABUF = 1 << 10
    MEMTYPE_COPY = 1 << 13


@dataclass(frozen=True, kw_only=True)
class MdAttr:
    """What a domain can do, with UCX's field names and defaults.

    - `flags`: its `MdFlag` bits.
    - `reg_mem_types`: the memory types that it registers. Others are refused before `pin`.
    - `alloc_mem_types`, `access_mem_types`: those that it allocates; that it reads or writes.
    - `detect_mem_types`, `dmabuf_mem_types`: those that it recognises; that it exports as dma-buf.
    - `cache_mem_types`: those whose regions may stay idle, for as long as the cache can prove that
      the memory is the same. A plugin leaves out a type whose idle pins would do harm. Open regions
      are shared in any case.
    - `reg_alignment`: a power of two, to which `register` widens each request at both ends.
    - `max_reg`: the longest pin. `register` splits a longer range.
    - `max_alloc`: the longest allocation. A longer one is an `OutOfMemoryError`, unless this is 0.
    - `rkey_packed_size`: the size of the domain's own part of a key.
    - `reg_cost`: a hint, in seconds a pin and seconds a byte. Nothing here depends on it.
    - `exclusive`: its driver refuses overlapping pins. The core then never asks for any, in the
      whole process, and pins only the gaps between those that exist. UCX has no such field.
    """

    flags: MdFlag = field(default=MdFlag(0))
    reg_mem_types: frozenset[MemoryType] = frozenset()
    alloc_mem_types: frozenset[MemoryType] = frozenset()
    access_mem_types: frozenset[MemoryType] = frozenset()
    detect_mem_types: frozenset[MemoryType] = frozenset()
    cache_mem_types: frozenset[MemoryType] = frozenset()
    dmabuf_mem_types: frozenset[MemoryType] = frozenset()
    reg_alignment: int = 1
    max_reg: int = SIZE_MAX
    max_alloc: int = 0
    rkey_packed_size: int = 0
    reg_cost: tuple[float, float] = (0.0, 0.0)
    exclusive: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.flags, MdFlag):
            raise InvalidParamError(f"flags must be an MdFlag, not {self.flags!r}")
        power_of_two("reg_alignment", self.reg_alignment)
        for name in ("max_reg", "max_alloc", "rkey_packed_size"):
            unsigned(name, getattr(self, name))
        if MdFlag.REG in self.flags and self.max_reg < self.reg_alignment:
            raise InvalidParamError(
                f"max_reg ({self.max_reg}) is below reg_alignment ({self.reg_alignment})"
            )
        for name in (each.name for each in fields(self) if each.name.endswith("_mem_types")):
            object.__setattr__(self, name, frozenset(map(MemoryType, getattr(self, name))))


@dataclass(frozen=True, slots=True)
class Span:
    """Raw memory, which the caller guarantees to be valid. It is accepted wherever a buffer is.

    - `address`, `length`: the bytes. Every `extent` means just these.
    - `owner`: an object that keeps them mapped, which a registration keeps alive.
    - `mem_type`, `device`: where they are; detected if left out.
    """

    address: int
    length: int
    _: KW_ONLY
    owner: object = field(default=None, repr=False, compare=False)
    mem_type: MemoryType | None = None
    device: int | None = None

    if TYPE_CHECKING:  # `mem_type` may be given as a string, but is stored as a MemoryType

        def __init__(
            self,
            address: int,
            length: int,
            *,
            owner: object = None,
            mem_type: MemoryType | str | None = None,
            device: int | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        device = 0 if self.device is None else self.device
        if (
            type(self.address) is type(self.length) is type(device) is int
            and type(self.mem_type) is MemoryType
            and 0 < self.address <= self.address + self.length <= SIZE_MAX
            and 0 <= device < 2**31
        ):
            return  # valid and already converted
        address, length = byte_range(self.address, self.length)
        if length and not address:
            raise InvalidParamError(f"a Span of {length} bytes cannot start at address 0")
        object.__setattr__(self, "address", address)
        object.__setattr__(self, "length", length)
        if self.mem_type is not None:
            object.__setattr__(self, "mem_type", MemoryType(self.mem_type))
        if self.device is not None:
            object.__setattr__(self, "device", device_index(self.device))


def device_index(device: object) -> int:
    """Check a device's ordinal."""
    index = unsigned("device", device)
    if index >= 2**31:
        raise InvalidParamError(f"there is no device {index}")
    return index


@dataclass(frozen=True, slots=True, kw_only=True)
class MemInfo:
    """What `query` and `mem_query` tell of a range.

    - `address`, `length`: the range.
    - `mem_type`, `device`: where it is. The device is None for host memory.
    - `base_address`, `alloc_length`: the allocation around it.
    - `dmabuf_fd`, `dmabuf_offset`: if asked for, a dma-buf descriptor, which the caller closes, and
      the range's offset in it.
    """

    address: int
    length: int
    mem_type: MemoryType
    device: int | None
    base_address: int
    alloc_length: int
    dmabuf_fd: int = -1
    dmabuf_offset: int = 0


@dataclass(frozen=True, slots=True)
class Region:
    """The `length` bytes at `address` that a domain pinned or allocated, and its `handle`.

    The handle's public attributes, such as an RDMA region's `lkey`, can be read here too.
    """

    address: int
    length: int
    handle: Any

    def __getattr__(self, name: str) -> Any:
        if name == "handle" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.handle, name)


@dataclass(frozen=True, slots=True, kw_only=True)
class RegionInfo:
    """One line of `regions()`.

    - `domain`: the name of the domain that pinned it.
    - `address`, `length`, `mem_type`, `access`: what is pinned, and with which rights.
    - `holders`: how many references keep it open.
    """

    domain: str
    address: int
    length: int
    mem_type: MemoryType
    access: Access
    holders: int

    @property
    def idle(self) -> bool:
        """Whether it has no holders, and is pinned only for the cache's sake."""
        return not self.holders


@dataclass(frozen=True, slots=True)
class Stats:
    """A context's counters since it was made, and what it has pinned now.

    - `hits`, `misses`: the lookups that the cache served, and those that had to pin. A call makes
      one for each domain and range.
    - `evictions`: the idle regions that were released, to make room or by `flush()`.
    - `invalidations`: the regions that were dropped because their memory had gone.
    - `regions`, `registered_bytes`: the count and the size of what is pinned, open or idle.
    """

    hits: int
    misses: int
    evictions: int
    invalidations: int
    regions: int
    registered_bytes: int


@dataclass(frozen=True, slots=True)
class DomainInfo:
    """One line of `domains()`.

    - `name`: what `domains=` and `open_domain` take.
    - `available`, `reason`: whether it can be used, and if not, why.
    - `attr`: its `MdAttr`, even if it refuses the buffer; None if the domain does not open.
    """

    name: str
    available: bool
    reason: str | None
    attr: MdAttr | None
