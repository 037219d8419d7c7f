"""The reference has every public name and parameter, and says what the docstrings say."""

import re
import types
from importlib import import_module

import ucx_md
from support import command
from support.paths import ROOT, TESTS

SCRIPT = ROOT / "scripts" / "build-reference"
script = types.ModuleType("build_reference")
script.__file__ = str(SCRIPT)
exec(SCRIPT.read_text(), vars(script))


def entries():
    for module in script.MODULES:
        for name, value in script.exported(module).items():
            yield f"{module}.{name}", value
            if isinstance(value, type):
                for member, each in script.members(value).items():
                    yield f"{module}.{name}.{member}", each


ENTRIES = dict(entries())


def description(value):
    """Return a docstring, or the one that it refers to if that is all it does."""
    text = script.docstring(value)
    other = re.fullmatch(r"See `ucx_md\.(\w+)`\.", text)
    if not other:
        return text
    # The other call's parameters are what `**arguments` stands for.
    return script.docstring(getattr(ucx_md, other[1])) + " `arguments`"


def test_every_parameter_of_every_public_callable_is_described():
    missing = []
    for path, value in ENTRIES.items():
        text = description(value)
        # A dataclass without a docstring is given its signature as one.
        if not text or text.startswith(f"{path.rpartition('.')[2]}("):
            missing.append(path)
        for each in script.parameters(value) or ():
            if not re.search(rf"`{each.name}[`(]", text):
                missing.append(f"{path}({each.name})")
    assert missing == [], "name each of these in backquotes in the docstring"


def test_every_listed_name_is_in_the_reference():
    missing = []
    for line in (TESTS / "public_api.txt").read_text().splitlines():
        path = re.match(r"(?:class )?([\w.]+)", line)[1]
        parent, _, name = path.rpartition(".")
        if path in ENTRIES or name.startswith("__") or re.fullmatch(r".*\.[A-Z_]+ = .*", line):
            continue  # the page lists the members of an enum
        # A field is described by its class, and an overridden hook by the class that declares it.
        owners = ENTRIES[parent].__mro__ if parent in ENTRIES else [import_module(parent)]
        declared = any(name in script.members(each) for each in owners[1:])
        if not declared and not any(f"`{name}`" in script.docstring(each) for each in owners):
            missing.append(path)
    assert missing == []


def test_the_page_is_what_the_docstrings_give():
    # A new process has no memory types of other tests' plugins.
    program = f"import runpy; print(runpy.run_path({str(SCRIPT)!r})['page'](), end='')"
    assert command.python(program).stdout == script.PAGE.read_text(), f"run {SCRIPT}"
