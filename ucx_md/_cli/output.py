"""Print text for a terminal or a pipe. Only a terminal gets colour and folded lines."""

import json
import logging
import os
import sys
import textwrap
import warnings
from typing import TextIO

_COLOURS = {"ok": 32, "met": 32, "warn": 33, "MISSED": 33, "FAIL": 31}


def start_logging(level: int) -> None:
    logging.basicConfig(format="ucx-md: %(levelname)s: %(message)s")
    logging.getLogger("ucx_md").setLevel(level)
    # Each command reports misspelt variables itself, once. Python's warning would repeat that, and
    # quote a line of this package's source.
    warnings.filterwarnings("ignore", "UCX_?MD_.* is not an option", RuntimeWarning)


def _columns(stream: TextIO | None) -> int | None:
    if stream is None or not stream.isatty():
        return None
    return os.get_terminal_size(stream.fileno()).columns or 80


def stdout_is_out_of_sight() -> bool:
    """Tell whether stdout goes to a file or a pipe that stderr does not share."""
    try:
        return not os.isatty(1) and not os.path.sameopenfile(1, 2)
    except OSError:
        return False


def line(label: str = "", text: str = "", *, verdict: str = "", file: TextIO | None = None) -> None:
    """Print `text` after `label`, folded under its own start. `verdict` is a word to colour."""
    file = file or sys.stdout
    columns = _columns(file)
    text = " ".join(text.splitlines())
    if columns:
        width = max(columns - len(label), 30)
        folded = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        text = f"\n{' ' * len(label)}".join(folded)
        if verdict in _COLOURS and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb":
            label = label.replace(verdict, f"\x1b[{_COLOURS[verdict]}m{verdict}\x1b[0m", 1)
    print((label + text).rstrip(), file=file, flush=True)


def as_json(report: object) -> None:
    print(json.dumps(report, indent=2))
