"""Ask NVML how full a GPU's BAR1 window is. The CUDA driver cannot tell."""

import ctypes

import ucx_md
from ucx_md import cuda

_LIBRARY = "libnvidia-ml.so.1"


def room(device: int) -> tuple[int, int] | tuple[None, None]:
    """Return the free and total bytes, if they can be had."""
    try:
        nvml = ctypes.CDLL(_LIBRARY)
        # Name the GPU by its bus id, because NVML's device numbers differ from CUDA's.
        bus_id = cuda.call("cuDeviceGetPCIBusId", 32, device).partition(b"\0")[0]
    except ucx_md.Error:
        return None, None
    except OSError as error:
        if type(error) is not OSError:  # not the loader's, such as a signal handler's TimeoutError
            raise
        return None, None
    if not hasattr(nvml, "nvmlDeviceGetBAR1MemoryInfo") or nvml.nvmlInit_v2():
        return None, None
    try:
        handle, figures = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
        failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_id, ctypes.byref(handle))
        if failed or nvml.nvmlDeviceGetBAR1MemoryInfo(handle, figures):
            return None, None
        total, free, _used = figures
        return free, total
    finally:
        nvml.nvmlShutdown()
