"""The mooncake domain. An engine listens on every address, so the cases with one run apart."""

import re
import sys
from pathlib import Path

import pytest

import ucx_md
from support import command, isolated
from ucx_md_mooncake import MooncakeDomain

IN_A_NAMESPACE = """
import sys
from ucx_md._bench import mooncake
if reason := mooncake.obstacle():
    print("cannot run:", reason)
else:
    import pytest
    sys.exit(pytest.main(sys.argv[1:]))
"""


def test_without_an_engine_it_gives_the_way_to_open_it():
    with pytest.raises(ucx_md.NoDeviceError, match=r'open_domain\("mooncake", engine='):
        MooncakeDomain()
    assert "mooncake" not in sys.modules


def test_what_is_no_engine_is_refused():
    with pytest.raises(ucx_md.InvalidParamError, match=r"engine='prefill'.*TransferEngine"):
        MooncakeDomain(engine="prefill")


def test_with_real_engines(record_property):
    record_property("mooncake", "real engines, over TCP in a network namespace")
    if "mooncake" not in (each.name for each in ucx_md.domains()):
        isolated.missing("mooncake", "the domain's entry point is not installed")
    cases = Path(__file__).with_name("mooncake_cases.py")
    output = command.run(sys.executable, "-c", IN_A_NAMESPACE, *isolated.PYTEST[3:], cases).stdout
    print(output)
    if output.startswith("cannot run:"):
        isolated.missing("mooncake", output.removeprefix("cannot run:").strip())
    assert re.search(r"\b\d+ passed", output)
