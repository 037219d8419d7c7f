"""The public names, which the package loads together at the first use of any of them.

Every class and function that is imported here is public. `import x as x` tells type checkers so.
Importing this module also fills the table of callbacks.
"""

import functools

from ucx_md import _functions
from ucx_md._base import fork_hooks, interrupts, log, types
from ucx_md._base.errors import DriverError as DriverError
from ucx_md._base.errors import Error as Error
from ucx_md._base.errors import InvalidParamError as InvalidParamError
from ucx_md._base.errors import NoDeviceError as NoDeviceError
from ucx_md._base.errors import OutOfMemoryError as OutOfMemoryError
from ucx_md._base.errors import StaleError as StaleError
from ucx_md._base.errors import UnreachableError as UnreachableError
from ucx_md._base.errors import UnsupportedError as UnsupportedError
from ucx_md._base.errors import UsageWarning as UsageWarning
from ucx_md._base.ranges import align_ptr_range as align_ptr_range
from ucx_md._base.types import Access as Access
from ucx_md._base.types import DomainInfo as DomainInfo
from ucx_md._base.types import MdAttr as MdAttr
from ucx_md._base.types import MdFlag as MdFlag
from ucx_md._base.types import MemInfo as MemInfo
from ucx_md._base.types import MemoryType as MemoryType
from ucx_md._base.types import Region as Region
from ucx_md._base.types import RegionInfo as RegionInfo
from ucx_md._base.types import Span as Span
from ucx_md._base.types import Stats as Stats
from ucx_md._cache import prefault, progress, refusals, registration, watcher
from ucx_md._cache.eligibility import domains as domains
from ucx_md._cache.registration import Registration as Registration
from ucx_md._cache.registration import RegistrationSet as RegistrationSet
from ucx_md._context import Context as Context
from ucx_md._copy import blocks, engine, indices, plugin, usage
from ucx_md._copy.blocks import copy_blocks as copy_blocks
from ucx_md._copy.buffers import copy as copy
from ucx_md._copy.plan import CopyPlan as CopyPlan
from ucx_md._copy.transfer import Transfer as Transfer
from ucx_md._cuda import cuda
from ucx_md._domains import detection, discovery
from ucx_md._domains.discovery import open_domain as open_domain
from ucx_md._domains.handles import MemoryHandle as MemoryHandle
from ucx_md._domains.handles import RemoteKey as RemoteKey
from ucx_md._domains.uct import MemoryDomain as MemoryDomain
from ucx_md._functions import alloc as alloc
from ucx_md._functions import alloc_like as alloc_like
from ucx_md._functions import attach as attach
from ucx_md._functions import attach_many as attach_many
from ucx_md._functions import flush as flush
from ucx_md._functions import regions as regions
from ucx_md._functions import register as register
from ucx_md._functions import register_many as register_many
from ucx_md._functions import share as share
from ucx_md._functions import stats as stats
from ucx_md._functions import unexport as unexport
from ucx_md._memory.buffer import Buffer as Buffer
from ucx_md._memory.pool import Pool as Pool
from ucx_md._memory.pool import PoolStats as PoolStats
from ucx_md._native import callbacks, core
from ucx_md._native.core import UndoStack as UndoStack
from ucx_md._views import dlpack, reading
from ucx_md._views.reading import query as query

_PUBLIC = {name: each for name, each in globals().items() if callable(each) and name[0] != "_"}

# Pickles record `__module__`, so it must not change when a private module moves.
for _each in _PUBLIC.values():
    _each.__module__ = "ucx_md"

callbacks.install(
    callbacks.Callbacks(
        memory_types=tuple(MemoryType),
        Access=Access,
        InvalidParamError=InvalidParamError,
        OutOfMemoryError=OutOfMemoryError,
        StaleError=StaleError,
        UnsupportedError=UnsupportedError,
        log=log.log,
        passes_handler=interrupts.passes_handler,
        check_cuda=cuda.check,
        open_domains=discovery.opened,
        buffer_id=detection.buffer_id,
        kind_of=reading.kind_of,
        inspect_slowly=reading.inspect_slowly,
        element_type=reading.element_type,
        named_stream=reading.named_stream,
        dlpack_type=dlpack.type_code,
        Registration=Registration,
        RegistrationSet=RegistrationSet,
        Span=Span,
        access_flags=functools.cache(Access),
        prefault=prefault.before_pin,
        start_watcher=watcher.mode,
        start_progress=progress.start,
        cannot_register=refusals.cannot_register,
        base_too_large=refusals.base_too_large,
        too_few_rights=refusals.too_few_rights,
        nested=refusals.nested,
        overflows=refusals.overflows,
        copies_file=refusals.copies_file,
        Region=Region,
        no_remote_key=registration.warn_of_no_remote_key,
        defer=progress.defer,
        Transfer=Transfer,
        start_copies=engine.start,
        stream_of=engine.stream_of,
        prepare_indices=indices.prepare,
        check_rows=blocks.check_rows,
        warn_of_values=usage.warn_of_values,
        check_copy=engine.check,
        allow_memory=engine.allow_memory,
        plugin_copier=plugin.copier,
        export=_functions.export,
        reduce=_functions.reduce,
        duplicate=_functions.duplicate,
    )
)
fork_hooks.protect_with(core.fork_hook)
types.type_hooks.load_plugins = lambda: list(discovery.plugins())
types.type_hooks.tell_core = lambda: callbacks.set_memory_types(tuple(types.MEMORY_TYPES))
