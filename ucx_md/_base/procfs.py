"""Reading /proc and /sys. A file that is absent or forbidden reads as empty."""

import os
import re

from ucx_md._base.interrupts import reraise_interrupt

ROOT = ""  # the folder that has /proc and /sys


def read(path: str) -> str:
    try:
        with open(ROOT + path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError as error:
        reraise_interrupt(error)
        return ""


def count_lines(path: str) -> int:
    """Count a file's lines in small pieces, which works even when no memory can be mapped."""
    try:
        with open(ROOT + path, "rb") as file:
            return sum(1 for _ in file)
    except OSError as error:
        reraise_interrupt(error)
        return 0


def number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def table(path: str) -> dict[str, int]:
    """Read the lines that have a name and then a number."""
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?[ \t]+(\d+)", read(path))}
