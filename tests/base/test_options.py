"""Options as people type them, in keywords and in `UCXMD_` variables."""

import os
import re
import warnings

import numpy as np
import pytest

import ucx_md
from support import command
from support.paths import ROOT
from ucx_md import options
from ucx_md._domains import variables

DOCS = ROOT / "docs" / "options.md"


@pytest.fixture(autouse=True)
def _no_options(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCXMD_")]:
        monkeypatch.delenv(name)
    ucx_md.stats()  # the default Context must not be made from a test's variables


def domains_used(**keywords):
    with ucx_md.Context(**keywords) as context, context.register(np.ones(100)) as registration:
        return list(registration.domains)


def regions_kept(**keywords):
    blocks = [ucx_md.alloc("2M", mem_type="cuda", domains=()) for _ in range(3)]
    with ucx_md.Context(**keywords) as context:
        for block in blocks:
            context.register(block, domains="cuda_copy").close()
        return context.stats().regions


@pytest.mark.parametrize("word", ["yes", "True", "ON", "1", "y", " Yes ", '"yes"', True, 1])
def test_ways_to_say_yes(word, monkeypatch):
    assert options.parse_bool("cache", word) is True
    monkeypatch.setenv("UCXMD_CACHE", str(word))
    assert regions_kept() == 3


@pytest.mark.parametrize("word", ["no", "False", "OFF", "0", "N", "\toff\n", False, 0])
def test_ways_to_say_no(word, monkeypatch):
    assert regions_kept(cache=word) == 0
    monkeypatch.setenv("UCXMD_CACHE", str(word))
    assert regions_kept() == 0


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512M", 512 << 20),
        ("1.5 GiB", 3 << 29),
        ("64kb", 64 << 10),
        (" 2Gi ", 2 << 30),
        ("1T", 1 << 40),
        ("100", 100),
        ("100 B", 100),
        ("0", 0),
        ("0.001k", 2),
        ("1e9", 10**9),
        ("2.5E+3", 2500),
        ("1_000_000", 10**6),
        ("1,048,576", 1 << 20),
        ("'512M'", 512 << 20),
        (1e9, 10**9),
        (float("inf"), 2**64 - 1),
        ("INF", 2**64 - 1),
        (np.int64(7), 7),
    ],
)
def test_sizes(text, size):
    assert options.parse_size("size", text) == size


@pytest.mark.parametrize(
    "text",
    [
        "",
        "M",
        "-1",
        "1.5",
        "1,5G",
        "1,500G",
        "1.000",
        "1e-1",
        "1e30",
        "'1G",
        "1 G B",
        "1X",
        "\uff11",
        "99999P",
        "9" * 5000,
    ],
)
def test_what_is_no_size(text):
    with pytest.raises(ucx_md.InvalidParamError, match=f"^size={re.escape(repr(text))}: "):
        options.parse_size("size", text)


@pytest.mark.parametrize(
    ("variable", "value", "kept"),
    [
        ("UCXMD_MAX_BYTES", "4 MiB", 2),
        ("UCXMD_MAX_BYTES", "unlimited", 3),
        ("UCXMD_MAX_REGIONS", " 1 ", 1),
        ("UCXMD_MAX_REGIONS", "inf", 3),
        ("UCXMD_MAX_REGIONS", '"2e0"', 2),
        ("UCXMD_MAX_REGIONS", '""', 3),
    ],
)
def test_limits_come_from_variables(variable, value, kept, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert regions_kept() == kept


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("host", ["host"]),
        (" host , cuda_copy ", ["host", "cuda_copy"]),
        ("Host", ["host"]),
        ('"HOST;CUDA-Copy"', ["host", "cuda_copy"]),
        ("host cuda_copy", ["host", "cuda_copy"]),
        ("['host', 'CUDA_CPY']", ["host", "cuda_copy"]),
        ("'^Cuda_Copy'", ["host"]),
        ("host,host,", ["host"]),
        ("cuda_cpy", ["cuda_copy"]),
        ("cuda_cpy, cuda_copy", ["cuda_copy"]),
        ("^cuda_copy", ["host"]),
        (" ^cuda_cpy", ["host"]),
        ("^ cuda_copy", ["host"]),
        ("^ib, cuda_copy", ["host"]),
        ("^host", ["cuda_copy"]),
        ("host, cuda_copy, ^cuda_cpy", ["host"]),
    ],
)
def test_lists_of_domains(text, expected, monkeypatch):
    assert domains_used(domains=text) == expected
    with ucx_md.Context() as context, context.register(np.ones(100), domains=text) as registration:
        assert list(registration.domains) == expected
    monkeypatch.setenv("UCXMD_DOMAINS", text)
    assert domains_used() == expected


def test_excluding_every_default_is_an_error(monkeypatch):
    monkeypatch.setenv("UCXMD_DOMAINS", "^cuda_copy,host")
    with pytest.raises(ucx_md.UnsupportedError, match="without cuda_copy and host"):
        domains_used()


def test_open_domain_takes_the_spelling_of_ucx():
    with ucx_md.open_domain("cuda_cpy") as domain:
        assert domain.name == "cuda_copy"


