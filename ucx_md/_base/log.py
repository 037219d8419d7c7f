"""Reporting what is not raised: failures that have no caller, and likely mistakes."""

import sys
import warnings
from typing import Any

from ucx_md._base.errors import UsageWarning
from ucx_md._base.loading import import_module


def log(message: str, exc_info: Any = True) -> None:
    """Log a warning to the "ucx_md" logger, by default with the exception being handled."""
    import_module("logging").getLogger("ucx_md").warning(message, exc_info=exc_info)


def warn_of_usage(message: str) -> None:
    """Give a `UsageWarning` that points at the nearest line outside the package and its plugins."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("ucx_md"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UsageWarning, stacklevel=level)
