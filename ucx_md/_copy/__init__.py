"""`copy`, `copy_blocks`, `CopyPlan` and `Transfer`."""

import sys


def __getattr__(name: str) -> object:
    # Pickles made by version 0.1.0 look for `copy` here. Asking the package for it loads the rest.
    if name != "copy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["ucx_md"].copy
