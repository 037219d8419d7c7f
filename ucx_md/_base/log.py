"""Reporting failures that have no caller to raise them to."""

from typing import Any

from ucx_md._base.loading import import_module


def log(message: str, exc_info: Any = True) -> None:
    """Log a warning to the "ucx_md" logger, by default with the exception being handled."""
    import_module("logging").getLogger("ucx_md").warning(message, exc_info=exc_info)
