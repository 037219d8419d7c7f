"""Describe this machine's hardware, and the versions of its software."""

import importlib.metadata
import platform
import re
from typing import Any, NamedTuple

from ucx_md._base import procfs, resources
from ucx_md._base.errors import NoDeviceError
from ucx_md._cuda import cuda

_PACKAGES = ("ucx_md", "cffi", "cuda-bindings", "numpy", "torch", "nixl", "mpi4py")


class Gpu(NamedTuple):
    ordinal: int
    name: str
    bus_id: str  # as sysfs spells it


def version(package: str = "ucx_md") -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def gpus() -> list[Gpu]:
    """List the GPUs that this process can use, without opening a context on any."""

    def name(device: int) -> str:
        return str(cuda.call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode())

    try:
        count = cuda.device_count()
    except NoDeviceError:
        return []
    return [Gpu(each, name(each), cuda.bus_id(each)) for each in range(count)]


def cuda_driver() -> str:
    """Return the CUDA version that the driver supports, and the kernel module's if /proc has it."""
    number = cuda.call("cuDriverGetVersion")
    module = re.search(r"\d{3}\.[\d.]+", procfs.read("/proc/driver/nvidia/version"))
    return f"{number // 1000}.{number % 1000 // 10}" + (f" (driver {module[0]})" if module else "")


def describe() -> dict[str, Any]:
    model = re.search(r"(?m)^model name\s*: (.*)", procfs.read("/proc/cpuinfo"))
    ram, found = resources.ram_room(), gpus()
    versions = {
        "linux": platform.release(),
        "python": platform.python_version(),
        "cuda": cuda_driver() if found else None,
        **{package: version(package) for package in _PACKAGES},
    }
    return {
        "cpu": model[1] if model else platform.machine(),
        "usable_cpus": resources.usable_cpus(),
        "ram": ram and ram.total,
        "gpus": [gpu.name for gpu in found],
        "versions": {name: number for name, number in versions.items() if number},
    }
