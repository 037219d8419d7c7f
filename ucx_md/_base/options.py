"""Options as people type them, from keywords or `UCXMD_` variables."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.ranges import SIZE_MAX, unsigned

T = TypeVar("T")

PREFIX = "UCXMD_"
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
    variable = PREFIX + (f"{domain}_{name}" if domain else name).upper()
    text = os.environ.get(variable, "").strip()
    return parse(variable, text) if text else default
