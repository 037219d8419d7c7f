"""`each_domain` runs a user's test over the domains that fit, and says why it skips the others."""

import re
import sys

import pytest

import ucx_md
from support import command, plugins
from ucx_md.testing import each_domain

PLUGINS = """
import ucx_md

class Ports(ucx_md.MemoryDomain):
    def __init__(self, device=None):
        if device == "down":
            raise ucx_md.NoDeviceError("the port is down")

    @classmethod
    def instances(cls):
        return ["up", "down"]

    def describe(self):
        return ucx_md.MdAttr(flags=ucx_md.MdFlag.REG, reg_mem_types={"rocm"})

    def explain(self, mem_type):
        return "it has no IOMMU"
"""
TESTS = """
import pytest, ucx_md
from ucx_md.testing import each_domain

used = []

@each_domain(mem_type="host")
def test_registers(domain, tmp_path):
    used.append(domain)
    ucx_md.register(bytearray(8), domains=[domain]).close()

class TestInAClass:
    @pytest.mark.parametrize("size", [8])
    @each_domain(flags=ucx_md.MdFlag.ALLOC, mem_type="host")
    def test_allocates(self, size, domain):
        domain.mem_free(domain.mem_alloc(size))

@each_domain()
def test_fails(domain):
    assert domain.name != "host"

def test_closed():
    assert used and all("closed" in repr(each) for each in used)
"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("each")
    plugins.install(folder, "ports", PLUGINS, "ports = ports:Ports", "broken = no_such_module:X")
    (folder / "test_user.py").write_text(TESTS)
    words = "-m", "pytest", "-v", "--tb=no", "-p", "no:cacheprovider", folder
    options = {"COLUMNS": "500", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **command.NO_GPU}
    return command.run(sys.executable, *words, status=1, **options).stdout


@pytest.mark.parametrize(
    "line",
    [
        r"registers\[host\] PASSED",
        r"registers\[posix\] SKIPPED \(posix does not register host memory\)",
        r"registers\[ports:up\] SKIPPED .*does not register host memory: it has no IOMMU",
        r"registers\[ports:down\] SKIPPED .*unavailable: the port is down",
        r"registers\[nixl\] SKIPPED .*an agent of yours",
        r"registers\[broken\] FAILED",
        r"allocates\[posix-8\] PASSED",
        r"allocates\[host-8\] SKIPPED \(host lacks ALLOC\)",
        r"fails\[host\] FAILED",
        r"fails\[ports:up\] PASSED",
        r"closed PASSED",
    ],
)
def test_each_domain_runs_or_skips_with_the_reason(output, line):
    assert re.search(line, output), output


def test_a_mistake_is_refused_at_once():
    async def coroutine(domain):
        pass

    with pytest.raises(ucx_md.InvalidParamError, match="MdFlag"):
        each_domain(flags="REG")
    with pytest.raises(ucx_md.InvalidParamError, match="no memory type"):
        each_domain(mem_type="gpu")
    for test in (coroutine, lambda other: None):
        with pytest.raises(TypeError, match="parameter named domain"):
            each_domain()(test)
