"""Controls of the simulated CUDA driver. They work in child processes too.

The driver reads these variables in `cuInit`: `SIM_CUDA_DEVICES` (2), `SIM_CUDA_FABRIC` (0),
`SIM_CUDA_MULTICAST` (0), and `CUDA_VISIBLE_DEVICES` as a list of numbers.
"""

import ctypes
import functools
from pathlib import Path
from typing import SupportsInt

import doubles

SONAME = "libcuda.so.1"


def build() -> Path:
    """Compile the driver and return its path."""
    here = Path(__file__).parent
    sources = [*(here / "cuda").glob("*.[ch]"), here.parent.parent / "md" / "copy" / "launch.h"]
    flags = ["-fvisibility=hidden", "-Wl,-Bsymbolic", "-Wl,-z,nodelete", "-ldl"]
    return doubles.build(SONAME, sources, flags)


def install() -> None:
    """Put the double in the driver's place, before anything has loaded the real one."""
    doubles.load(build())
    if not active():
        raise RuntimeError(f"the real {SONAME} is already loaded")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(SONAME)


def active() -> bool:
    """Tell whether this process's driver is the double."""
    try:
        return hasattr(_driver(), "sim_fail")
    except OSError:
        return False


def fail(name: str, code: SupportsInt, *, after: int = 0, times: int = 1) -> None:
    """Let `after` calls of a function pass, then make `times` calls (-1: all) return `code`.

    `name` has no version suffix. A call that fails this way has no effect.
    """
    if _driver().sim_fail(name.encode(), int(code), ctypes.c_int64(after), ctypes.c_int64(times)):
        raise ValueError(f"the simulated driver has no {name}")


def clear_failures() -> None:
    """Cancel every injected failure."""
    _driver().sim_clear_failures()


def calls(name: str | None = None) -> int:
    """Count this process's calls so far, of one function or of all."""
    count = ctypes.c_uint64()
    if _driver().sim_calls(name and name.encode(), ctypes.byref(count)):
        raise ValueError(f"the simulated driver has no {name}")
    return count.value


def host_pins() -> list[tuple[int, int]]:
    """List the address and length of every `cuMemHostRegister` in force, in address order."""
    capacity = 0
    while True:
        pins = (ctypes.c_uint64 * 2 * capacity)()
        count = _driver().sim_host_pins(pins, capacity)
        if count <= capacity:
            return [(address, length) for address, length in pins[:count]]
        capacity = count


def holds_pages(address: int) -> bool:
    """Tell whether the registration at `address` would still reach its old pages after an unmap.

    The double holds the pages only if io_uring works, the registration is writable, and it fits
    in a small share of the locked-memory limit. Any other registration sees whatever is mapped
    at its address.
    """
    return bool(_driver().sim_holds_pages(ctypes.c_uint64(address)))


def device_bytes_used(device: int = 0) -> int:
    """Return the memory that this process holds on a device, in whole 2 MiB blocks."""
    used = ctypes.c_uint64()
    if _driver().sim_device_bytes_used(device, ctypes.byref(used)):
        raise ValueError(f"there is no device {device}")
    return used.value


def newest_stream() -> int:
    """Return the handle of the stream that this process created last."""
    _driver().sim_newest_stream(ctypes.byref(stream := ctypes.c_uint64()))
    return stream.value


def stall(stream: SupportsInt, seconds: float) -> None:
    """Queue a sleep on a stream. This works on the real driver too.

    The default streams, whose handles are 0 to 2, need a current context.
    """
    status = _driver().cuLaunchHostFunc(
        ctypes.c_void_p(int(stream)),
        ctypes.CDLL(None).usleep,
        ctypes.c_void_p(round(seconds * 1e6)),
    )
    if status:
        raise RuntimeError(f"cuLaunchHostFunc returned {status}")
