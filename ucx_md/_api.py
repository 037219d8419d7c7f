"""The public names. The package loads them all at the first use of any."""

from ucx_md import _calls
from ucx_md._base import log
from ucx_md._base.errors import (
    DriverError,
    Error,
    InvalidParamError,
    NoDeviceError,
    OutOfMemoryError,
    StaleError,
    UnreachableError,
    UnsupportedError,
)
from ucx_md._base.ranges import align_ptr_range
from ucx_md._base.types import (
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
from ucx_md._cache import progress, refusals, registration, watcher
from ucx_md._cache.registration import Registration, RegistrationSet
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
from ucx_md._copy.blocks import copy_blocks
from ucx_md._copy.buffers import copy
from ucx_md._copy.transfer import Transfer
from ucx_md._cuda import cuda
from ucx_md._domains import detection, discovery
from ucx_md._domains.detection import domains
from ucx_md._domains.discovery import open_domain
from ucx_md._domains.handles import MemoryHandle, RemoteKey
from ucx_md._domains.uct import MemoryDomain
from ucx_md._memory.buffer import Buffer
from ucx_md._memory.pool import Pool, PoolStats
from ucx_md._native import callbacks
from ucx_md._native.core import UndoStack
from ucx_md._views import reading
from ucx_md._views.reading import query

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

# Pickles record `__module__`, so it must not change when a private module moves.
for _name in __all__:
    globals()[_name].__module__ = "ucx_md"

callbacks.install(
    callbacks.Callbacks(
        memory_types=tuple(MemoryType),
        Access=Access,
        InvalidParamError=InvalidParamError,
        OutOfMemoryError=OutOfMemoryError,
        StaleError=StaleError,
        UnsupportedError=UnsupportedError,
        log=log.log,
        check_cuda=cuda.check,
        open_domains=discovery.opened,
        buffer_id=detection.buffer_id,
        kind_of=reading.kind_of,
        inspect_slowly=reading.inspect_slowly,
        element_type=reading.element_type,
        Registration=Registration,
        RegistrationSet=RegistrationSet,
        pin_request=registration.pin_request,
        start_watcher=watcher.mode,
        start_progress=progress.start,
        cannot_register=refusals.cannot_register,
        base_too_large=refusals.base_too_large,
        too_few_rights=refusals.too_few_rights,
        nested=refusals.nested,
        overflows=refusals.overflows,
        export=_calls.export,
        duplicate=_calls.duplicate,
    )
)
