"""The system calls behind page locks, and what the kernel tells of mappings."""

import ctypes
import errno
import fcntl
import mmap
import struct

_MS_ASYNC, _MS_INVALIDATE = 1, 2
_MLOCK_ONFAULT, _MADV_POPULATE_READ = 1, 22
# Linux 6.11's PROCMAP_QUERY, asked for the mapping at an address or else the next one. The fields
# are the structure's size, the flags, the address, and the mapping's start and end.
_PROCMAP_QUERY, _COVERING_OR_NEXT, _QUERY = 0xC0686611, 0x10, struct.Struct("5Q64x")
FEW_PAGES = 64 * mmap.PAGESIZE  # up to here, working page by page is cheaper than asking

_libc = ctypes.CDLL(None, use_errno=True)
# This call keeps the GIL, so no other thread runs between a check and the call that depends on it.
munlock_holding_gil = ctypes.PyDLL(None).munlock
munlock_holding_gil.argtypes = ctypes.c_void_p, ctypes.c_size_t


def call(function: str, start: int, end: int, *flags: int) -> int:
    """Return 0 or the error number."""
    failed = getattr(_libc, function)(ctypes.c_void_p(start), ctypes.c_size_t(end - start), *flags)
    return ctypes.get_errno() if failed else 0


def lock(start: int, end: int, writable: bool) -> int:
    """Lock pages and bring them in. Return 0 or the error number.

    A plain mlock brings writable pages in as a write would, which copies those of a private file
    mapping into anonymous memory. Since Linux 5.14 they can be brought in as a read would.
    """
    if (
        not writable
        and hasattr(_libc, "mlock2")
        and not call("mlock2", start, end, _MLOCK_ONFAULT)
        and not call("madvise", start, end, _MADV_POPULATE_READ)
    ):
        return 0
    return call("mlock", start, end)


def is_mapped(start: int, end: int) -> bool:
    return call("msync", start, end, _MS_ASYNC) != errno.ENOMEM


def has_locked_page(start: int, end: int) -> bool:
    return call("msync", start, end, _MS_INVALIDATE) == errno.EBUSY


def query_mappings(start: int, end: int) -> list[tuple[int, int]] | None:
    """List the parts of a range, one for each mapping. Return None if the kernel has no query."""
    parts = []
    try:
        with open("/proc/self/maps", "rb", buffering=0) as maps:
            while start < end:
                query = _QUERY.pack(_QUERY.size, _COVERING_OR_NEXT, start, 0, 0)
                *_, low, high = _QUERY.unpack(fcntl.ioctl(maps, _PROCMAP_QUERY, query))
                if low < end:
                    parts.append((max(low, start), min(high, end)))
                start = high
    except OSError as error:
        _reraise_interrupt(error)
        return None
    return parts


def _read_mappings(start: int, end: int) -> list[tuple[int, int]] | None:
    """The same, from the list of all mappings. Return None if that cannot be opened."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = maps.readlines()
    except OSError as error:
        _reraise_interrupt(error)
        return None
    edges = ([int(edge, 16) for edge in line.split()[0].split(b"-")] for line in lines)
    return [(max(low, start), min(high, end)) for low, high in edges if low < end and start < high]


def _reraise_interrupt(error: OSError) -> None:
    """Raise an error that has a frame below the caller's: a signal handler's, not the kernel's."""
    if error.__traceback__ and error.__traceback__.tb_next:
        raise error


def uniform_parts(start: int, end: int) -> list[tuple[int, int]]:
    """Cut a range so that no part crosses the edge of a mapping. Holes may be left out."""
    if end - start > mmap.PAGESIZE and (parts := query_mappings(start, end)) is not None:
        return parts
    if end - start > FEW_PAGES and (parts := _read_mappings(start, end)) is not None:
        return parts
    return [(page, page + mmap.PAGESIZE) for page in range(start, end, mmap.PAGESIZE)]
