"""Where the checkout is, for tests at any depth."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
