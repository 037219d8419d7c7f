"""The suite passes a sound plugin, and fails each of the broken ones in suite_cases.py."""

import re
import sys
from pathlib import Path

import pytest

from support import command, plugins
from support.paths import TESTS

CASES = Path(__file__).with_name("suite_cases.py")
# Importing the cases would define their memory type in this process, so read the names instead.
BROKEN = re.findall(r"@caught_by.*\nclass (\w+)", CASES.read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each case's class, its name with the parameters, its outcome, and any reason to skip."""
    folder = tmp_path_factory.mktemp("broken")
    entries = [f"{name} = suite_cases:{name}" for name in (*BROKEN, "ReturnsTheOwnersAddress")]
    plugins.install(folder, "suite_cases", CASES.read_text(), "npu = suite_cases:Mapping", *entries)
    words = "-m", "pytest", "-v", "--tb=no", "-p", "suite_cases", folder / "suite_cases.py"
    output = command.run(
        sys.executable,
        *words,
        status=1,
        PYTHONPATH=f"{folder}:{command.import_path(TESTS)}",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        COLUMNS="500",
        CI="1",  # This has pytest explain each failed comparison in full, which must not take long.
        **command.NO_GPU,
    ).stdout
    return re.findall(r"(?m)^\S*::(\w+)::(\S+) ([A-Z]+)(.*)", output)


def of(outcomes, suite, domain):
    return [
        each[1:] for each in outcomes if each[0] == suite and re.search(rf"\b{domain}\b", each[1])
    ]


def test_the_sound_plugin_passes_with_nothing_unverified(outcomes):
    sound = of(outcomes, "TestSound", "npu")
    assert {outcome for _, outcome, _ in sound} == {"PASSED", "SKIPPED"}, sound
    assert not [each for each in sound if "unverified" in each[2]]
    passed = " ".join(case for case, outcome, _ in sound if outcome == "PASSED")
    catching = re.findall(r'@caught_by\("(.*)"\)', CASES.read_text())
    assert len(catching) >= 12 and all(case in passed for case in catching)


def test_the_sound_plugin_does_not_fail_for_lack_of_witnesses(outcomes):
    sound = of(outcomes, "TestSoundUnwitnessed", "npu")
    assert {outcome for _, outcome, _ in sound} == {"PASSED", "SKIPPED"}, sound


@pytest.mark.parametrize("suite", ["TestInstalled", "TestOverridden"])
@pytest.mark.parametrize("plugin", BROKEN)
def test_a_broken_plugin_fails(outcomes, suite, plugin):
    assert "FAILED" in [outcome for _, outcome, _ in of(outcomes, suite, plugin)]


def test_a_key_that_only_its_owner_can_use_never_passes(outcomes):
    # The failure leaves a pin behind, which is reported after it as an error.
    (_, installed, _), *_ = of(outcomes, "TestInstalled", "ReturnsTheOwnersAddress")
    ((_, overridden, reason),) = of(outcomes, "TestOverridden", "ReturnsTheOwnersAddress")
    assert (installed, overridden) == ("FAILED", "SKIPPED")
    assert "unverified: that a peer can map" in reason


@pytest.mark.parametrize("plugin", ["PinsNothing", "FreesNothing"])
def test_without_a_witness_the_cases_say_what_is_unverified(outcomes, plugin):
    found = of(outcomes, "TestUnwitnessed", plugin)
    assert {outcome for _, outcome, _ in found} == {"SKIPPED"}
    reasons = "".join(reason for _, _, reason in found)
    for missing in ("pins and unpins .*live_handles", "frees .*live_handles", "bytes; .*read_back"):
        assert re.search(f"unverified: that .*{missing}", reasons)


def test_a_witness_of_host_memory_does_not_vouch_for_a_devices(outcomes):
    found = of(outcomes, "TestHalfWitnessed", "PinsOnlyHostMemory")
    reading = [each for each in found if re.search("afresh|outlive", each[0])]
    assert len(reading) == 3
    for _, outcome, reason in reading:
        assert outcome == "SKIPPED" and "unverified: that the pins of npu memory" in reason
