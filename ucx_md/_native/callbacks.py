"""The one table through which lower layers, in C or in Python, reach the layers above them."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, dataclass_transform

from ucx_md._base.per_process import PerProcess
from ucx_md._native import core


@dataclass_transform(kw_only_default=True)
class _Table(SimpleNamespace):
    """A record whose fields only type checkers know. A named tuple this long is slow to define."""


class Callbacks(_Table):
    """The entries, which `ucx_md._api` fills in.

    MD_CALLBACKS in md/py/base/runtime.h lists those that C reads.
    """

    memory_types: tuple[Any, ...]
    Access: type
    InvalidParamError: type
    OutOfMemoryError: type
    StaleError: type
    UnsupportedError: type
    log: Callable[..., None]
    passes_handler: Callable[..., bool]
    check_cuda: Callable[[str, int], None]
    # Domains.
    open_domains: PerProcess[Any]
    buffer_id: Callable[..., object]
    # Views.
    kind_of: Callable[[type], object]
    inspect_slowly: Callable[[object], core.View]
    element_type: Callable[..., object]
    named_stream: Callable[[object], int | None]
    dlpack_type: Callable[[int], int]
    # The cache, and the five ways in which it refuses a registration.
    Registration: type
    RegistrationSet: type
    Span: type
    access_flags: Callable[[int], object]
    prefault: Callable[..., None]
    start_watcher: Callable[[], object]
    start_progress: Callable[[], bool]
    cannot_register: Callable[..., NoReturn]
    base_too_large: Callable[..., NoReturn]
    too_few_rights: Callable[..., NoReturn]
    nested: Callable[..., NoReturn]
    overflows: Callable[..., NoReturn]
    copies_file: Callable[..., None]  # a warning
    Region: type
    no_remote_key: Callable[..., None]
    # Copies.
    defer: Callable[..., None]
    Transfer: type
    start_copies: Callable[[bool], None]
    stream_of: Callable[[object], object]
    prepare_indices: Callable[..., object]
    check_rows: Callable[..., None]
    warn_of_values: Callable[..., None]
    check_copy: Callable[..., None]
    allow_memory: Callable[..., None]
    plugin_copier: Callable[..., object]
    # Methods of registrations and Buffers that need sharing or copying.
    export: Callable[[Any], bytes]
    reduce: Callable[[Any], object]
    duplicate: Callable[..., Any]


table: Callbacks


def install(callbacks: Callbacks) -> None:
    global table
    table = callbacks
    core.set_callbacks(callbacks)


def set_memory_types(memory_types: tuple[Any, ...]) -> None:
    table.memory_types = memory_types
    core.set_callbacks(table)
