"""The command line as a whole, and `ucx-md info`."""

import dataclasses
import fcntl
import importlib.metadata
import json
import os
import pty
import struct
import subprocess
import termios

import pytest

import ucx_md
from support import command
from ucx_md import _cli


def test_version():
    assert command.ucx_md("--version").stdout == f"ucx_md {importlib.metadata.version('ucx_md')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["infos"], "invalid choice"),
        (["bench", "copys"], "there is no 'copys'; use startup, registration, copies"),
        (["bench", "--pairs", "2"], "--pairs needs --mpi"),
        (["bench", "--mpi", "--pairs", "0"], "use more than 0"),
        (["bench", "--mpi", "--pairs", "two"], "pairs='two': use a whole number"),
        (["bench", "--mpi", "copies"], "--mpi takes no GROUP"),
        (["doctor", "--size", "big"], "size='big': use a whole number of bytes, or a size such"),
        (["doctor", "--size", "0"], "use more than 0"),
        (["doctor", "--require", " ,"], "use names"),
    ],
)
def test_bad_arguments_say_what_is_accepted(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(_cli.output, "start_logging", lambda level: None)
    with pytest.raises(SystemExit) as raised:
        _cli.main(arguments)
    assert raised.value.code == 2
    assert message in capsys.readouterr().err


def test_info_as_json_has_every_attribute_of_every_domain():
    report = json.loads(command.ucx_md("info", "--json").stdout)
    assert report["watcher"]["on"] in (True, False) and report["watcher"]["reason"]
    listed = {domain["name"]: domain for domain in report["domains"]}
    assert list(listed) == [domain.name for domain in ucx_md.domains()]
    for domain in ucx_md.domains():
        entry = listed[domain.name]
        assert (entry["available"], entry["reason"]) == (domain.available, domain.reason)
        if domain.available:
            assert list(entry["attr"]) == [each.name for each in dataclasses.fields(domain.attr)]
            assert set(entry["attr"]["reg_mem_types"]) == domain.attr.reg_mem_types
            assert entry["attr"]["flags"] == [flag.name for flag in domain.attr.flags]
            assert entry["attr"]["reg_alignment"] == domain.attr.reg_alignment


def test_info_gives_attributes_or_the_reason_and_needs_no_numpy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['numpy'] = None")
    result = command.ucx_md("info", path=tmp_path, UCXMD_WATCHER="off", **command.NO_GPU)
    assert "Unmap watcher: off, so no host region is kept idle: UCXMD_WATCHER" in result.stdout
    assert "Memory domain: host\n  flags:            REG\n" in result.stdout
    assert "  max_reg:          unlimited\n" in result.stdout
    assert "Memory domain: cuda_copy\n  unavailable: " in result.stdout
    assert "\x1b" not in result.stdout and not result.stderr


def test_a_misspelt_variable_is_logged_once_and_spares_the_json():
    result = command.ucx_md("info", "--json", UCXMD_CAHCE="no", **command.NO_GPU)
    assert json.loads(result.stdout)["domains"]
    (message,) = result.stderr.splitlines()
    assert message.startswith("ucx-md: WARNING: UCXMD_CAHCE='no' is not an option")


def test_a_bad_value_is_one_line_unless_verbose():
    variables = {"UCXMD_WATCHER": "maybe", **command.NO_GPU}
    (message,) = command.ucx_md("info", status=2, **variables).stderr.splitlines()
    assert message.startswith("ucx-md: ERROR: UCXMD_WATCHER='maybe': use yes or no")
    for arguments in (("-v", "info"), ("info", "-v")):
        assert "Traceback" in command.ucx_md(*arguments, status=2, **variables).stderr


@pytest.mark.parametrize("arguments", [["info"], ["info", "--json"], ["doctor"], ["bench"]])
def test_a_closed_pipe_ends_the_command_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [*command.UCX_MD, *arguments],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=command.environment(**command.NO_GPU),
        check=False,
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_folded_lines_and_colour(no_color, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))
    with open(terminal, "w") as file:
        _cli.output.line("ok  ", "word " * 12, verdict="ok", file=file)
    shown = b""
    while shown.count(b"\n") < 2:
        shown += os.read(screen, 1000)
    os.close(screen)
    label = "ok" if no_color else "\x1b[32mok\x1b[0m"
    assert shown.decode().splitlines() == [f"{label} {' word' * 7}", "   " + " word" * 5]
