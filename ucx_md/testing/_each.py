"""Run a user's own test over every domain."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pytest

import ucx_md
from ucx_md import MdFlag, MemoryDomain, MemoryType
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._domains import discovery
from ucx_md.testing._base import open_or_skip, require

_Test = Callable[..., Any]


def each_domain(
    *, flags: MdFlag | None = None, mem_type: MemoryType | str | None = None
) -> Callable[[_Test], _Test]:
    """Run a test once for each installed domain and device, with a new instance as `domain`.

    A domain is skipped, with the reason, if it is unavailable, needs an option in order to open,
    lacks one of `flags`, or does not register `mem_type`. With `MdFlag.ALLOC` among the flags it
    must allocate that type instead, and with `MdFlag.REG` too, do both. A broken plugin fails.

    The instance is closed afterwards. The test may take fixtures and marks, but `domain` is no
    fixture, so a fixture cannot ask for it.
    """
    if flags is not None and not isinstance(flags, MdFlag):
        raise ucx_md.InvalidParamError(f"flags must be an MdFlag, not {flags!r}")
    needed = flags or MdFlag(0)
    wanted = None if mem_type is None else MemoryType(mem_type)

    def decorate(test: _Test) -> _Test:
        signature = inspect.signature(test)
        if "domain" not in signature.parameters or inspect.iscoroutinefunction(test):
            raise TypeError(
                f"each_domain needs an ordinary function with a parameter named domain, "
                f"which {test.__name__}{signature} is not"
            )

        @functools.wraps(test)
        def run(*args: Any, _domain_name: str, **fixtures: Any) -> Any:
            with open_or_skip(ucx_md.open_domain, _domain_name) as domain:
                require(domain, needed)
                if wanted is not None:
                    _require_type(domain, needed, wanted)
                return test(*args, domain=domain, **fixtures)

        # pytest reads the signature to find the fixtures, and must not look for one named domain.
        parameters = [
            each.replace(name="_domain_name") if each.name == "domain" else each
            for each in signature.parameters.values()
        ]
        vars(run)["__signature__"] = signature.replace(parameters=parameters)
        marked: _Test = pytest.mark.parametrize("_domain_name", _names())(run)
        return marked

    return decorate


def _require_type(domain: MemoryDomain, flags: MdFlag, mem_type: MemoryType) -> None:
    allocates = MdFlag.ALLOC in flags
    if allocates and mem_type not in domain.attr.alloc_mem_types:
        pytest.skip(f"{domain.name} does not allocate {mem_type} memory")
    if (MdFlag.REG in flags or not allocates) and mem_type not in domain.attr.reg_mem_types:
        why = domain.explain(mem_type)
        pytest.skip(f"{domain.name} does not register {mem_type} memory{f': {why}' if why else ''}")


def _names() -> list[str]:
    """Name every domain and device. This opens none, so collecting tests starts no driver."""
    plugins, names = dict(discovery.plugins()), []
    for name in discovery.entry_points():
        try:
            devices = plugins[name].instances()
        except Exception as error:
            reraise_interrupt(error)
            devices = ()  # opening the domain by its bare name reports the reason
        names += [f"{name}:{device}" for device in devices] or [name]
    return names
