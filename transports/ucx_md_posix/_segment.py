"""Create and map the memfds that processes share.

A segment is unmapped when its last reference goes, so releasing one needs no lock.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref

from ucx_md import DriverError, Error, OutOfMemoryError, UndoStack, UnreachableError, limits, peers

_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE = 0, 0x10, 0x4000
# Portable builds of Python lack these names, and os.memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4
_MOST_ALIGNMENT = 1 << 30

# The mmap module cannot align a mapping, and keeps a second descriptor for each.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t] * 2


def _failure(error: OSError, size: int) -> Error:
    operation = f"mapping {limits.format_size(size)} of shared host memory"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return limits.descriptors_exceeded(f"{operation} (one Pool serves many buffers)")
    if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG):
        if (named := limits.ram_exceeded(operation, size)).limit == "mappings":
            return named
        return OutOfMemoryError(
            f"{operation} failed: {error.strerror}; ask for less, or raise ulimit -v or ulimit -f",
            requested=size,
            limit="ram",
        )
    return DriverError(f"{operation} failed: {error.strerror}", code=error.errno)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Segment:
    """An aligned mapping of a memfd. It is placed in a reservation that has room to align it."""

    def __init__(self, fd: int, size: int, alignment: int) -> None:
        room = size + max(alignment - mmap.PAGESIZE, 0)
        self._undo = UndoStack()
        reserve = 0, room, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_NORESERVE, -1, 0
        start = _checked(
            self._undo.call(
                _libc.mmap, *reserve, undo=lambda at: at == -1 or _libc.munmap(at, room)
            )
        )
        self.address = start + -start % alignment
        self.size = size
        both = mmap.PROT_READ | mmap.PROT_WRITE
        _checked(_libc.mmap(self.address, size, both, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))


class _File:
    """A descriptor that stays open while a request for it is being served."""

    def __init__(self) -> None:
        self._undo, flags = UndoStack(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING
        self.fd = _checked(self._undo.call(_libc.memfd_create, b"ucx_md", flags, undo=_libc.close))
        _files.add(weakref.ref(self, _files.discard))

    def duplicate(self, index: int) -> int:
        return os.dup(self.fd)


# A forked child closes its copies of the descriptors. It never serves its parent's exports, and a
# descriptor would keep the memory allocated even if the child has no mapping of it.
_files: set[weakref.ref[_File]] = set()


def _close_inherited_files() -> None:
    while _files:
        if (file := _files.pop()()) is not None:
            _libc.close(file.fd)


os.register_at_fork(after_in_child=_close_inherited_files)


class OwnSegment(Segment):
    """A segment that this process allocated, and can offer to its peers."""

    def __init__(self, length: int, alignment: int) -> None:
        size = length + -length % mmap.PAGESIZE
        # Check first, because the kernel grants a memfd of any size, and kills the process when the
        # pages are touched.
        limits.check_ram("a shared allocation", size)
        # At most one offer. `setdefault` lets racing threads agree on it without a lock.
        self._offers: dict[None, peers.Offer] = {}
        self._file: _File | None = None
        try:
            self._file = _File()
            os.ftruncate(self._file.fd, size)
            fcntl.fcntl(self._file.fd, _F_ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
            super().__init__(self._file.fd, size, alignment)
        except OSError as error:
            self._file = None
            if error.errno is None:  # not the system's, such as a signal handler's TimeoutError
                raise
            raise _failure(error, size) from None

    def offer(self) -> bytes:
        """Return the ticket for the memfd."""
        if not self._offers:
            assert self._file is not None
            self._offers.setdefault(None, peers.Offer(self._file.duplicate))
        return self._offers[None].ticket

    def withdraw(self) -> bytes:
        """Stop offering the memfd and drop the reference to it. Return its ticket, if any."""
        self._file = None
        if not self._offers:
            return b""
        self._offers[None].close()
        return self._offers[None].ticket


def import_segment(fd: int, base: int) -> Segment:
    """Map a peer's memfd, and close the descriptor.

    The mapping gets the alignment of `base`, which is the segment's address in the peer.
    """
    size = 0
    try:
        try:
            # Accept only a memfd that is sealed against shrinking. The peer could truncate any
            # other, and so kill this process with SIGBUS.
            if fcntl.fcntl(fd, _F_GET_SEALS) & _SEAL_SHRINK:
                size = os.fstat(fd).st_size
        except OSError as error:
            if error.errno is None:
                raise
        if not size:
            raise UnreachableError("the exporter sent something other than a sealed memfd")
        return Segment(fd, size, min(base & -base or 1, _MOST_ALIGNMENT))
    except OSError as error:
        if error.errno is None:
            raise
        raise _failure(error, size) from None
    finally:
        os.close(fd)
