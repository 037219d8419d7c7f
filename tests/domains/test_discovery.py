"""Finding plugins: one that is broken, or takes another's name, harms no other."""

import sys
import tomllib

import pytest

import ucx_md
from support import command
from support.fake_domain import Fake
from support.pages import Pages
from support.paths import ROOT
from support.plugins import install
from support.processes import in_subprocess
from ucx_md._domains import discovery

GOOD = """
import ucx_md

class Plugin(ucx_md.MemoryDomain):
    def describe(self):
        return ucx_md.MdAttr(reg_alignment=64)
"""


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before, packages = set(discovery.opened()), []

    def add(source, *entry_points):
        packages.append(package := f"plugin{len(packages)}")
        install(tmp_path, package, source, *(each.format(package) for each in entry_points))

    yield add
    for name in set(discovery.opened()) - before:
        if name.startswith("mine"):
            discovery.opened().pop(name).close()
    for package in packages:
        sys.modules.pop(package, None)
    monkeypatch.undo()
    ucx_md.domains()


def listed():
    return {each.name: each for each in ucx_md.domains()}


def test_every_built_in_domain_has_attributes_or_a_reason():
    found = listed()
    families = {name.partition(":")[0] for name in found}
    assert families >= {"host", "cuda_copy", "cuda_ipc", "gdr_copy", "posix", "ib", "nixl"}
    for each in found.values():
        assert (each.attr is not None) == each.available == (not each.reason)


def test_a_plugin_is_found_and_named_by_its_entry_point(add):
    add(GOOD, "mine = {}:Plugin")
    assert listed()["mine"].attr.reg_alignment == 64
    assert ucx_md.open_domain("mine").name == "mine"
    assert ucx_md.open_domain("mine") is not ucx_md.open_domain("mine")


BROKEN = {
    "import": ("import no_such_module", "no_such_module"),
    "syntax": ("def", "SyntaxError"),
    "exit": ("raise SystemExit(3)", "SystemExit"),
    "missing": ("", "Plugin"),
    "no class": ("Plugin = 7", "no subclass"),
    "no hardware": (GOOD + "    def __init__(self): raise ucx_md.NoDeviceError('no card')", "card"),
    "init": (GOOD + "    def __init__(self): 1 / 0", "ZeroDivisionError"),
    "describe": (GOOD + "    def describe(self): return {}", "MdAttr"),
    "alignment": (GOOD.replace("64", "0"), "reg_alignment"),
    "instances": (GOOD + "    instances = None", "TypeError"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_listed_with_its_reason(add, source, reason):
    add(source, "mine = {}:Plugin")
    found = listed()
    assert not found["mine"].available and reason in found["mine"].reason
    assert found["host"].available


@pytest.mark.parametrize("line", ["mine = not a module!", "no equals sign"])
def test_damaged_metadata_hides_no_other_plugin(add, line):
    add(GOOD, line)
    add(GOOD, "mine_too = {}:Plugin")
    found = listed()
    assert found["host"].available and found["mine_too"].available
    assert "mine" not in found or not found["mine"].available


def test_a_name_that_is_taken_is_listed_as_ignored(add):
    add(GOOD, "host = {}:Plugin", "mine = {}:Plugin")
    add(GOOD, "mine = {}:Plugin")
    found = listed()
    assert type(ucx_md.open_domain("host")).__name__ == "HostDomain"
    assert "already has the name host" in found["host (plugin0)"].reason
    assert [found[name].available for name in found if name.startswith("mine")] == [True, False]


def test_a_subclass_of_a_built_in_does_not_take_its_place(add):
    source = "from ucx_md_host import HostDomain\nclass Plugin(HostDomain): pass"
    add(source, "mine = {}:Plugin")
    with ucx_md.register(bytearray(8), domains=["mine", "host"]) as held:
        assert held.domains == ("mine", "host")


def test_devices_are_listed_and_opened_by_name(add):
    source = GOOD + (
        "    instances = classmethod(lambda cls: ['a', 'b'])\n"
        "    def __init__(self, *, device='a'): self.device = device\n"
    )
    add(source, "mine = {}:Plugin")
    assert [name for name in listed() if name.startswith("mine")] == ["mine:a", "mine:b"]
    assert [discovery.shared(f"mine:{device}").device for device in "ab"] == ["a", "b"]
    assert ucx_md.open_domain("mine:b").name == "mine:b"


def test_a_detector_that_raises_harms_no_other_memory(caplog):
    class Detector(Fake):
        def identify(self, address, length):
            raise RuntimeError

    pages = Pages(1)
    with Detector(detect_mem_types=["rocm"]) as detector:
        assert detector.attr.detect_mem_types
        assert ucx_md.query(ucx_md.Span(pages.address, 8)).mem_type == "host"
    assert "failed to identify" in caplog.text


def test_unknown_names_and_options_list_the_accepted_ones():
    with pytest.raises(ucx_md.InvalidParamError, match=r"accepted: .*cuda_copy"):
        ucx_md.open_domain("cuda")
    with pytest.raises(ucx_md.InvalidParamError, match="accepted: keep_idle"):
        ucx_md.open_domain("host", keep=True)


def test_ucx_spelling_is_accepted():
    assert ucx_md.open_domain("cuda_cpy").name == "cuda_copy"


def register_without_a_gpu():
    with ucx_md.register(bytearray(8)) as held:
        assert held.domains == ("host",)
    with pytest.raises(ucx_md.NoDeviceError, match="cuda_copy domain is unavailable"):
        ucx_md.register(bytearray(8), domains="cuda_copy")
    with pytest.raises(ucx_md.UnsupportedError, match="no default domain"):
        ucx_md.register(bytearray(8), domains="^host")


def test_the_default_without_a_gpu_is_host():
    in_subprocess(register_without_a_gpu, CUDA_VISIBLE_DEVICES="")


def allocate_shared_memory():
    with ucx_md.alloc(4096, shared=True, domains=()):
        assert "cuda.bindings.driver" not in sys.modules


def test_looking_for_shared_host_memory_does_not_start_cuda():
    in_subprocess(allocate_shared_memory)


def test_the_table_of_built_in_domains_agrees_with_their_entry_points():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    table = {name: f"ucx_md_{name}:{plugin}" for name, plugin in discovery._BUILT_IN.items()}
    assert table == declared[discovery.GROUP]


def test_a_first_share_reads_no_metadata_and_loads_no_other_plugin():
    program = """
import sys, ucx_md
buffer = ucx_md.alloc(8, mem_type="cuda", domains=())
before = set(sys.modules)
ucx_md.attach(buffer.export())
loaded = {name.partition(".")[0] for name in set(sys.modules) - before if "ucx_md_" in name}
print(*loaded, ucx_md._domains.discovery.entry_points.cache_info().misses)
"""
    assert command.python(program).stdout == "ucx_md_cuda_ipc 0\n"
