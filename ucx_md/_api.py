"""The public names. The package loads them all at the first use of any."""

from ucx_md import (
    _callbacks,
    _calls,
    _cuda,
    _detection,
    _discovery,
    _faults,
    _inspect,
    _janitor,
    _log,
    _registration,
    _watcher,
)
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
from ucx_md._core import UndoStack
from ucx_md._detection import domains
from ucx_md._discovery import open_domain
from ucx_md._domain import MemoryDomain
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
from ucx_md._handles import MemoryHandle, RemoteKey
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
    "UndoStack",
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

_callbacks.install(
    _callbacks.Callbacks(
        memory_types=tuple(MemoryType),
        Access=Access,
        InvalidParamError=InvalidParamError,
        OutOfMemoryError=OutOfMemoryError,
        StaleError=StaleError,
        UnsupportedError=UnsupportedError,
        log=_log.log,
        check_cuda=_cuda.check,
        open_domains=_discovery.opened,
        buffer_id=_detection.buffer_id,
        kind_of=_inspect.kind_of,
        inspect_slowly=_inspect.inspect_slowly,
        element_type=_inspect.element_type,
        Registration=Registration,
        RegistrationSet=RegistrationSet,
        pin_request=_registration.pin_request,
        start_watcher=_watcher.mode,
        start_janitor=_janitor.start,
        cannot_register=_faults.cannot_register,
        base_too_large=_faults.base_too_large,
        too_few_rights=_faults.too_few_rights,
        nested=_faults.nested,
        overflows=_faults.overflows,
        export=_calls.export,
        duplicate=_calls.duplicate,
    )
)
