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


def sleep_on_gpu(torch: Any, seconds: float) -> None:
    """Queue a kernel that keeps torch's current stream busy for about this long."""
    clock = cuda.driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    kilohertz = cuda.call("cuDeviceGetAttribute", clock, torch.cuda.current_device())
    torch.cuda._sleep(int(seconds * kilohertz * 1000))
