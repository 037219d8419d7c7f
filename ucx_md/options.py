"""Options as people type them, from keywords or `UCXMD_` variables. For plugins too."""

import os
import re
import warnings
from collections.abc import Callable
from typing import TypeVar

from ucx_md._errors import InvalidParamError
from ucx_md._ranges import SIZE_MAX, unsigned

__all__ = ["parse_bool", "parse_count", "parse_size", "resolve"]

T = TypeVar("T")

_PREFIX = "UCXMD_"
# The package's own variables. A plugin's are UCXMD_<DOMAIN>_<OPTION>.
_VARIABLES = (
    "UCXMD_CACHE",
    "UCXMD_COPY_THREADS",
    "UCXMD_DOMAINS",
    "UCXMD_HUGE_PAGES",
    "UCXMD_MAX_BYTES",
    "UCXMD_MAX_REGIONS",
    "UCXMD_SOCKET_DIR",
    "UCXMD_WATCHER",
)
_TRUE = ("1", "y", "yes", "true", "on")
_FALSE = ("0", "n", "no", "false", "off")
_UNLIMITED = ("inf", "unlimited")
_SIZE = r"(?a)(\d{1,30})(?:\.(\d{1,30}))?\s*(?:([kmgtp])(?:i?b|i)?|b?)"


def parse_bool(name: str, value: object) -> bool:
    """Accept a bool, or yes/no, true/false, on/off and 1/0 in any case."""
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise InvalidParamError(f"{name}={value!r}: use yes or no (or true/false, on/off, 1/0)")
    return word in _TRUE


def parse_size(name: str, value: object) -> int:
    """Accept bytes as an integer or as text: "512M", "1.5 GiB", "64kb". Units are binary."""
    if not isinstance(value, str):
        return unsigned(name, value)
    text = value.strip().lower()
    if text in _UNLIMITED:
        return SIZE_MAX
    match = re.fullmatch(_SIZE, text)
    if match is None or (match[2] and not match[3]):
        raise InvalidParamError(
            f"{name}={value!r}: use a whole number of bytes, or a size such as 512M or 1.5 GiB"
        )
    whole, fraction, unit = match[1], match[2] or "", match[3] or " "
    scaled = int(whole + fraction) << 10 * " kmgtp".index(unit)
    size: int = -(-scaled // 10 ** len(fraction))
    if size > SIZE_MAX:
        raise InvalidParamError(f"{name}={value!r}: a size must be under 2**64 bytes")
    return size


def parse_count(name: str, value: object) -> int:
    """Accept a whole number, or "inf"."""
    if not isinstance(value, str):
        return unsigned(name, value)
    text = value.strip().lower()
    if text in _UNLIMITED:
        return SIZE_MAX
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise InvalidParamError(f"{name}={value!r}: use a whole number, or inf")
    return int(text)


def resolve(
    name: str,
    value: object,
    parse: Callable[[str, object], T],
    default: T,
    *,
    domain: str | None = None,
) -> T:
    """Return a keyword's value, or if that is None its variable's, or else the default.

    The variable is `UCXMD_<NAME>`, or `UCXMD_<DOMAIN>_<NAME>`. An empty one counts as unset.
    """
    if value is not None:
        return parse(name, value)
    variable = _PREFIX + (f"{domain}_{name}" if domain else name).upper()
    text = os.environ.get(variable, "").strip()
    return parse(variable, text) if text else default


def misspelt_variables() -> list[str]:
    """Describe each variable that looks like ours, but that no part or plugin reads."""
    unknown = [
        name
        for name, value in os.environ.items()
        if name.upper().startswith((_PREFIX, "UCX_MD_"))
        and name not in _VARIABLES
        and value.strip()
    ]
    if not unknown:
        return []
    import difflib

    from ucx_md import _discovery

    known = [*_VARIABLES]
    for domain, option in _discovery.plugin_options():
        known.append(f"{_PREFIX}{domain}_{option}".upper())
    messages = []
    for name in sorted(set(unknown) - set(known)):
        close = difflib.get_close_matches(name.upper(), known, 1)
        guess = f" (did you mean {close[0]}?)" if close else ""
        messages.append(
            f"{name}={os.environ[name]!r} is not an option{guess}; accepted: {', '.join(known)}"
        )
    return messages


def warn_of_misspelt_variables() -> None:
    for message in misspelt_variables():
        warnings.warn(message, RuntimeWarning, stacklevel=1)
