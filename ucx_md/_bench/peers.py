"""Find the optional libraries and devices that the rows measure against."""

import importlib
from typing import Any

import ucx_md
from ucx_md import cuda


def no_gpu() -> str | None:
    """Return why the GPU rows cannot run, if they cannot."""
    try:
        cuda.driver()
    except ucx_md.NoDeviceError as error:
        return str(error)
    return None


def cuda_torch() -> Any:
    """Return torch if it is installed and sees a GPU, else None."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None
