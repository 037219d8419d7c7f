"""Hold docs/ucx.md to what real UCX and this package do. test_real_ucx.py runs these."""

import ctypes
import dataclasses
import mmap
import re

import pytest

import ucx_md
from support import uct
from support.paths import ROOT

MANUAL = (ROOT / "docs" / "ucx.md").read_text()
OUR_FIELDS = {each.name for each in dataclasses.fields(ucx_md.MdAttr)}
UCX_FIELDS = {name for name, _ in uct.ffi.typeof("md_attr").fields} - {"field_mask"}
HEADER = uct.read("include/uct/api/uct.h")
UCX_FLAGS = {
    name: 1 << int(bit)
    for name, bit in re.findall(r"UCT_MD_FLAG_(\w+) *= UCS_BIT\((\d+)\)", HEADER)
    if name != "LAST"
}


def documented(heading):
    """Return the table under a heading, as each row's first cell and a tuple of its others."""
    section = MANUAL.partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    return {row[0].strip(): tuple(cell.strip() for cell in row[1:]) for row in rows[2:]}


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names)) or "None"


@pytest.fixture
def posix():
    with ucx_md.open_domain("posix") as ours:
        yield uct.Domain("posix"), ours


def test_the_fields_and_flags_that_only_one_side_has():
    # The library's debugging information names every field, so none is missing from `md_attr`.
    named = re.findall(r"UCT_MD_ATTR_FIELD_(\w+)", uct.read("lib/libuct.so"))
    assert {name.lower() for name in named} == UCX_FIELDS
    ours = set(ucx_md.MdFlag.__members__)
    assert documented("Names") == {
        "Attributes": (listed(UCX_FIELDS - OUR_FIELDS), listed(OUR_FIELDS - UCX_FIELDS)),
        "Flags of `uct.h`": (listed(UCX_FLAGS.keys() - ours), listed(ours - UCX_FLAGS.keys())),
    }


def test_flags_memory_types_and_statuses_are_ucxs():
    for flag in ucx_md.MdFlag:
        assert flag.value == UCX_FLAGS.get(flag.name, flag.value)
    assert list(ucx_md.MemoryType)[:11] == uct.memory_types()
    errors = ucx_md.Error, *ucx_md.Error.__subclasses__()
    assert {each.status for each in errors} <= set(uct.statuses().values())


def attributes(theirs):
    """Return UCX's values of the fields that both have, in our types, but with named flags."""
    values = {name: getattr(theirs.attr, name) for name in OUR_FIELDS & UCX_FIELDS}
    for name in (each for each in values if each.endswith("_mem_types")):
        types = enumerate(uct.memory_types())
        values[name] = {each for bit, each in types if values[name] >> bit & 1}
    flags = {name for name, bit in UCX_FLAGS.items() if values["flags"] & bit}
    return values | {"flags": flags, "reg_cost": tuple(values["reg_cost"])}


def test_the_defaults_are_ucxs():
    # UCX's `self` sets only the attributes that are left out here.
    theirs, ours = attributes(uct.Domain("self")), ucx_md.MdAttr()
    differing = {name for name, value in theirs.items() if value != getattr(ours, name)}
    assert differing == {"flags", "reg_mem_types", "cache_mem_types", "access_mem_types"}


def test_the_attributes_of_posix(posix):
    theirs = attributes(posix[0])
    ours = dataclasses.asdict(posix[1].attr) | {"flags": {f.name for f in posix[1].attr.flags}}
    # These two depend on the machine, so the manual gives them in words.
    in_words = "max_alloc", "rkey_packed_size"
    table = documented("The attributes of `posix`")
    assert all(table.pop(f"`{name}`") and theirs.pop(name) > 0 for name in in_words)
    assert table == {
        f"`{name}`": (listed(value), listed(ours[name]))
        for name, value in theirs.items()
        if value != ours[name]
    }


def outcomes(posix, registers):
    """Make the same calls on UCX's domains or on ours, and say how each ended."""

    def status(function, *arguments, **keywords):
        try:
            function(*arguments, **keywords)
        except (ucx_md.Error, uct.StatusError) as error:
            return f"`{error.status}`"
        return "Succeeds"

    memory = posix.mem_alloc(100)
    address, key = memory.address, posix.mkey_pack(memory)
    first, second = posix.rkey_unpack(key), posix.rkey_unpack(key)
    ctypes.memmove(address + 10, b"shared", 6)
    assert ctypes.string_at(posix.rkey_ptr(first, address + 10), 6) == b"shared"
    assert memory.length == mmap.PAGESIZE
    unused = posix.mem_alloc(100)
    freed_key = posix.mkey_pack(unused)
    posix.mem_free(unused)
    return {
        "`posix`: allocating 0 bytes": status(posix.mem_alloc, 0),
        "`posix`: allocating CUDA memory": status(posix.mem_alloc, 100, mem_type="cuda"),
        "`posix`: `mem_reg`": status(posix.mem_reg, address, 100),
        "`posix`: one key, unpacked twice": "Unequal"
        if posix.rkey_compare(first, second)
        else "Equal",
        "`posix`: `rkey_ptr` out of range": status(posix.rkey_ptr, first, address + (1 << 30)),
        "`posix`: unpacking after the free": status(posix.rkey_unpack, freed_key),
        "`mem_reg` of 0 bytes": status(registers.mem_reg, address, 0),
        "`mem_reg` of address 0": status(registers.mem_reg, 0, mmap.PAGESIZE),
        "Allocating in a domain that cannot": status(registers.mem_alloc, 100),
    }


def test_the_calls_that_end_differently(posix):
    theirs = outcomes(posix[0], uct.Domain("self"))
    with ucx_md.open_domain("host") as host:
        ours = outcomes(posix[1], host)
    differing = {case: (theirs[case], ours[case]) for case in ours if theirs[case] != ours[case]}
    assert documented("Calls") == differing
