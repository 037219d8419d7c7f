"""The nixl domain. The real package patches libc, so the cases that load it run apart."""

import importlib.util
from pathlib import Path

import pytest

import ucx_md
from doubles import sim_cuda
from support import command, isolated


def test_without_an_agent_it_is_listed_with_the_way_to_open_it():
    script = """
import sys, ucx_md
(listed,) = (each for each in ucx_md.domains() if each.name == "nixl")
assert not listed.available and 'open_domain("nixl", agent=' in listed.reason, listed
assert not any(name.startswith("nixl") for name in sys.modules)
"""
    command.python(script)


def test_what_is_no_agent_is_refused():
    with pytest.raises(ucx_md.InvalidParamError, match=r"agent='prefill'.*nixl_agent"):
        ucx_md.open_domain("nixl", agent="prefill")


def test_with_real_agents(record_property):
    record_property("nixl", "real agents, over loopback")
    if importlib.util.find_spec("nixl") is None:
        isolated.missing("nixl", "the nixl package is not installed")
    isolated.run_cases(
        Path(__file__).with_name("nixl_cases.py"),
        UCX_NET_DEVICES="lo",
        # UCX cannot drive the simulated GPU.
        UCX_MODULES="^ib,cuda" if sim_cuda.active() else "^ib",
        UCX_TLS="tcp" if sim_cuda.active() else "tcp,cuda_copy",
    )
