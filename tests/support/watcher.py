"""Require the unmap watcher, or interfere with it in a subprocess."""

import ctypes
import os

import pytest

import doubles
from support.paths import TESTS
from ucx_md import _watcher


def need_watcher() -> None:
    running, reason = _watcher.mode()
    if not running:
        pytest.skip(reason)


def meddler() -> dict[str, str]:
    """Return the variables that put doubles/meddler.c between a child and the kernel."""
    library = doubles.build("libmeddler.so", [TESTS / "doubles" / "meddler.c"], ["-ldl"])
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def meddling(name: str) -> ctypes.c_int:
    """In such a child, return one of its switches or counters."""
    return ctypes.c_int.in_dll(ctypes.CDLL(None), f"meddler_{name}")
