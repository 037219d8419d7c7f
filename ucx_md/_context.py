"""A Context: default domains and a cache, with the package's calls as methods."""

import sys
from typing import TYPE_CHECKING, Any, Self

from ucx_md._base import loading
from ucx_md._base.types import MemInfo, MemoryType
from ucx_md._cache.context import ContextBase
from ucx_md._copy import blocks, buffers
from ucx_md._copy.transfer import Transfer
from ucx_md._domains.selection import Domains
from ucx_md._memory import allocation, like, pool
from ucx_md._memory.allocation import AllocOptions, Progress
from ucx_md._memory.buffer import Buffer
from ucx_md._views import reading

__all__ = ["Context", "flush_mappings", "share_layer"]

if TYPE_CHECKING:
    from ucx_md import _share as share_layer
else:
    # The sharing layer brings sockets, so it is imported only when a program first needs it.
    share_layer = loading.LazyModule("ucx_md._share")


def flush_mappings() -> None:
    """Close the idle mappings of other processes' memory, without loading the sharing layer."""
    if "ucx_md._share" in sys.modules:
        share_layer.flush()


class Context(ContextBase):
    """Default domains and a registration cache, with the module's calls as methods.

    - `domains`: those of calls that name none. Each buffer goes to the ones that register its type.
    - `cache`: False releases each region at its last `close()`.
    - `max_regions`, `max_bytes`: the most that the cache keeps idle, by default 8,192 regions and
      16 GiB. Open regions do not count, and no call is refused.

    An argument that is left out is read from its `UCXMD_` variable. The module-level calls share a
    default context, which the first call that needs it makes.
    """

    def query(self, buffer: object) -> MemInfo:
        """See `ucx_md.query`."""
        self._check_open()
        return reading.query(buffer)

    def alloc(
        self,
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
        progress: Progress | None = None,
    ) -> Buffer:
        """See `ucx_md.alloc`."""
        return allocation.alloc(self, nbytes, AllocOptions.among(locals()))

    def alloc_like(self, tree: object, **options: Any) -> Any:
        """See `ucx_md.alloc_like`."""
        return like.alloc_like(self.alloc, tree, options)

    def Pool(self, nbytes: int | str, **options: Any) -> pool.Pool:
        """Return a `ucx_md.Pool` of `nbytes`, with these `options`, that registers here."""
        return pool.Pool(nbytes, context=self, **options)

    def copy(self, dst: object, src: object, *, stream: object = None) -> Transfer:
        """See `ucx_md.copy`."""
        self._check_open()
        return buffers.copy(dst, src, stream=stream)

    def copy_blocks(self, dst: object, src: object, **arguments: Any) -> Transfer:
        """See `ucx_md.copy_blocks`."""
        self._check_open()
        return blocks.copy_blocks(dst, src, **arguments)

    def attach(self, key: bytes, *, device: int | None = None, domains: Domains = ()) -> Buffer:
        """See `ucx_md.attach`."""
        return share_layer.attach(self, key, device, domains)

    def attach_many(self, key: bytes, *, device: int | None = None, domains: Domains = ()) -> Any:
        """See `ucx_md.attach_many`."""
        return share_layer.attach_many(self, key, device, domains)

    @classmethod
    def _receive(cls, *message: bytes) -> Buffer:
        """Unpickle a Buffer, in the default context.

        As a method, this makes the pickle name a public class, and finding that loads the package.
        Importing only a private module would leave the table of callbacks empty.
        """
        return share_layer.receive(*message)

    def share(self, buffer: object, group: object) -> "share_layer.GroupViews":
        """See `ucx_md.share`."""
        return share_layer.share(self, buffer, group)

    def flush(self) -> None:
        """See `ucx_md.flush`."""
        self._flush()
        flush_mappings()

    def close(self) -> None:
        """Refuse new calls and release idle regions. What is open stays pinned until closed."""
        self._close()
        flush_mappings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
