"""`ucx-md info` prints every domain's attributes, like `ucx_info -d`."""

import dataclasses
from typing import Any

import ucx_md
from ucx_md import limits
from ucx_md._base.ranges import SIZE_MAX
from ucx_md._base.types import MdAttr, MdFlag, MemoryType
from ucx_md._cache import watcher
from ucx_md._cli import machine, output


def _plain(attr: MdAttr) -> dict[str, Any]:
    def plain(value: object) -> object:
        if isinstance(value, MdFlag):
            return [flag.name for flag in value]
        if isinstance(value, frozenset):
            return [str(mem_type) for mem_type in MemoryType if mem_type in value]
        return value

    return {field.name: plain(getattr(attr, field.name)) for field in dataclasses.fields(attr)}


def _text(name: str, value: Any) -> str:
    if name == "reg_cost":
        cost = f"{value[0] * 1e9:.0f} ns + {value[1] * 1e9:.3g} ns a byte"
        return cost if any(value) else "not stated"
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unlimited" if value == SIZE_MAX else limits.format_size(value)


def run(as_json: bool) -> int:
    domains = ucx_md.domains()
    on, reason = watcher.mode()
    if as_json:
        output.as_json(
            {
                "version": machine.version(),
                "watcher": {"on": on, "reason": reason},
                "domains": [
                    {**dataclasses.asdict(domain), "attr": domain.attr and _plain(domain.attr)}
                    for domain in domains
                ],
            }
        )
        return 0
    output.line(f"ucx_md {machine.version()}")
    mode = "on, so idle host regions can be cached" if on else "off, so no host region is kept idle"
    output.line("Unmap watcher: ", f"{mode}: {reason}")
    for domain in domains:
        output.line()
        output.line(f"Memory domain: {domain.name}")
        if domain.attr is None:
            output.line("  unavailable: ", str(domain.reason))
            continue
        for name, value in _plain(domain.attr).items():
            output.line(f"  {name + ':':<18}", _text(name, value))
    return 0
