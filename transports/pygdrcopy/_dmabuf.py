"""Ask the CUDA driver what the dma-buf back end needs of it, and libgdrapi does not tell."""

import ctypes

_DRIVER = "libcuda.so.1"
_UNVERSIONED = "libcuda.so"  # the name by which libgdrapi loads the driver
_OLDEST_DRIVER = 13030
_DMA_BUF_MMAP_SUPPORTED = 152

CANNOT_MAP = "no GPU here can map a dma-buf for the CPU (DMA_BUF_MMAP_SUPPORTED is 0)"


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        if type(error) is not OSError:  # not the loader's, such as a signal handler's TimeoutError
            raise
        return None


def any_gpu_maps() -> bool:
    """Tell whether some GPU's dma-bufs can be mapped. libgdrapi checks only that they exist."""
    driver, count, supported = _load(_DRIVER), ctypes.c_int(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return False
    return any(
        not driver.cuDeviceGetAttribute(ctypes.byref(supported), _DMA_BUF_MMAP_SUPPORTED, device)
        and supported.value
        for device in range(count.value)
    )


def why_not_started() -> str:
    """Say why libgdrapi could not start the back end. This does not initialise CUDA."""
    driver, version = _load(_DRIVER), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return "it needs a CUDA 13.3 driver, and no driver loads"
    causes = []
    if version.value < _OLDEST_DRIVER:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        causes.append(f"it needs a CUDA 13.3 driver, and this is {found}")
    if _load(_UNVERSIONED) is None:
        causes.append(
            "it loads the driver as libcuda.so, which is missing (link libcuda.so to libcuda.so.1 "
            "in a folder on LD_LIBRARY_PATH)"
        )
    return "; ".join(causes) or "CUDA 13.3 did not start, or found no GPU that exports dma-bufs"
