"""Controls of the libgdrapi double, which maps the simulated driver's device memory.

Misuse aborts the process. `gdr_open` reads these variables:

    SIM_GDRAPI_MODULE        1: gdrdrv is loaded. Without it, 2.6 falls back to dma-buf
    SIM_GDRAPI_MODULE_MINOR  the module's release, by default the library's
    SIM_GDRAPI_PERSISTENT    1 from module 2.5
    SIM_GDRAPI_FORCE_PCIE    1: the module was built with support for that flag
    SIM_GDRAPI_COHERENT      0: the CPU has no coherent link to the GPU
    SIM_GDRAPI_LIBCUDA_SO    1: the name libcuda.so resolves, as dma-buf needs
    GDRCOPY_USE_DMABUF_MMAP  as in the real 2.6

With `SIM_CUDA_DMABUF_MMAP=0`, the GPUs export dma-bufs that cannot be mapped.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import doubles
from doubles import sim_cuda

SONAME = "libgdrapi.so.2"


@functools.cache
def build(minor: int = 6) -> Path:
    """Compile the double of libgdrapi 2.`minor` and return its path."""
    sources = (Path(__file__).parent / "gdrapi").glob("*.[ch]")
    flags = [f"-DMINOR={minor}", "-fvisibility=hidden", "-Wl,-Bsymbolic", "-ldl"]
    return doubles.build(SONAME, sources, flags)


def install() -> None:
    """Load the double as libgdrapi, unless the GPU is real: it can map only simulated memory."""
    if sim_cuda.active():
        doubles.load(build())


def active() -> bool:
    """Tell whether this process's libgdrapi is the double."""
    try:
        return hasattr(ctypes.CDLL(SONAME), "sim_gdr_fail")
    except OSError:
        return False


@dataclass(frozen=True)
class Variant:
    """One release of the library, in one mode: "revoking", "persistent" or "dmabuf".

    `module` is the minor version of gdrdrv, if that is not the library's.
    """

    minor: int
    mode: str
    module: int | None = None

    def __str__(self) -> str:
        return f"2.{self.minor}-{self.mode}" + (f"-gdrdrv2.{self.module}" if self.module else "")

    @property
    def module_minor(self) -> int:
        return self.module or self.minor

    def select(self, monkeypatch) -> Path:
        """Set the mode for the next `gdr_open`, and return the library's path."""
        monkeypatch.setenv("SIM_GDRAPI_MODULE_MINOR", str(self.module_minor))
        monkeypatch.setenv("SIM_GDRAPI_PERSISTENT", str(int(self.mode != "revoking")))
        monkeypatch.setenv("GDRCOPY_USE_DMABUF_MMAP", str(int(self.mode == "dmabuf")))
        return build(self.minor)

    def _call(self, name: str, *args: object) -> int:
        function = getattr(ctypes.CDLL(str(build(self.minor))), f"sim_gdr_{name}")
        function.restype = ctypes.c_uint64
        return function(*args)

    def fail(self, call: str, code: int) -> None:
        """Make the next call of one kind report the error `code`.

        An "open", "pin" or "map" then has no effect. An "unmap" or "unpin" still does its work.
        """
        self._call("fail", call.encode(), code)

    def pinned_bytes(self) -> int:
        return self._call("bar1_used")

    def pins_made(self) -> int:
        return self._call("pins_made")

    @contextlib.contextmanager
    def bar1_room(self, nbytes: int) -> Iterator[int]:
        """Leave only `nbytes` of BAR1 free, and yield BAR1's total size."""
        total = self.pinned_bytes() + nbytes
        before = self._call("resize_bar1", ctypes.c_uint64(total))
        try:
            yield total
        finally:
            self._call("resize_bar1", ctypes.c_uint64(before))


DEFAULT = Variant(6, "persistent")
DMABUF = Variant(6, "dmabuf")
OLDEST = Variant(3, "revoking")
VARIANTS = (
    OLDEST,
    Variant(4, "revoking"),
    Variant(4, "persistent"),
    Variant(5, "revoking"),
    Variant(5, "persistent"),
    Variant(6, "revoking", module=3),
    Variant(6, "persistent", module=4),
    Variant(3, "persistent", module=6),
    DEFAULT,
    DMABUF,
)
