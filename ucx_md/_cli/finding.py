"""Define one line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The result of one check.

    A note means that a feature is absent, a warning that something is limited or slow, and a
    failure that something is broken.
    """

    check: str
    status: Literal["ok", "note", "warn", "fail"]
    detail: str
    advice: str | None = None
