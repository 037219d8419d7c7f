"""The module-level calls, which use the default Context."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ucx_md._buffer import Buffer
from ucx_md._context import Extent, default, made
from ucx_md._registration import Registration, RegistrationSet
from ucx_md._selection import Domains
from ucx_md._types import Access, MemoryType, RegionInfo, Stats

if TYPE_CHECKING:
    from ucx_md._share import GroupViews


def register(
    buffer: object,
    *,
    domains: Domains | None = None,
    access: Access | None = None,
    extent: Extent = "auto",
) -> Registration:
    """Pin a buffer in all of `domains` or in none, and keep it alive until the result is closed.

    `access` defaults to READ, plus WRITE if the buffer is writable. `extent` is "exact" for the
    buffer's own bytes and "owner" for its whole base array or storage; "auto" means "owner" for
    a CUDA host pin, so that other libraries can still copy the base, and otherwise "exact".
    """
    return (made.get("default") or default())._register(buffer, domains, access, extent)


def register_many(
    buffers: Iterable[object] | Mapping[Any, object],
    *,
    domains: Domains | None = None,
    access: Access | None = None,
    extent: Extent = "auto",
) -> RegistrationSet:
    """Register a sequence or a mapping of buffers, all or none, with the fewest pins."""
    return default().register_many(buffers, domains=domains, access=access, extent=extent)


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
    return default().alloc(
        nbytes,
        mem_type=mem_type,
        device=device,
        alignment=alignment,
        shared=shared,
        domains=domains,
        huge_pages=huge_pages,
        numa_node=numa_node,
        inherit=inherit,
        chunk_size=chunk_size,
        progress=progress,
    )


def attach(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Buffer:
    """Map the buffer that another process exported, and register it in `domains`."""
    return default().attach(key, device=device, domains=domains)


def attach_many(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Any:
    """Map an exported set: a list or a dict, as it was given to `register_many`."""
    return default().attach_many(key, device=device, domains=domains)


def share(buffer: object, group: object) -> "GroupViews":
    """Give each rank of an mpi4py or torch.distributed group a view of every rank's buffer."""
    return default().share(buffer, group)


def stats() -> Stats:
    """Return the cache's counters, and how much is pinned."""
    return default().stats()


def regions() -> list[RegionInfo]:
    """List what is pinned, open or idle, in address order."""
    return default().regions()


def flush() -> None:
    """Release every idle region."""
    default().flush()
