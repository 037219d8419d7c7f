"""Define the exceptions, and work out why libgdrapi did not open, as it gives no reason."""

import errno
import os

from pygdrcopy import _dmabuf

_NODE = "/dev/gdrdrv"
_MODULE = "/sys/module/gdrdrv"


class Error(OSError):
    """A call failed. On the dma-buf back end, a pin's `errno` may be a raw `CUresult`."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class UnavailableError(Error):
    """GDRCopy cannot be used here. The message gives the way out, and `errno` the cause.

    - `ELIBACC`: the library does not load.
    - `ENODEV`: the kernel module is not loaded.
    - `ENOENT`, `EACCES`: `/dev/gdrdrv` is missing, or may not be opened.
    - `EPROTO`: the library refuses the module's release.
    - `ENOTSUP`: dma-buf was forced with `GDRCOPY_USE_DMABUF_MMAP`, and cannot be used.

    With GDRCopy 2.6 the message also says what dma-buf lacks: a CUDA 13.3 driver, the name
    `libcuda.so`, or a GPU with `DMA_BUF_MMAP_SUPPORTED`.
    """


def no_library(problem: str) -> UnavailableError:
    return UnavailableError(
        errno.ELIBACC,
        f"the GDRCopy library does not load ({problem}); install GDRCopy 2.3 or later, "
        "or add its folder to LD_LIBRARY_PATH",
    )


def no_backend(version: tuple[int, int], dmabuf: str | None = None) -> UnavailableError:
    """Explain why neither back end works. `dmabuf` is the reason for that one, if it is known."""
    library = f"libgdrapi {version[0]}.{version[1]}"
    if version < (2, 6):
        error = _no_module(library)
        other = "Or use libgdrapi 2.6 with a CUDA 13.3 driver, which need no module"
        return UnavailableError(error.errno, f"{error}. {other}")
    dmabuf = dmabuf or _dmabuf.why_not_started()
    if os.environ.get("GDRCOPY_USE_DMABUF_MMAP") == "1":
        return UnavailableError(
            errno.ENOTSUP,
            f"GDRCOPY_USE_DMABUF_MMAP=1 asks for the dma-buf back end, but {dmabuf}; "
            "unset the variable to use gdrdrv",
        )
    error = _no_module(library)
    return UnavailableError(
        error.errno, f"{error}. The dma-buf back end needs no module, but {dmabuf}"
    )


def _no_module(library: str) -> UnavailableError:
    try:
        os.close(os.open(_NODE, os.O_RDWR))
    except PermissionError:
        return UnavailableError(
            errno.EACCES,
            f"user {os.geteuid()} has no permission to open {_NODE}; make it readable and "
            f"writable (chmod a+rw), and in a container allow it (--device {_NODE})",
        )
    except OSError as error:
        if error.errno is None:  # not the system's, such as a signal handler's TimeoutError
            raise
        if error.errno not in (errno.ENOENT, errno.ENXIO, errno.ENODEV):
            return UnavailableError(error.errno, f"cannot open {_NODE}: {error.strerror}")
        if os.path.exists(_MODULE):
            return UnavailableError(
                errno.ENOENT,
                f"gdrdrv is loaded, but its device node {_NODE} is missing or out of date; "
                f"create it with GDRCopy's insmod.sh, or pass it in (--device {_NODE})",
            )
        return UnavailableError(
            errno.ENODEV,
            f"the gdrdrv kernel module is not loaded (found {library}); load it with "
            "modprobe gdrdrv",
        )
    return UnavailableError(
        errno.EPROTO,
        f"{library} refuses {_NODE}; install the library and gdrdrv from one release, "
        "or set GDRCOPY_ENABLE_LOGGING=1 to see why",
    )
