"""The code in the README and the tutorial runs, and prints what they show."""

import mmap
import re

import pytest

import ucx_md
from support import command
from support.paths import ROOT

END = "-- end of a step --\n"


def steps(page):
    """Return each Python block of a page, with the block of output that must follow it."""
    text = (ROOT / page).read_text()
    found = re.findall(r"(?s)```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```", text)
    assert found and len(found) == text.count("```python"), "a block does not show its output"
    return found


def check(chosen, **variables):
    """Run the steps in one new interpreter."""
    program = "".join(f"{code}print({END!r}, end='')\n" for code, _ in chosen)
    result = command.python(program, **variables)
    assert result.stderr == ""
    # The pages list the domains of a machine with no adapter and no plugin.
    others = {each.name for each in ucx_md.domains() if each.available} - {"host", "posix"}
    lines = [line for line in result.stdout.splitlines(True) if line.split()[0] not in others]
    assert "".join(lines).split(END)[:-1] == [shown for _, shown in chosen]


four_kib_pages = pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the output shows 4 KiB pages")


@four_kib_pages
def test_the_readmes_first_example_needs_no_gpu():
    check(steps("README.md")[:1], **command.NO_GPU)


def test_the_readmes_second_example_takes_each_path_to_a_gpu():
    _, second = steps("README.md")
    check([second])


@four_kib_pages
def test_the_tutorial():
    check(steps("docs/tutorial.md"), **command.NO_GPU)
