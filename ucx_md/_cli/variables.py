"""Find all the mistakes in `UCXMD_` variables at once. A program meets them one at a time."""

from collections.abc import Iterator

import ucx_md
from ucx_md import options
from ucx_md._base.errors import Error, InvalidParamError
from ucx_md._base.types import MemoryType
from ucx_md._domains import selection, variables


def bad_values() -> Iterator[str]:
    """Describe each of the package's own variables that does not parse."""
    for name, parse in (
        ("cache", options.parse_bool),
        ("copy_threads", options.parse_count),
        ("domains", selection.parse),
        ("huge_pages", options.parse_bool),
        ("max_bytes", options.parse_size),
        ("max_regions", options.parse_count),
        ("watcher", options.parse_bool),
    ):
        try:
            options.resolve(name, None, parse, None)
        except InvalidParamError as error:
            yield str(error)


def _useless_domains(variable: str, text: object) -> str | None:
    try:
        domains = selection.parse(variable, text).open(MemoryType.HOST)
    except InvalidParamError:
        return None  # `bad_values` reports this one
    except Error as error:
        return f"{variable}={text!r}: {error}"
    if any(domain.attr.reg_mem_types for domain in domains):
        return None
    return f"{variable}={text!r} leaves no domain that registers memory"


def mistakes() -> list[str]:
    """Describe every mistake. This opens the domains, which read their own variables."""
    found = [*variables.misspelt_variables(), *bad_values()]
    reasons = (domain.reason or "" for domain in ucx_md.domains())
    found += [reason for reason in reasons if reason.startswith("UCXMD_")]
    if useless := options.resolve("domains", None, _useless_domains, None):
        found.append(useless)
    return list(dict.fromkeys(found))
