"""What is public must keep working for good, so any change to it shows in `public_api.txt`.

After adding to it on purpose: .venv/bin/python tests/test_public_api.py
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

LISTING = Path(__file__).with_name("public_api.txt")
MODULES = (
    "ucx_md",
    "ucx_md.cuda",
    "ucx_md.experimental",
    "ucx_md.limits",
    "ucx_md.options",
    "ucx_md.peers",
    "ucx_md.testing",
    "pygdrcopy",
    *(
        f"ucx_md_{domain}"
        for domain in (
            "cuda_copy",
            "cuda_ipc",
            "gdr_copy",
            "host",
            "ib",
            "mooncake",
            "nixl",
            "posix",
        )
    ),
)
PROTOCOLS = ("__cuda_array_interface__", "__enter__", "__getitem__", "__len__")


def signature(function) -> str:
    """Give names, kinds and defaults. How annotations print depends on Python's version."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return "(...)"
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith(("ucx_md", "pygdrcopy"))


def describe_class(path: str, cls: type, public: set[type]):
    bases = [each for each in cls.__mro__[1:-1] if each in public or not is_ours(each)]
    nearest = [each for each in bases if not any(each in other.__mro__[1:] for other in bases)]
    yield f"class {path}({', '.join(each.__name__ for each in nearest)})"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{name} = {each.value!r}" for name, each in cls.__members__.items())
        return
    members = {}
    for owner in reversed(cls.__mro__[:-1]):
        if owner not in bases and not any(issubclass(base, owner) for base in bases):
            members |= dict.fromkeys(inspect.get_annotations(owner)) | vars(owner)
    if dataclasses.is_dataclass(cls):
        members |= dict.fromkeys(each.name for each in dataclasses.fields(cls))
    for name, member in sorted(members.items()):
        if name in PROTOCOLS:
            yield f"{path}.{name}"
        if name.startswith(("_", "test_")) and name not in ("__init__", "__dlpack__"):
            continue
        if callable(member) or isinstance(member, classmethod):
            yield f"{path}.{name}{signature(getattr(cls, name))}"
        else:
            yield f"{path}.{name}" + (f" = {member!r}" if isinstance(member, str) else "")


def listing() -> list[str]:
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
    }
    classes = {each for each in exported.values() if isinstance(each, type)}
    lines = []
    for path, value in exported.items():
        if isinstance(value, type):
            lines += describe_class(path, value, classes)
        else:
            lines.append(path + (signature(value) if callable(value) else ""))
    return lines


def test_public_names_and_signatures_are_the_listed_ones():
    assert listing() == LISTING.read_text().splitlines(), __doc__


def test_every_public_module_is_listed():
    root = LISTING.parent.parent
    found = {f"ucx_md.{path.stem}" for path in root.glob("ucx_md/[!_]*.py")}
    found |= {f"ucx_md.{path.parent.name}" for path in root.glob("ucx_md/[!_]*/__init__.py")}
    found |= {path.parent.name for path in root.glob("transports/*/__init__.py")}
    assert found | {"ucx_md"} == set(MODULES)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in listing()))
