"""Options as people type them, from keywords or `UCXMD_` variables."""

import math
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
# Digits may be grouped, by underscores or in threes by commas.
_NUMBER = (
    r"(?a)(?P<whole>[1-9]\d{0,2}(?:,\d{3}){1,9}(?=\s*b?$)|\d(?:_?\d){0,29})"
    r"(?:\.(?P<fraction>\d{1,30}))?(?:e(?P<exponent>[+-]?\d{1,2}))?"
)
_UNIT = r"\s*(?:(?P<unit>[kmgtp])(?:i?b|i)?|b?)"


def unquote(text: str) -> str:
    """Strip white space, and the pair of quotes that an env file may leave around a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def parse_bool(name: str, value: object) -> bool:
    """Read `value`: a bool, or yes/no, true/false, on/off or 1/0. An error calls it `name`."""
    word = unquote(str(value)).lower()
    if word not in _TRUE + _FALSE:
        raise InvalidParamError(f"{name}={value!r}: use yes or no (or true/false, on/off, 1/0)")
    return word in _TRUE


def parse_size(name: str, value: object) -> int:
    """Read `value`: bytes, or text such as "512M" in binary units. An error calls it `name`."""
    advice = "use a whole number of bytes, or a size such as 512M or 1.5 GiB"
    return _parse_number(name, value, _NUMBER + _UNIT, "a size must be under 2**64 bytes", advice)


def parse_count(name: str, value: object) -> int:
    """Read `value`: a whole number, such as "10,000", or "inf". An error calls it `name`."""
    advice = "use a whole number, or inf"
    return _parse_number(name, value, _NUMBER, "a count must be under 2**64", advice)


def _parse_number(name: str, value: object, pattern: str, limit: str, advice: str) -> int:
    if isinstance(value, float) and (value.is_integer() or value == math.inf):
        return SIZE_MAX if value == math.inf else unsigned(name, int(value))
    if not isinstance(value, str):
        return unsigned(name, value)
    text = unquote(value).lower()
    if text in _UNLIMITED:
        return SIZE_MAX
    match = re.fullmatch(pattern, text)
    if match is None:
        raise InvalidParamError(f"{name}={value!r}: {advice}")
    fraction, unit = match["fraction"] or "", match.groupdict().get("unit")
    digits = int(match["whole"].replace(",", "") + fraction) << 10 * " kmgtp".index(unit or " ")
    exponent = int(match["exponent"] or 0) - len(fraction)
    number, rest = divmod(digits * 10 ** max(exponent, 0), 10 ** max(-exponent, 0))
    # A size with a unit is rounded up. "1.000" is refused, because some write a thousand so.
    if not unit and (rest or (len(fraction) == 3 and not match["exponent"])):
        raise InvalidParamError(f"{name}={value!r}: {advice}")
    if number + bool(rest) > SIZE_MAX:
        raise InvalidParamError(f"{name}={value!r}: {limit}")
    return int(number) + bool(rest)


def resolve(
    name: str,
    value: object,
    parse: Callable[[str, object], T],
    default: T,
    *,
    domain: str | None = None,
) -> T:
    """Return a keyword's `value`, or if that is None its variable's, or else `default`.

    The variable is `UCXMD_` and `name` in capitals, with `domain` between them if that is given. An
    empty one counts as unset. `parse` reads either: it gets a name for its errors, and the value.
    """
    if value is not None:
        return parse(name, value)
    variable = PREFIX + (f"{domain}_{name}" if domain else name).upper()
    text = unquote(os.environ.get(variable, ""))
    return parse(variable, text) if text else default