def test_a_keyword_beats_its_variable(monkeypatch):
    monkeypatch.setenv("UCXMD_DOMAINS", "nonesuch")
    monkeypatch.setenv("UCXMD_CACHE", "yes")
    assert domains_used(domains="host") == ["host"]
    assert regions_kept(domains="host", cache=False) == 0


@pytest.mark.parametrize("blank", ["", "  "])
def test_an_empty_variable_is_unset(blank, monkeypatch):
    for name in (*variables.VARIABLES, "UCXMD_HOST_KEEP_IDLE", "UCXMD_MISSPELT"):
        monkeypatch.setenv(name, blank)
    with warnings.catch_warnings(action="error"):
        assert domains_used() == ["cuda_copy"]
        assert regions_kept() == 3
        ucx_md.alloc("2M", domains=()).close()
        ucx_md.open_domain("host").close()


@pytest.mark.parametrize(
    ("variable", "value", "accepted", "use"),
    [
        ("UCXMD_CACHE", "maybe", "yes or no", ucx_md.Context),
        ("UCXMD_MAX_BYTES", "lots", "such as 512M", ucx_md.Context),
        ("UCXMD_MAX_REGIONS", "-1", "a whole number, or inf", ucx_md.Context),
        ("UCXMD_DOMAINS", "host,cuda", "accepted: host, cuda_copy", ucx_md.Context),
        ("UCXMD_DOMAINS", "^cuda", "accepted: host, cuda_copy", ucx_md.Context),
        ("UCXMD_DOMAINS", "host/cuda_copy", "accepted: host, cuda_copy", ucx_md.Context),
        ("UCXMD_DOMAINS", ",", "names such as", ucx_md.Context),
        ("UCXMD_HUGE_PAGES", "2M", "yes or no", lambda: ucx_md.alloc("4M", domains=())),
        ("UCXMD_HOST_KEEP_IDLE", "2", "yes or no", lambda: ucx_md.open_domain("host")),
        ("UCXMD_CUDA_IPC_FABRIC", "2", "yes, no or auto", lambda: ucx_md.open_domain("cuda_ipc")),
    ],
)
def test_a_bad_value_names_the_variable_and_what_is_accepted(
    variable, value, accepted, use, monkeypatch
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ucx_md.InvalidParamError) as raised:
        use()
    assert str(raised.value).startswith(f"{variable}={value!r}: ")
    assert accepted in str(raised.value)


@pytest.mark.parametrize(
    ("variable", "use"),
    [
        ("UCXMD_WATCHER", "ucx_md.register(bytearray(99), domains=host).close()"),
        (
            "UCXMD_COPY_THREADS",
            "ucx_md.copy(ucx_md.alloc('32M', mem_type='cuda'), bytes(32 << 20))",
        ),
    ],
)
def test_a_bad_value_that_is_read_once_a_process(variable, use):
    program = f"import ucx_md; host = ucx_md.open_domain('host', keep_idle=True); {use}"
    result = command.python(program, status=1, **{variable: "many"})
    assert f"InvalidParamError: {variable}='many': use " in result.stderr


@pytest.mark.parametrize(
    ("variable", "guess"),
    [
        ("UCXMD_DOMAIN", "UCXMD_DOMAINS"),
        ("UCXMD_MAXBYTES", "UCXMD_MAX_BYTES"),
        ("UCX_MD_CACHE", "UCXMD_CACHE"),
        ("ucxmd_cache", "UCXMD_CACHE"),
        ("UCXMD_HOST_KEEPIDLE", "UCXMD_HOST_KEEP_IDLE"),
    ],
)
@pytest.mark.parametrize("use", [ucx_md.Context, ucx_md.domains])
def test_a_misspelt_variable_gets_a_warning_with_a_guess(variable, guess, use, monkeypatch):
    monkeypatch.setenv(variable, "1")
    pattern = rf"^{variable}='1' is not an option \(did you mean {guess}\?\); accepted: UCXMD_CACHE"
    with pytest.warns(RuntimeWarning, match=pattern):
        use()


def test_the_first_call_of_a_program_warns_once():
    program = "import ucx_md; ucx_md.domains(); ucx_md.register(bytearray(9)); ucx_md.Context()"
    result = command.python(program, UCXMD_CAHCE="no", **command.NO_GPU)
    assert result.stderr.count("UCXMD_CAHCE='no' is not an option") == 1


def test_the_docs_list_the_variables_that_are_accepted(monkeypatch):
    monkeypatch.setenv("UCXMD_NONESUCH", "1")
    (message,) = variables.misspelt_variables()
    accepted = set(message.partition("accepted: ")[2].split(", "))
    built_in = ("HOST_", "CUDA_", "GDR_COPY_", "POSIX_", "IB_", "NIXL_", "MOONCAKE_")
    ours = {name for name in accepted if name.removeprefix("UCXMD_").startswith(built_in)}
    documented = set(re.findall(r"(?m)^\| `(UCXMD_\w+)`", DOCS.read_text()))
    assert documented == ours | set(variables.VARIABLES)


def test_saying_no_to_huge_pages_suits_any_memory():
    with ucx_md.alloc(100, mem_type="cuda", huge_pages="off") as buffer:
        assert buffer.mem_type == "cuda"
    with pytest.raises(ucx_md.InvalidParamError, match="are for host memory"):
        ucx_md.alloc(100, mem_type="cuda", huge_pages="ON")
