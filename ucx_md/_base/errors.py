"""The exceptions. Each carries UCX's name for its status."""


class Error(Exception):
    """The base of every error that this package and its plugins raise."""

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
    """A limit was hit.

    `limit` names it: "gpu", "bar1", "ram", "cgroup", "memlock", "descriptors", "mappings",
    "threads", "max_alloc", "pool" or "fragmentation". The other fields count bytes, descriptors or
    mappings. Any may be None.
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
    """The memory was unmapped, freed or moved, or its export was closed."""

    status = "UCS_ERR_INVALID_ADDR"


class DriverError(Error):
    """A driver or system call failed. `code` is the number that it gave, if known."""

    def __init__(self, *args: object, code: int | None = None) -> None:
        super().__init__(*args)
        self.code = code


class UsageWarning(UserWarning):
    """The call works, but is probably not what was meant."""
