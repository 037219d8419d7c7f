"""Finding the plugins and opening them."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ucx_md._base import limits, loading
from ucx_md._base.errors import (
    BrokenPluginError,
    Error,
    InvalidParamError,
    NoDeviceError,
    OutOfMemoryError,
)
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.per_process import PerProcess
from ucx_md._base.types import DomainInfo, MdAttr
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native import core

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "ucx_md.domains"
_UCX_SPELLINGS = {"cuda_cpy": "cuda_copy"}
# The classes of the built-in domains, each in the package `ucx_md_<name>`. They have entry points
# like any plugin, but are loaded without those: reading every installed package's metadata takes
# longer than a program's first registration or share.
_BUILT_IN = {
    "host": "HostDomain",
    "cuda_copy": "CudaCopyDomain",
    "cuda_ipc": "CudaIpcDomain",
    "gdr_copy": "GdrCopyDomain",
    "posix": "PosixDomain",
    "ib": "IbDomain",
    "nixl": "NixlDomain",
    "mooncake": "MooncakeDomain",
}

opened: PerProcess[dict[str, MemoryDomain]] = PerProcess(dict)
"""The shared instance of each domain, by name. C reads this dictionary on a cache hit."""


def canonical(name: str) -> str:
    """Return a domain's name as it is declared, whatever its case. A device's name is kept."""
    name = name.strip()
    if name in _BUILT_IN or name in opened():
        return name
    family, colon, device = name.partition(":")
    if family not in _BUILT_IN and family not in entry_points():
        spellings = _UCX_SPELLINGS | {_folded(each): each for each in entry_points()}
        family = spellings.get(_folded(family), family)
    return family + colon + device


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")


def _module(entry: "EntryPoint") -> str:
    return entry.value.partition(":")[0].strip()  # `entry.module` raises if it is malformed


@functools.cache
def entry_points() -> dict[str, list["EntryPoint"]]:
    """Return the entry points that claim each name. The first is used, and a built-in is first."""
    # importlib ignores a folder that it cannot open, and remembers it as empty.
    limits.require_descriptors("finding the memory domains", 2)
    declared: dict[tuple[str, str], EntryPoint] = {}
    for distribution in loading.import_module("importlib.metadata").distributions():
        # Read each distribution separately. With `importlib.metadata.entry_points()`, one package's
        # damaged metadata would hide every plugin.
        try:
            for entry in distribution.entry_points.select(group=GROUP):
                declared.setdefault((entry.name, entry.value), entry)
        except Exception as error:
            _reraise_passing(error, "finding the memory domains")
    found: dict[str, list[EntryPoint]] = {name: [] for name in _BUILT_IN}
    for entry in sorted(declared.values(), key=lambda each: _module(each) != f"ucx_md_{each.name}"):
        found.setdefault(entry.name, []).append(entry)
    return {name: entries for name, entries in found.items() if entries}


def explain_error(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _reraise_passing(error: BaseException, operation: str) -> None:
    """Raise if a plugin's failure is no fault of the plugin, so that no other takes its place."""
    reraise_interrupt(error)
    limits.require_descriptors(operation, 1)


def check_name(name: str) -> None:
    if name in _BUILT_IN:
        return
    if name not in entry_points():
        entry_points.cache_clear()  # it may have been installed since
    if name not in entry_points():
        raise InvalidParamError(
            f"there is no memory domain named {name!r}; accepted: {', '.join(entry_points())}"
        )


def _load(name: str) -> type[MemoryDomain]:
    check_name(name)
    load: Callable[[], object]
    if name in _BUILT_IN:
        if f"ucx_md_{name}" not in sys.modules:
            limits.require_descriptors(f"loading the {name} plugin", 2)  # as in `entry_points`
        value = f"ucx_md_{name}:{_BUILT_IN[name]}"
        load = functools.partial(_import_built_in, name)
    else:
        entry = entry_points()[name][0]
        value, load = entry.value, entry.load
    try:
        plugin = loading.load(load)
    except (Exception, SystemExit) as error:
        _reraise_passing(error, f"loading the {name} plugin")
        raise BrokenPluginError(
            f"the plugin {value} does not load: {explain_error(error)}"
        ) from error
    if not (isinstance(plugin, type) and issubclass(plugin, MemoryDomain)):
        raise BrokenPluginError(f"the plugin {value} is no subclass of ucx_md.MemoryDomain")
    return plugin


def _import_built_in(name: str) -> object:
    return getattr(__import__(f"ucx_md_{name}"), _BUILT_IN[name])


