"""The half of a Context that the layers above the cache need: default domains and registering."""

import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from ucx_md._base import options
from ucx_md._base.errors import InvalidParamError
from ucx_md._base.types import MEMORY_TYPES, Access, MemoryType, RegionInfo, Span, Stats
from ucx_md._cache import forks
from ucx_md._cache.registration import Registration, RegistrationSet
from ucx_md._domains import selection, variables
from ucx_md._domains.selection import Domains
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core
from ucx_md._views import trees

Extent: TypeAlias = Literal["auto", "owner", "exact"]

_MAX_REGIONS = 8192
_MAX_BYTES = 16 << 30
_SINGLE = (str, bytes, bytearray, mmap.mmap, Span)


class ContextBase(core.Context):
    """A registration cache and its default domains. The public `Context` adds the other calls."""

    _register: Callable[..., Registration]
    _register_many: Callable[..., RegistrationSet]

    def __init__(
        self,
        *,
        domains: Domains | None = None,
        cache: bool | str | None = None,
        max_regions: int | str | None = None,
        max_bytes: int | str | None = None,
    ) -> None:
        variables.warn_of_misspelt_variables()
        self._domains = options.resolve("domains", domains, selection.parse, None)
        cache_enabled = options.resolve("cache", cache, options.parse_bool, True)
        limits = (
            options.resolve("max_regions", max_regions, options.parse_count, _MAX_REGIONS),
            options.resolve("max_bytes", max_bytes, options.parse_size, _MAX_BYTES),
        )
        self._limits = limits if cache_enabled else (0, 0)
        self._set_up(cache_enabled, *limits)

    def _resolve(self, domains: Domains | None, mem_type: MemoryType) -> tuple[MemoryDomain, ...]:
        if domains is not None:
            return selection.parse("domains", domains).open(mem_type)
        # The same list of default domains is used for every memory type, so skip the domains that
        # cannot register this type. If none can, keep them all, so that the error names one.
        listed = (self._domains or selection.Selection()).open(mem_type)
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
        inherit: bool = True,
    ) -> Registration:
        """See `ucx_md.register`."""
        if inherit is True:
            return self._register(buffer, domains, access, extent)
        return forks.register(self._register, inherit, buffer, domains, access, extent)

    def register_many(
        self,
        buffers: Iterable[object] | Mapping[Any, object],
        *,
        domains: Domains | None = None,
        access: Access | None = None,
        extent: Extent = "auto",
        inherit: bool = True,
    ) -> RegistrationSet:
        """See `ucx_md.register_many`."""
        if isinstance(buffers, _SINGLE) or hasattr(buffers, "shape"):
            raise TypeError(
                f"register_many takes a sequence or a mapping of buffers, not one "
                f"{type(buffers).__name__}; use register()"
            )
        if isinstance(domains, Iterable) and not isinstance(domains, str):
            domains = list(domains)  # it is read once for each memory type
        entries, names = trees.split("register_many", buffers)
        try:
            registrations = forks.register(
                self._register_many, inherit, entries, domains, access, extent
            )
        except Exception as error:
            trees.name_entry("register_many", error, names, entries)
            raise
        registrations._names = names
        return registrations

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


# The default context, under the key "default". This is a dictionary because `setdefault` lets
# racing threads agree on one context without a lock.
made: dict[str, ContextBase] = {}


def default() -> ContextBase:
    """Return the context of the module-level calls."""
    return made.get("default") or made.setdefault("default", ContextBase())
