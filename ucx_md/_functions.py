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
    """Pin a buffer, and return a `Registration` that keeps it alive until it is closed.

    - `buffer`: anything with the buffer protocol, DLPack or the CUDA array interface, or a `Span`.
      A strided view registers from its lowest byte to its highest. An empty buffer reaches no
      domain.
    - `domains`: names or `MemoryDomain` objects. The buffer is pinned in all of them or in none.
      The default is `cuda_copy` for CUDA memory, and for host memory where a GPU is usable; else
      `host`; and for another type, the plugin that detects it.
    - `access`: `Access` flags. The default is `READ`, plus `WRITE` if the buffer is writable.
      Remote rights give a `UsageWarning` if none of the domains gives a remote key.
    - `extent`: "exact" pins the buffer's own bytes, and "owner" its whole base array or storage.
      "auto" means "owner" for a CUDA host pin, so that other libraries can still copy the base, and
      otherwise "exact". A view whose base is hidden, as behind DLPack, counts as its own base.
    - `inherit`: False leaves a host buffer out of forked children while the registration is open
      and `valid`.

    Memory that cannot be pinned as asked raises. Before `cuda_copy`, `host` or `ib` pins 32 MiB or
    more, the pages that are not in RAM are faulted in, on as many threads as `alloc` uses and on
    the caller's NUMA node. That needs Linux 5.14, only reads a file's pages, and is left out if the
    pin would exceed a memory limit.

    `inherit=False` has these limits:

    - Only pages that have nothing but the buffer's bytes are left out, whatever the `extent`. So
      the partial pages at its ends are inherited, and so is a view with gaps. A set's members that
      touch count as one buffer.
    - A child never frees such a buffer. If it is a `Span` of `malloc`'s memory, the child must not
      either. With `domains=()`, a `Span` needs an owner, or it is inherited.
    - Each range takes two mappings during a fork. Ranges that would take over half of those that
      `vm.max_map_count` has left are inherited.
    - A fork clears the program's own `MADV_WIPEONFORK` on those pages, and in a private file
      mapping its `MADV_DONTFORK`. So before Linux 5.12, do not pass it for a private file mapping
      that `ib` has pinned.
    - A fork from C does not check owners, so it may still leave out a storage that was resized
      since the background thread's last round.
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
    """Register all the buffers of a tree or none, with the fewest pins, as a `RegistrationSet`.

    `buffers` is any tree but a single buffer, such as a state dict or a list. `domains`, `access`,
    `extent` and `inherit` are as for `register`.

    Views that overlap, or touch once aligned, share one pin, unless a page of some other owner lies
    between them. With `extent="auto"` so do views of one array with small gaps between them (up to
    64 KiB, or three times the next view), unless a peer could reach the gaps. Nothing merges across
    GPU allocations.
    """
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
    """Return a `Buffer` of new memory that is aligned, resident and registered.

    - `nbytes`: its size. Host memory is rounded up to a page or to `reg_alignment`, and starts as
      zeros.
    - `mem_type`: "host", "cuda", "cuda-managed", or a type that a plugin allocates.
    - `device`: the GPU, by default the one in use. For host memory, the GPU to be near and to pin
      with.
    - `alignment`: a power of two, which is raised to 256 and to each domain's `reg_alignment`. Host
      memory starts on a page.
    - `shared`: whether `export()` can hand the memory to another process.
    - `domains`: where to register it, with the default of `register`. `()` gives unpinned memory,
      as does `shared=True` without a GPU.
    - `huge_pages`: whether to use transparent huge pages; by default `UCXMD_HUGE_PAGES`, or else
      where they are available. True warns if the kernel has them off, or has too few free for half
      of the memory. Shared memory gets them even where `shmem_enabled` is `never` (by
      `MADV_COLLAPSE`, from Linux 6.1), but not where it is `deny`.
    - `numa_node`: by default the GPU's node is preferred. A number is binding: the pages go there,
      or the call raises.
    - `inherit`: False leaves host memory out of forked children.
    - `chunk_size`: the most host memory that an exclusive domain, such as `cuda_copy`, pins in one
      piece; 64 GiB by default. Other domains pin the whole.
    - `progress`: called as `progress(done, total)`, in bytes, after each chunk. If it raises, all
      is undone.

    Host memory is faulted in by as many threads as the affinity mask and the cgroup's CPU quota
    allow. That goes chunk by chunk, except that shared memory which must be collapsed into huge
    pages is all faulted in first. RAM and the cgroup's limit are checked before any page is
    touched, and again as a large allocation proceeds; reclaimable cache counts as free, and swap
    does not.

    A failure or Ctrl-C at any step unpins and frees everything. Ctrl-C takes effect when the driver
    has finished the chunk in hand.
    """
    return allocation.alloc(default(), nbytes, allocation.AllocOptions.among(locals()))


def alloc_like(tree: object, **options: Any) -> Any:
    """Return a tree like `tree`, such as a state dict, whose buffers lie in one new allocation.

    `options` are those of `alloc`. No values are copied: that is `copy(result, tree)`.

    - A torch tensor or parameter gives a tensor with a storage of just its own bytes, so that
      `torch.save` writes each byte once.
    - A NumPy array gives an array of the same dtype, if the new memory is host memory.
    - Any other buffer gives a `Buffer`. For a type that a `Buffer` cannot have, such as a record,
      it is `uint8` in C order, with one more dimension for an element's bytes.
    - Tied leaves give one leaf, in each of their places. Leaves that only overlap get separate
      memory. A plain leaf stays as it is.
    - Named tuples, `defaultdict` and `OrderedDict` keep their type, and a state dict its
      `_metadata`. Any other container becomes a `dict`, `list` or `tuple`.

    Dense strides, such as a transpose's or `channels_last`, are kept; a sliced, reversed or
    broadcast leaf gets C order. Each leaf starts at a multiple of `alignment`. In an allocation
    over `chunk_size`, a leaf may cross a seam. The memory is released when the last leaf dies.
    """
    return like.alloc_like(alloc, tree, options)


def attach(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Buffer:
    """Map the buffer that another process of this machine exported, as a `Buffer`.

    - `key`: what `export()` returned there.
    - `device`: by default the GPU with the exporter's UUID, whatever its ordinal here. Name another
      GPU to reach the memory by peer access. `Buffer.device` and `query` then name that GPU, and
      only its kernels may use the address.
    - `domains`: where to register the mapping while it is viewed. `["cuda_copy"]` pins shared host
      memory for CUDA. Attach a wider range before a narrower one inside it, because another
      library's copy cannot cross from one pin into the next.

    The result has the exported shape, strides and dtype. If a reversed view was exported, read it
    with NumPy: `torch.from_dlpack` aborts the process on negative strides.

    Each allocation is mapped once in a process, by one call to the driver; neighbours in VMM memory
    are passed and mapped as one row of chunks. A mapping with no views stays for the next `attach`
    until a quarter of a second after its export has ended, or until `flush()`. The context's
    `cache`, `max_regions` and `max_bytes` bound such mappings too. An export whose memory its owner
    has unmapped counts as ended, within about a second.

    Raises `StaleError` if the export has ended, and `UnreachableError` if the exporter is gone or
    does not answer within five seconds.
    """
    return share_layer.attach(default(), key, device, domains)


def attach_many(key: bytes, *, device: int | None = None, domains: Domains = ()) -> Any:
    """Map an exported set: the tree that `register_many` was given, with Buffers in it.

    `key`, `device` and `domains` are as for `attach`.

    The tree keeps its order, its names (`str` or `int`), its tied leaves, and its plain leaves as
    they were when it was registered. Containers arrive as plain `dict`, `list` and `tuple`, and a
    flat sequence as a `list`. NumPy's scalars arrive as Python's; other numbers, such as a
    `Fraction` or an integer of over 2,048 bits, cannot be exported.

    Given `buffer.__dlpack__()` in place of the buffer, `torch.from_dlpack` skips a stream handshake
    that takes several microseconds a tensor, and that attached memory does not need.
    """
    return share_layer.attach_many(default(), key, device, domains)


def share(buffer: object, group: object) -> "share_layer.GroupViews":
    """Give each rank a view of every rank's `buffer`, as `GroupViews`.

    `group` is an mpi4py communicator or a `torch.distributed` group. Every rank makes the call, and
    if one fails, all raise. GPU views are mapped for the GPU of the rank's own buffer, where that
    has peer access.

    Across machines the buffers must be GPU memory with fabric handles, such as that of
    `alloc(mem_type="cuda", shared=True)`, and the ranks need an IMEX channel.
    """
    return share_layer.share(default(), buffer, group)


def export(source: object) -> bytes:
    """Implement the `export` methods of registrations and Buffers."""
    return share_layer.export(source)


def reduce(buffer: Buffer) -> object:
    """Implement `Buffer.__reduce__`."""
    return Context._receive, share_layer.send(buffer)


def unexport(key: bytes) -> None:
    """End the export of this process that has this `key`, and leave what was exported open.

    Importers keep their views. Exporting the same object again gives a new key. The call does
    nothing if the export has already ended.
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
    """Return the default context's `Stats`: the cache's counters, and how much is pinned."""
    return default().stats()


def regions() -> list[RegionInfo]:
    """List what the default context has pinned, open or idle, as `RegionInfo` in address order."""
    return default().regions()


def flush() -> None:
    """Release the default context's idle regions, and idle mappings of other processes' memory.

    It waits until the domains have unpinned them.
    """
    default()._flush()
    flush_mappings()
