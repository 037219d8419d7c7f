"""Pickles name public classes by their public module, and those of version 0.1.0 still load."""

import pickle
from pathlib import Path

import pytest

import ucx_md as U
from support import command
from support.processes import in_subprocess

# Version 0.1.0 wrote this from `values()` and from the list of everything in its `__all__`.
RELEASED = Path(__file__).with_name("version_0_1_0.pickle")


def values():
    attr = U.MdAttr(flags=U.MdFlag.REG | U.MdFlag.ALLOC, reg_mem_types={"host"}, reg_alignment=64)
    place = {"address": 4096, "length": 8, "mem_type": U.MemoryType.CUDA}
    return [
        U.Stats(1, 2, 3, 4, 5, 6),
        U.PoolStats(1, 2, 3, 4, 5, 6),
        U.Span(4096, 8, mem_type="cuda", device=1),
        U.Region(4096, 8, "handle"),
        U.DomainInfo("mine", True, None, attr),
        U.MemInfo(**place, device=0, base_address=4096, alloc_length=16),
        U.RegionInfo(**place, domain="ib", access=U.Access.READ | U.Access.WRITE, holders=2),
        U.OutOfMemoryError("full", requested=3, available=1, total=2, limit="gpu"),
        U.DriverError("failed", code=700),
        U.StaleError("gone"),
    ]


def contents(value):
    return (type(value), value.args, vars(value)) if isinstance(value, Exception) else value


def load_the_released_pickle():
    loaded, names = pickle.loads(RELEASED.read_bytes())
    assert list(map(contents, loaded)) == list(map(contents, values()))
    assert len(names) > 40 and all(each is getattr(U, each.__name__) for each in names)


def test_pickles_of_the_last_release_load():
    in_subprocess(load_the_released_pickle)


def test_such_a_pickle_loads_before_the_package_is_imported():
    program = f"import pickle; print(pickle.load(open({str(RELEASED)!r}, 'rb'))[0][0].misses)"
    assert command.python(program).stdout == "2\n"


@pytest.mark.parametrize(
    ("name", "call", "printed"),
    [
        ("_copy\ncopy", "(bytearray(2), b'ab').nbytes", "2"),
        ("_calls\nregister", "(b'a').valid", "True"),
    ],
)
def test_a_pickled_function_works_before_any_other_use_of_the_package(name, call, printed):
    pickled = f"cucx_md.{name}\n.".encode()
    program = f"import pickle; print(pickle.loads({pickled!r}){call})"
    assert command.python(program).stdout == f"{printed}\n"


@pytest.mark.parametrize("name", U.__all__)
def test_a_public_name_belongs_to_the_package(name):
    assert getattr(U, name).__module__ == "ucx_md"


def test_new_pickles_name_no_private_module():
    assert b"ucx_md._" not in pickle.dumps(values())
