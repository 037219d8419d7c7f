"""Run cases in a pytest of their own, because they load a library that would affect the others."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).parent.parent
PYTEST = (sys.executable, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider")


def required(feature: str) -> bool:
    return feature in os.environ.get("TEST_REQUIRE", "").replace(" ", "").split(",")


def missing(feature: str, reason: str) -> NoReturn:
    """Skip the test, or fail it if `TEST_REQUIRE` lists the feature."""
    if required(feature):
        pytest.fail(f"TEST_REQUIRE names {feature}, but {reason}", pytrace=False)
    pytest.skip(reason)


def check_passed(status: int, output: str) -> None:
    print(output)
    if status or not re.search(r"\b\d+ passed", output):
        pytest.fail(f"the cases ended with status {status}; see their output", pytrace=False)


def run_cases(path: Path, **variables: str) -> None:
    result = subprocess.run(
        [*PYTEST, path],
        cwd=ROOT,
        env={**os.environ, "PYTEST_ADDOPTS": "", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    check_passed(result.returncode, result.stdout)
