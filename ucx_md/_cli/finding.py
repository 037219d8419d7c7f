"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A note is an absent feature, a warning a limit or a slow-down, a failure a fault."""

    check: str
    status: Literal["ok", "note", "warn", "fail"]
    detail: str
    advice: str | None = None
