"""Run cases in a pytest of their own, because they load a library that would affect the others."""

import os
import re
import sys
from pathlib import Path
from typing import NoReturn

import pytest

from support import command

PYTEST = (sys.executable, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider")


def missing(feature: str, reason: str) -> NoReturn:
    """Skip the test, or fail it if `TEST_REQUIRE` lists the feature."""
    if feature in os.environ.get("TEST_REQUIRE", "").replace(" ", "").split(","):
        pytest.fail(f"TEST_REQUIRE names {feature}, but {reason}", pytrace=False)
    pytest.skip(reason)


def run_cases(path: Path, **variables: str) -> None:
    output = command.run(*PYTEST, path, **variables).stdout
    print(output)
    assert re.search(r"\b\d+ passed", output)
