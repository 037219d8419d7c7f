"""The exceptions. Each carries UCX's name for its status."""


class Error(Exception):
    """The base of every error that this package and its plugins raise.

    `status` is UCX's name for it. What fails in a finalizer or in the background cannot be raised,
    and goes to the logger `ucx_md`.
    """

    status = "UCS_ERR_IO_ERROR"


class InvalidParamError(Error, ValueError):
    """An argument or option is wrong, or the object is closed."""

    status = "UCS_ERR_INVALID_PARAM"


class UnsupportedError(Error):
    """The domain, driver or memory cannot do what was asked."""

    status = "UCS_ERR_UNSUPPORTED"


class NoDeviceError(Error):
    """The hardware, driver or library that a domain needs is absent."""

    status = "UCS_ERR_NO_DEVICE"


class BrokenPluginError(NoDeviceError):
    """A plugin does not load, or crashes as it opens. The test suite fails such a domain."""


class OutOfMemoryError(Error, MemoryError):
    """A limit was hit. Idle regions were released first, and nothing has leaked.

    - `args`: the message, with the operation, the figures and a way out.
    - `requested`, `available`, `total`: counts of bytes, descriptors or mappings. Any may be None.
    - `limit`: what ran out, or None.

    The limits are:

    - "gpu", GPU memory; "bar1", the window through which other devices reach it;
    - "ram", that of the machine or the chosen NUMA node; "cgroup", the tightest memory limit of the
      cgroup (v1 or v2) and its ancestors;
    - "memlock", `ulimit -l`; "descriptors", `ulimit -n`;
    - "mappings", `vm.max_map_count`, of which each host allocation takes up to three;
    - "threads", `ulimit -u` or the cgroup's `pids.max`;
    - "max_alloc", the longest allocation that the domain makes;
    - "pool", a full `Pool`; "fragmentation", one that has the bytes, but not in one piece.

    CUDA is not started with fewer than 16 descriptors free. That is this error too, as is a failure
    to start it for no clear reason with fewer than 256. A later call tries again, and
    the default domain does not become `host` meanwhile.
    """

    status = "UCS_ERR_NO_MEMORY"

    def __init__(
        self,
        *args: object,
        requested: int | None = None,
        available: int | None = None,
        total: int | None = None,
        limit: str | None = None,
    ) -> None:
        super().__init__(*args)
        self.requested = requested
        self.available = available
        self.total = total
        self.limit = limit


class UnreachableError(Error):
    """The memory that a key names cannot be reached from this process."""

    status = "UCS_ERR_UNREACHABLE"


class StaleError(Error):
    """The memory was unmapped, freed or moved, is a parent process's, or its export has ended."""

    status = "UCS_ERR_INVALID_ADDR"


class DriverError(Error):
    """A driver or system call failed. `args` is the message, and `code` its number, if known."""

    def __init__(self, *args: object, code: int | None = None) -> None:
        super().__init__(*args)
        self.code = code


class UsageWarning(UserWarning):
    """The call works, but is probably not what was meant."""
