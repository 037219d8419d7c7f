"""Turning what a user wrote for `domains` into the domains that register a memory type."""

import re
from collections.abc import Iterable
from typing import TypeAlias

from ucx_md._base.errors import InvalidParamError, NoDeviceError, UnsupportedError
from ucx_md._base.types import CUDA_TYPES, MemoryType
from ucx_md._domains import detection, discovery
from ucx_md._domains.uct import MemoryDomain

Domains: TypeAlias = str | MemoryDomain | Iterable[str | MemoryDomain]


class Selection:
    """The domains in `chosen`, or if that is None the defaults that are not in `excluded`."""

    def __init__(
        self,
        chosen: tuple[str | MemoryDomain, ...] | None = None,
        excluded: frozenset[str] = frozenset(),
    ) -> None:
        self.chosen = chosen
        self.excluded = excluded

    def open(self, mem_type: MemoryType) -> tuple[MemoryDomain, ...]:
        if self.chosen is None:
            return (_default(mem_type, self.excluded),)
        found = [_open(each) for each in self.chosen]
        return tuple({id(each): each for each in found}.values())


def parse(option: str, value: object) -> Selection:
    """Accept names, in one string or in a list, and domain objects. "^name" excludes."""
    items: list[str | MemoryDomain] = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        if isinstance(item, MemoryDomain):
            _ = item.attr  # reading the attributes lists the domain among the detectors
            items.append(item)
        elif isinstance(item, str) and (names := _split(item)):
            # As in UCX, a caret in front of a list negates all of it.
            items += [f"^{n.lstrip('^')}" for n in names] if names[0][0] == "^" else names
        else:
            raise InvalidParamError(
                f"{option}={value!r}: use names such as 'cuda_copy,ib', or MemoryDomain objects"
            )
    excluded = {_name(option, value, i[1:]) for i in items if isinstance(i, str) and i[0] == "^"}
    wanted = [
        _name(option, value, item) if isinstance(item, str) else item
        for item in items
        if not isinstance(item, str) or item[0] != "^"
    ]
    if excluded and not wanted:
        return Selection(None, frozenset(excluded))
    return Selection(tuple(i for i in wanted if not isinstance(i, str) or i not in excluded))


def _split(text: str) -> list[str]:
    """Find the names in a list, each with its caret. Quotes and brackets separate names too."""
    if text in discovery.opened():
        return [text]
    found = re.findall(r"""(?:(\^)[\s^]*)?([^\s,;|^"'\[\]]+)""", text)
    return [caret + name for caret, name in found]


def _name(option: str, value: object, name: str) -> str:
    name = discovery.canonical(name)
    if name not in discovery.opened():
        try:
            discovery.check_name(name.partition(":")[0])
        except InvalidParamError as error:
            raise InvalidParamError(f"{option}={value!r}: {error}") from None
    return name


def _open(domain: str | MemoryDomain) -> MemoryDomain:
    if isinstance(domain, MemoryDomain):
        return domain
    try:
        return discovery.shared(domain)
    except NoDeviceError as error:
        raise NoDeviceError(f"the {domain} domain is unavailable: {error}") from error


def _default(mem_type: MemoryType, excluded: frozenset[str]) -> MemoryDomain:
    if mem_type in CUDA_TYPES and "cuda_copy" not in excluded:
        return _open("cuda_copy")
    if mem_type is MemoryType.HOST:
        if "cuda_copy" not in excluded:
            try:
                return discovery.shared("cuda_copy")
            except NoDeviceError:
                pass
        if "host" not in excluded:
            return _open("host")
    for domain in detection.open_detectors():
        if mem_type in domain.attr.detect_mem_types and domain.name not in excluded:
            return domain
    without = f" without {' and '.join(sorted(excluded))}" if excluded else ""
    raise UnsupportedError(
        f"there is no default domain for {mem_type} memory{without}; "
        "name one in `domains`, or install a plugin that detects this type"
    )
