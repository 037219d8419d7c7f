"""The public names. The package loads them all at the first use of any."""

from ucx_md._blocks import copy_blocks
from ucx_md._buffer import Buffer
from ucx_md._calls import (
    alloc,
    attach,
    attach_many,
    flush,
    regions,
    register,
    register_many,
    share,
    stats,
)
from ucx_md._context import Context
from ucx_md._copy import copy
from ucx_md._discovery import domains, open_domain
from ucx_md._domain import MemoryDomain, MemoryHandle, RemoteKey
from ucx_md._errors import (
    DriverError,
    Error,
    InvalidParamError,
    NoDeviceError,
    OutOfMemoryError,
    StaleError,
    UnreachableError,
    UnsupportedError,
)
from ucx_md._inspect import query
from ucx_md._pool import Pool, PoolStats
from ucx_md._ranges import align_ptr_range
from ucx_md._registration import Registration, RegistrationSet
from ucx_md._transfer import Transfer
from ucx_md._types import (
    Access,
    DomainInfo,
    MdAttr,
    MdFlag,
    MemInfo,
    MemoryType,
    Region,
    RegionInfo,
    Span,
    Stats,
)

__all__ = [
    "Access",
    "Buffer",
    "Context",
    "DomainInfo",
    "DriverError",
    "Error",
    "InvalidParamError",
    "MdAttr",
    "MdFlag",
    "MemInfo",
    "MemoryDomain",
    "MemoryHandle",
    "MemoryType",
    "NoDeviceError",
    "OutOfMemoryError",
    "Pool",
    "PoolStats",
    "Region",
    "RegionInfo",
    "Registration",
    "RegistrationSet",
    "RemoteKey",
    "Span",
    "StaleError",
    "Stats",
    "Transfer",
    "UnreachableError",
    "UnsupportedError",
    "align_ptr_range",
    "alloc",
    "attach",
    "attach_many",
    "copy",
    "copy_blocks",
    "domains",
    "flush",
    "open_domain",
    "query",
    "regions",
    "register",
    "register_many",
    "share",
    "stats",
]
