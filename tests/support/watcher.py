"""Require the unmap watcher, or interfere with it in a subprocess."""

import ctypes
import os

import pytest

import doubles
from support.paths import TESTS
from ucx_md._cache import watcher


def need_watcher() -> None:
    running, reason = watcher.mode()
    if not running:
        pytest.skip(reason)


def meddler() -> dict[str, str]:
    """Return the environment variables that preload doubles/meddler.c into a subprocess."""
    library = doubles.build("libmeddler.so", [TESTS / "doubles" / "meddler.c"], ["-ldl"])
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def meddling(name: str) -> ctypes.c_int:
    """Return a switch or counter of doubles/meddler.c, in a process that has preloaded it."""
    return ctypes.c_int.in_dll(ctypes.CDLL(None), f"meddler_{name}")
