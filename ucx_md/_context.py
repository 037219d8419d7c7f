"""A Context: default domains and a cache, with the package's calls as methods."""

import mmap
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from ucx_md import _blocks, _copy, _core, _inspect, _selection, options
from ucx_md._domain import MemoryDomain
from ucx_md._errors import InvalidParamError
from ucx_md._registration import MEMORY_TYPES, Registration, RegistrationSet
from ucx_md._selection import Domains
from ucx_md._transfer import Transfer
from ucx_md._types import Access, MemInfo, MemoryType, RegionInfo, Span, Stats

if TYPE_CHECKING:
    from ucx_md._buffer import Buffer
    from ucx_md._pool import Pool
    from ucx_md._share import GroupViews

Extent: TypeAlias = Literal["auto", "owner", "exact"]

_MAX_REGIONS = 8192
_MAX_BYTES = 16 << 30
_SINGLE = (str, bytes, bytearray, mmap.mmap, Span)


class Context(_core.Context):
    """Default domains and a registration cache. The module-level calls share one Context.

    `max_regions` and `max_bytes` bound what the cache keeps idle, and refuse nothing. With
    `cache=False` a region is released at its last `close()`.
    """

    def __init__(
        self,
        *,
        domains: Domains | None = None,
        cache: bool | str | None = None,
        max_regions: int | str | None = None,
        max_bytes: int | str | None = None,
    ) -> None:
        options.warn_of_misspelt_variables()
        self._domains = options.resolve("domains", domains, _selection.parse, None)
        keep = options.resolve("cache", cache, options.parse_bool, True)
        limits = (
            options.resolve("max_regions", max_regions, options.parse_count, _MAX_REGIONS),
            options.resolve("max_bytes", max_bytes, options.parse_size, _MAX_BYTES),
        )
        self._limits = limits if keep else (0, 0)
        self._set_up(keep, *limits)

    def _resolve(self, domains: Domains | None, mem_type: MemoryType) -> tuple[MemoryDomain, ...]:
        if domains is not None:
            return _selection.parse("domains", domains).open(mem_type)
        # One list of defaults serves every memory type, so each takes those that can.
        listed = (self._domains or _selection.Selection()).open(mem_type)
        return tuple(each for each in listed if mem_type in each.attr.reg_mem_types) or listed

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidParamError("the context is closed")

    def register(
        self,
        buffer: object,
        *,
        domains: Domains | None = None,
        access: Access | None = None,
        extent: Extent = "auto",
    ) -> Registration:
        """See `ucx_md.register`."""
        return self._register(buffer, domains, access, extent)

    def register_many(
        self,
        buffers: Iterable[object] | Mapping[Any, object],
        *,
        domains: Domains | None = None,
        access: Access | None = None,
        extent: Extent = "auto",
    ) -> RegistrationSet:
        """See `ucx_md.register_many`."""
        if isinstance(buffers, _SINGLE) or hasattr(buffers, "shape"):
            raise TypeError(
                f"register_many takes a sequence or a mapping of buffers, not one "
                f"{type(buffers).__name__}; use register()"
            )
        if isinstance(domains, Iterable) and not isinstance(domains, str):
            domains = list(domains)  # it is read once for each memory type
        if not isinstance(buffers, Mapping):
            return self._register_many(tuple(buffers), domains, access, extent)
        names = list(buffers)
        held = self._register_many(tuple(buffers.values()), domains, access, extent)
        held._names = names
        return held

    def query(self, buffer: object) -> MemInfo:
        """See `ucx_md.query`."""
        self._check_open()
        return _inspect.query(buffer)

    def alloc(
        self,
        nbytes: int | str,
        *,
        mem_type: MemoryType | str = "host",
        device: int | None = None,
        alignment: int | str | None = None,
        shared: bool = False,
        domains: Domains | None = None,
        huge_pages: bool | None = None,
        numa_node: int | None = None,
        inherit: bool = True,
        chunk_size: int | str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> "Buffer":
        """See `ucx_md.alloc`."""
        from ucx_md import _alloc

        return _alloc.alloc(
            self,
            nbytes,
            mem_type=mem_type,
            device=device,
            alignment=alignment,
            shared=shared,
            domains=domains,
            huge_pages=huge_pages,
            numa_node=numa_node,
            inherit=inherit,
            chunk_size=chunk_size,
            progress=progress,
        )

    def Pool(self, nbytes: int | str, **options: Any) -> "Pool":
        """See `ucx_md.Pool`."""
        from ucx_md._pool import Pool

        return Pool(nbytes, context=self, **options)

    def copy(self, dst: object, src: object, *, stream: object = None) -> Transfer:
        """See `ucx_md.copy`."""
        self._check_open()
        return _copy.copy(dst, src, stream=stream)

    def copy_blocks(self, dst: object, src: object, **arguments: Any) -> Transfer:
        """See `ucx_md.copy_blocks`."""
        self._check_open()
        return _blocks.copy_blocks(dst, src, **arguments)

    def attach(self, key: bytes, *, device: int | None = None, domains: Domains = ()) -> "Buffer":
        """See `ucx_md.attach`."""
        from ucx_md import _share

        return _share.attach(self, key, device=device, domains=domains)

    def attach_many(self, key: bytes, *, device: int | None = None, domains: Domains = ()) -> Any:
        """See `ucx_md.attach_many`."""
        from ucx_md import _share

        return _share.attach_many(self, key, device=device, domains=domains)

    def share(self, buffer: object, group: object) -> "GroupViews":
        """See `ucx_md.share`."""
        from ucx_md import _share

        return _share.share(self, buffer, group)

    def stats(self) -> Stats:
        """See `ucx_md.stats`."""
        return Stats(*self._stats())

    def regions(self) -> list[RegionInfo]:
        """See `ucx_md.regions`."""
        return [
            RegionInfo(
                domain=domain,
                address=address,
                length=length,
                mem_type=MEMORY_TYPES[type_code],
                access=Access(access),
                holders=holders,
            )
            for domain, address, length, type_code, access, holders in self._regions()
        ]

    def flush(self) -> None:
        """See `ucx_md.flush`."""
        self._flush()
        _flush_mappings()

    def close(self) -> None:
        """Refuse new calls and release idle regions. What is open stays pinned until closed."""
        self._close()
        _flush_mappings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _flush_mappings() -> None:
    if (flush := getattr(sys.modules.get("ucx_md._share"), "flush", None)) is not None:
        flush()


made: dict[str, Context] = {}


def default() -> Context:
    return made.get("default") or made.setdefault("default", Context())


def register_raw(span: Span, domain: MemoryDomain, access: Access | None) -> Registration:
    """Pin for UCT's calls: a region of its own, unless the domain is exclusive, and never idle."""
    context = made.get("raw") or made.setdefault(
        "raw", Context(domains=(), cache=False, max_regions=0, max_bytes=0)
    )
    return context._register_private(span, domain, access, "exact")
