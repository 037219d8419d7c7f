"""Finding the plugins, opening them, and asking those that detect memory."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ucx_md import _faults, cuda, options
from ucx_md._domain import MemoryDomain, detectors
from ucx_md._errors import Error, InvalidParamError, NoDeviceError
from ucx_md._types import DomainInfo, MdAttr, MemInfo, MemoryType

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "ucx_md.domains"
_UCX_SPELLINGS = {"cuda_cpy": "cuda_copy"}
_BUILT_IN = ("host", "cuda_copy", "cuda_ipc", "gdr_copy", "posix", "ib", "nixl")

opened: dict[str, MemoryDomain] = {}
"""The one instance that a name stands for. The hit path reads this."""


def canonical(name: str) -> str:
    name = name.strip()
    return _UCX_SPELLINGS.get(name, name)


def _module(entry: "EntryPoint") -> str:
    return entry.value.partition(":")[0].strip()  # `entry.module` raises if it is malformed


@functools.cache
def _entry_points() -> dict[str, list["EntryPoint"]]:
    """Each name's plugins, of which the first counts. Nothing can displace a built-in."""
    from importlib.metadata import distributions

    declared: dict[tuple[str, str], EntryPoint] = {}
    for distribution in distributions():
        # `entry_points()` would let one package's damaged metadata hide every plugin.
        with contextlib.suppress(Exception):
            for entry in distribution.entry_points.select(group=GROUP):
                declared.setdefault((entry.name, entry.value), entry)
    found: dict[str, list[EntryPoint]] = {name: [] for name in _BUILT_IN}
    for entry in sorted(declared.values(), key=lambda each: _module(each) != f"ucx_md_{each.name}"):
        found.setdefault(entry.name, []).append(entry)
    return {name: entries for name, entries in found.items() if entries}


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def check_name(name: str) -> None:
    if name not in _entry_points():
        _entry_points.cache_clear()  # it may have been installed since
    if name not in _entry_points():
        raise InvalidParamError(
            f"there is no memory domain named {name!r}; accepted: {', '.join(_entry_points())}"
        )


def _load(name: str) -> type[MemoryDomain]:
    check_name(name)
    entry = _entry_points()[name][0]
    try:
        plugin = entry.load()
    except (Exception, SystemExit) as error:
        raise NoDeviceError(f"the plugin {entry.value} does not load: {_reason(error)}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, MemoryDomain)):
        raise NoDeviceError(f"the plugin {entry.value} is no subclass of ucx_md.MemoryDomain")
    return plugin


def _plugins() -> Iterator[tuple[str, type[MemoryDomain]]]:
    for name in _entry_points():
        try:
            yield name, _load(name)
        except NoDeviceError:
            continue


def _options_of(plugin: type[MemoryDomain]) -> dict[str, inspect.Parameter] | None:
    """Return a plugin's options; None if it takes any."""
    if plugin.__init__ is object.__init__:
        return {}
    parameters = list(inspect.signature(plugin.__init__).parameters.values())[1:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {each.name: each for each in parameters}


def plugin_options() -> list[tuple[str, str]]:
    """List the options that a variable can carry: those that are not known to refuse text."""
    return [
        (name, each.name)
        for name, plugin in _plugins()
        for each in (_options_of(plugin) or {}).values()
        if each.annotation is each.empty or re.search(r"\bstr\b", str(each.annotation))
    ]


def open_domain(name: str, **options: object) -> MemoryDomain:
    """Open a new instance of a domain, or raise `NoDeviceError` with the reason.

    "ib:mlx5_0" names a device. The options are the plugin's own.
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
    try:
        domain = plugin(**options)
        # A name that is inherited, or the same for each device, would take another's place.
        if not getattr(domain, "name", "").startswith(f"{family}:"):
            domain.name = f"{family}:{device}" if device else family
        _ = domain.attr
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise NoDeviceError(f"the {family} plugin fails to open: {_reason(error)}") from error
    return domain


def shared(name: str) -> MemoryDomain:
    """Return the process's instance of a named domain. It is never closed."""
    name = canonical(name)
    if name not in opened:
        domain = open_domain(name)
        opened.setdefault(name, opened.setdefault(domain.name, domain))
    return opened[name]


def _describe(name: str) -> DomainInfo:
    try:
        return DomainInfo(name, True, None, shared(name).attr)
    except Error as error:
        return DomainInfo(name, False, str(error) or type(error).__name__, None)


def _listing(ahead: tuple[str, ...] = ()) -> Iterator[DomainInfo]:
    for name, entries in sorted(_entry_points().items(), key=lambda each: each[0] not in ahead):
        try:
            devices = list(_load(name).instances())
        except (Exception, SystemExit) as error:
            yield DomainInfo(name, False, _reason(error), None)
        else:
            yield from map(_describe, [f"{name}:{device}" for device in devices] or [name])
        for entry in entries[1:]:
            reason = f"{entry.value} is ignored: {entries[0].value} already has the name {name}"
            yield DomainInfo(f"{name} ({_module(entry)})", False, reason, None)


def domains() -> list[DomainInfo]:
    """List every installed domain, with its attributes or the reason why it is unavailable."""
    options.warn_of_misspelt_variables()
    _entry_points.cache_clear()
    _open_detectors.cache_clear()
    return list(_listing())


def first(predicate: Callable[[MdAttr], bool]) -> MemoryDomain | None:
    """Return the first available domain that fits, opening none after it."""
    # Opening a CUDA domain starts the driver, after which a forked child cannot use it.
    listed = _listing(ahead=("host", "posix"))
    fitting = (info for info in listed if info.attr is not None and predicate(info.attr))
    return next((shared(info.name) for info in fitting), None)


def _detects_by_itself(plugin: type[MemoryDomain]) -> bool:
    return plugin.identify not in (MemoryDomain.identify, cuda.identify)


@functools.cache
def _open_detectors() -> None:
    for name, plugin in _plugins():
        if _detects_by_itself(plugin):
            _describe(name)


def open_detectors() -> list[MemoryDomain]:
    """List the open domains that detect memory, those made by the user included."""
    _open_detectors()
    alive = (reference() for reference in list(detectors.values()))
    usable = (each for each in alive if each is not None and not each._md_closed)
    return [each for each in usable if _detects_by_itself(type(each))]


def _detect(address: int, length: int) -> tuple[MemoryDomain, MemInfo] | None:
    for domain in open_detectors():
        try:
            if (info := domain.identify(address, length)) is not None:
                return domain, info
        except Exception:
            _faults.log(f"{domain.name} failed to identify the memory at {address:#x}")
    return None


def identify(address: int, length: int) -> MemInfo | None:
    """Describe device memory. CUDA is asked directly, since opening its domain would start it."""
    if (info := cuda.identify(address, length)) is not None:
        return info
    found = _detect(address, length)
    return found[1] if found else None


def buffer_id(
    mem_type: MemoryType, address: int, length: int
) -> tuple[Callable[[int], int | None], int, int, int] | None:
    """Get a plugin's proof for a range: whom to ask, the allocation, and its id."""
    found = _detect(address, length)
    if found is None:
        return None
    domain, info = found
    start, end = info.base_address, info.base_address + info.alloc_length
    if info.mem_type is not mem_type or address < start or end < address + length:
        return None
    number = domain.buffer_id(start)
    return None if number is None else (domain.buffer_id, start, end, number)


def _after_fork() -> None:
    _inherited.extend(opened.values())
    opened.clear()
    detectors.clear()
    _open_detectors.cache_clear()


_inherited: list[MemoryDomain] = []  # never collected: their finalizers belong to the parent
os.register_at_fork(after_in_child=_after_fork)