def plugins() -> Iterator[tuple[str, type[MemoryDomain]]]:
    for name in entry_points():
        try:
            yield name, _load(name)
        except NoDeviceError:
            continue


def _options_of(plugin: type[MemoryDomain]) -> dict[str, inspect.Parameter] | None:
    """Return a plugin's options, or None if it accepts arbitrary keywords."""
    if plugin.__init__ is object.__init__:
        return {}
    parameters = list(inspect.signature(plugin.__init__).parameters.values())[1:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {each.name: each for each in parameters}


def plugin_options() -> list[tuple[str, str]]:
    """List each domain and option that a variable can set: those typed `str`, or not typed."""
    return [
        (name, each.name)
        for name, plugin in plugins()
        for each in (_options_of(plugin) or {}).values()
        if each.annotation is each.empty or re.search(r"\bstr\b", str(each.annotation))
    ]


def open_domain(name: str, **options: object) -> MemoryDomain:
    """Open a new instance of a domain, or raise `NoDeviceError` with the reason.

    `name` is as `domains()` lists it; "ib:mlx5_0" names a device. `options` are the arguments of
    the domain's class. A name in `domains=`, by contrast, means one instance that the process
    shares.
    """
    if not isinstance(name, str):
        raise InvalidParamError(f"a domain's name is a string, not {name!r}")
    family, _, device = canonical(name).partition(":")
    plugin = _load(family)
    if device:
        options["device"] = device
    accepted = _options_of(plugin) if options else None
    if accepted is not None and (unknown := options.keys() - accepted.keys()):
        raise InvalidParamError(
            f"the {family} domain has no option {min(unknown)!r}; "
            f"accepted: {', '.join(accepted) or 'none'}"
        )
    core.fill_standard_descriptors()
    try:
        domain: MemoryDomain = loading.load(functools.partial(plugin, **options))
        # Name the instance after its entry point and device, unless it named a device itself. A
        # name that is inherited, or the same for every device, would collide with another domain's.
        if not getattr(domain, "name", "").startswith(f"{family}:"):
            domain.name = f"{family}:{device}" if device else family
        _ = domain.attr
    except Error:
        raise
    except (Exception, SystemExit) as error:
        _reraise_passing(error, f"opening the {family} domain")
        raise BrokenPluginError(
            f"the {family} plugin fails to open: {explain_error(error)}"
        ) from error
    return domain


def shared(name: str) -> MemoryDomain:
    """Return the process's instance of a named domain. It is never closed."""
    name, known = canonical(name), opened()
    if name not in known:
        domain = open_domain(name)
        known.setdefault(name, known.setdefault(domain.name, domain))
    return known[name]


def describe(name: str) -> DomainInfo:
    try:
        return DomainInfo(name, True, None, shared(name).attr)
    except Error as error:
        return DomainInfo(name, False, str(error) or type(error).__name__, None)


def _describe_instances(name: str) -> Iterator[DomainInfo]:
    try:
        devices = list(_load(name).instances())
    except (Exception, SystemExit) as error:
        reraise_interrupt(error)
        if isinstance(error, OutOfMemoryError) and error.limit == "descriptors":
            raise
        yield DomainInfo(name, False, explain_error(error), None)
    else:
        yield from map(describe, [f"{name}:{device}" for device in devices] or [name])


def listing() -> Iterator[DomainInfo]:
    """Describe each domain, opening it when its turn comes."""
    for name, entries in entry_points().items():
        yield from _describe_instances(name)
        for entry in entries[1:]:
            reason = f"{entry.value} is ignored: {entries[0].value} already has the name {name}"
            yield DomainInfo(f"{name} ({_module(entry)})", False, reason, None)


def first(
    predicate: Callable[[MdAttr], bool], ahead: tuple[str, ...] = ("host", "posix")
) -> MemoryDomain | None:
    """Return the first available domain that fits, opening none after it.

    The built-in domains in `ahead` are tried first. By default they are those of host memory,
    because opening a CUDA domain starts the driver, after which a forked child cannot use CUDA.
    """

    def names() -> Iterator[str]:
        yield from dict.fromkeys((*ahead, *_BUILT_IN))
        yield from (name for name in entry_points() if name not in _BUILT_IN)

    listed = (info for name in names() for info in _describe_instances(name))
    fitting = (info for info in listed if info.attr is not None and predicate(info.attr))
    return next((shared(info.name) for info in fitting), None)
