"""The errors and the warning that md/py/cache/acquire.c gives for a registration."""

from typing import NoReturn

from ucx_md._base.errors import InvalidParamError, UnsupportedError
from ucx_md._base.log import warn_of_usage
from ucx_md._base.types import MdFlag
from ucx_md._domains.uct import MemoryDomain
from ucx_md._native.core import View


def attempt(domain: MemoryDomain, view: View) -> str:
    return f"{domain.name} cannot register {view.length} bytes at {view.address:#x}"


def cannot_register(domain: MemoryDomain, view: View) -> NoReturn:
    if domain._md_closed:
        raise InvalidParamError(f"{attempt(domain, view)}: the domain is closed")
    if MdFlag.REG not in domain.attr.flags:
        raise UnsupportedError(f"{attempt(domain, view)}: the domain does not register memory")
    kinds = " or ".join(sorted(domain.attr.reg_mem_types))
    advice = domain.explain(view.mem_type) or "leave out `domains` to get one that can"
    raise UnsupportedError(
        f"{attempt(domain, view)}: the memory is {view.mem_type}, not {kinds}; {advice}"
    )


def base_too_large(domain: MemoryDomain, view: View) -> NoReturn:
    raise InvalidParamError(
        f"{attempt(domain, view)} unasked: they are a small part of an array of "
        f'{view.base_length} bytes. Pass extent="owner" to pin it all, or extent="exact" to pin '
        "only the view (other libraries' copies that start in it and run past its end then fail)"
    )


def too_few_rights(domain: MemoryDomain, view: View) -> NoReturn:
    raise UnsupportedError(
        f"{attempt(domain, view)}: an open registration with fewer rights overlaps them, and "
        "this domain cannot pin a byte twice; close that one first, or ask for fewer rights"
    )


def nested(domain: MemoryDomain, view: View) -> NoReturn:
    raise UnsupportedError(
        f"{attempt(domain, view)}: this thread is in the middle of pinning or unpinning them; "
        "do not register them from a hook, finalizer or signal handler"
    )


def overflows(domain: MemoryDomain, view: View) -> NoReturn:
    raise InvalidParamError(
        f"{attempt(domain, view)}: aligned to {domain.attr.reg_alignment}, they overflow 64 bits"
    )


def copies_file(domain: MemoryDomain) -> None:
    # The text has no address or size, so that a loop over a file's tensors shows it only once.
    warn_of_usage(
        f"registering a private mapping of a file in {domain.name} makes the kernel copy its pages "
        "into anonymous memory, even for Access.READ, and they stay until it is unmapped; pass the "
        "buffer to ucx_md.copy, which needs no registration, or map the file shared and read-only"
    )
