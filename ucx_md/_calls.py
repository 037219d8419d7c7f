"""The module-level calls, which use the default Context."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ucx_md._base.types import Access, MemoryType, RegionInfo, Stats
from ucx_md._cache import forks
from ucx_md._cache.context import Extent, default, made
from ucx_md._cache.registration import Registration, RegistrationSet
from ucx_md._context import Context, flush_mappings, share_layer
from ucx_md._copy import buffers
from ucx_md._domains.selection import Domains
from ucx_md._memory import allocation, like
from ucx_md._memory.buffer import Buffer


def register(
    buffer: object,
    *,
    domains: Domains | None = None,
    access: Access | None = None,
    extent: Extent = "auto",
    inherit: bool = True,
) -> Registration:
    """Pin a buffer in all of `domains` or in none, and keep it alive until the result is closed.

    `access` defaults to READ, plus WRITE if the buffer is writable. `extent` is "exact" for the
    buffer's own bytes and "owner" for its whole base array or storage; "auto" means "owner" for
    a CUDA host pin, so that other libraries can still copy the base, and otherwise "exact".
    `inherit=False` leaves a host buffer's pages out of forked children while it is registered.
    """
    try:  # A hit takes under a microsecond, so even a call of `default` would show.
        context = made["default"]
    except KeyError:
        context = None
    if context is not None and inherit is True:
        return context._register(buffer, domains, access, extent)
    return forks.register(default()._register, inherit, buffer, domains, access, extent)


def register_many(
    buffers: Iterable[object] | Mapping[Any, object],
    *,
    domains: Domains | None = None,
    access: Access | None = None,
    extent: Extent = "auto",
    inherit: bool = True,
) -> RegistrationSet:
    """Register the buffers of a tree, such as a state dict: all or none, with the fewest pins."""
    return default().register_many(
        buffers, domains=domains, access=access, extent=extent, inherit=inherit
    )


def alloc(
    nbytes: int | str,
    *,
    mem_type: MemoryType | str = "host",
    device: int | None = None,
    alignment: int | str | None = None,
    shared: bool = False,
    domains: Domains | None = None,
    huge_pages: bool | None = None,
    numa_node: int | None = None,
    inherit: bool = True,
    chunk_size: int | str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Buffer:
    """Allocate memory that is aligned for `domains` and already registered in them.

    `shared` memory can be exported. `inherit=False` leaves host memory out of forked children.
    Memory over `chunk_size` is pinned in chunks, with `progress(done, total)` after each.
    """
    return allocation.alloc(default(), nbytes, allocation.AllocOptions.among(locals()))


def alloc_like(tree: object, **options: Any) -> Any:
    """Return a tree like `tree`, such as a state dict, whose buffers lie in one new allocation.

    The options are those of `alloc`. No values are copied: that is `copy(result, tree)`.
    """
    return like.alloc_like(alloc, tree, options)


def attach(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Buffer:
    """Map the buffer that another process exported, and register it in `domains`."""
    return share_layer.attach(default(), key, device, domains)


def attach_many(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Any:
    """Map an exported set: the tree that `register_many` was given, with Buffers in it."""
    return share_layer.attach_many(default(), key, device, domains)


def share(buffer: object, group: object) -> "share_layer.GroupViews":
    """Give each rank of an mpi4py or torch.distributed group a view of every rank's buffer."""
    return share_layer.share(default(), buffer, group)


def export(source: object) -> bytes:
    """Implement the `export` methods of registrations and Buffers."""
    return share_layer.export(source)


def reduce(buffer: Buffer) -> object:
    """Implement `Buffer.__reduce__`."""
    return Context._receive, share_layer.send(buffer)


def unexport(key: bytes) -> None:
    """End an export of this process by its key, and leave what was exported open.

    Importers keep their views. It does nothing if the export has already ended.
    """
    share_layer.unexport(key)


def duplicate(buffer: Buffer, mem_type: MemoryType) -> Buffer:
    """Return a Buffer's bytes in new memory, for `Buffer.__dlpack__`."""
    device = None if mem_type is MemoryType.HOST else buffer.device
    source = buffer.view(-1, "uint8")
    flat = alloc(buffer.length, mem_type=mem_type, device=device, domains=())
    buffers.copy(flat, source)
    return flat._derive(buffer._first - buffer.address, buffer.shape, buffer.strides, buffer.dtype)


def stats() -> Stats:
    """Return the cache's counters, and how much is pinned."""
    return default().stats()


def regions() -> list[RegionInfo]:
    """List what is pinned, open or idle, in address order."""
    return default().regions()


def flush() -> None:
    """Release every idle region."""
    default()._flush()
    flush_mappings()
