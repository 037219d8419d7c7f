"""The ib domain without an RDMA device: its ABI, its double, and Soft-RoCE in a guest."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import doubles
import ucx_md
from doubles import sim_cuda
from support import command, guest, isolated
from support.paths import ROOT

SHIM = ROOT / "md" / "verbs"
SUITES = (
    "tests/transports/ib/guest_cases.py",
    "tests/transports/ib/guest_rcache_cases.py",
    "tests/gtest_port/test_md.py",
)
FIELDS = {
    "context": ("device", "cmd_fd"),
    "pd": ("context", "handle"),
    "mr": ("context", "pd", "addr", "length", "handle", "lkey", "rkey"),
    "device_attr": ("max_mr_size", "phys_port_cnt"),
    "port_attr": ("state",),
}


def compiles(source):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    return subprocess.run(
        [*compiler, "-fsyntax-only", f"-I{SHIM}", "-xc", "-"],
        input=source,
        env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_shim_agrees_with_the_verbs_header():
    from ucx_md_ib._regions import _FLAGS

    source = "#include <infiniband/verbs.h>\n"
    if compiles(source).returncode:
        isolated.missing("guest", "libibverbs-dev is not installed")
    facts = ["(int)MD_IBV_PORT_ACTIVE == (int)IBV_PORT_ACTIVE"]
    facts.append("(int)MD_IBV_ACCESS_RELAXED_ORDERING == (int)IBV_ACCESS_RELAXED_ORDERING")
    for name, fields in FIELDS.items():
        ours, theirs = f"md_ibv_{name}", f"struct ibv_{name}"
        for field in fields:
            facts.append(f"offsetof({ours}, {field}) == offsetof({theirs}, {field})")
            facts.append(f"sizeof (({ours} *)0)->{field} == sizeof (({theirs} *)0)->{field}")
        if name.endswith("_attr"):
            facts.append(f"sizeof({ours}) >= sizeof({theirs})")
    for right, flags in _FLAGS.items():
        local = "" if right is ucx_md.Access.REMOTE_READ else "IBV_ACCESS_LOCAL_WRITE | "
        name = "LOCAL_WRITE" if right is ucx_md.Access.WRITE else right.name
        facts.append(f"{flags} == ({local}IBV_ACCESS_{name})")
    source += '#include "abi.h"\n#include "api.h"\n'
    result = compiles(source + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts))
    assert result.returncode == 0, result.stderr


def test_without_a_device_the_domain_and_the_example_say_so():
    try:
        ucx_md.open_domain("ib").close()
    except ucx_md.NoDeviceError as error:
        reason = str(error)
    else:
        pytest.skip("this machine has an RDMA device")
    assert re.search("RDMA device|libibverbs", reason)
    example = command.run(sys.executable, ROOT / "examples" / "rdma_write.py", status=1)
    assert example.stderr.startswith("This example needs an RDMA device")
    assert reason in example.stderr


def test_on_a_double_of_libibverbs(record_property):
    record_property("ib", "a double of libibverbs")
    sources = [ROOT / "tests" / "doubles" / "verbs.c", *SHIM.glob("*.h")]
    library = doubles.build("libibverbs.so.1", sources, [f"-I{SHIM}"])
    path = ":".join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]))
    isolated.run_cases(Path(__file__).with_name("ib_double_cases.py"), LD_LIBRARY_PATH=path)


@pytest.mark.timeout(1300)
def test_on_soft_roce(record_property):
    record_property("ib", "Soft-RoCE")
    if reason := guest.lacking():
        isolated.missing("guest", reason)
    # Compiling is slow in the guest: its root gets this user's doubles.
    built = sim_cuda.build().parent.parent
    scratch = "/dev/shm"
    script = f'cp -r "$0" {scratch}/ucx-md-doubles-0 && exec "$@"'
    cases = [*SUITES, "-k", "_cases or rxe0"]
    variables = {
        name: os.environ[name]
        for name in ("CC", "PYTHONPATH", "TEST_REQUIRE")
        if name in os.environ
    }
    variables |= {"TEST_CUDA": "sim", "TMPDIR": scratch, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    words = ["sh", "-c", script, built, *isolated.PYTEST, "-p", "pytest_timeout", "-rap", *cases]
    status, output = guest.run(words, cwd=ROOT, variables=variables, timeout=1200)
    print(output)
    assert status == 0, "the cases failed in the guest; see their output"
    for suite in SUITES:
        assert f"PASSED {suite}" in output
