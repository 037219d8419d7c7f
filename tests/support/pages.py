"""Raw host pages, mapped and unmapped through libc."""

import ctypes
import mmap
import os
from pathlib import Path

import ucx_md
from ucx_md import MemoryType, Span

PAGE = mmap.PAGESIZE
MAP_FIXED, MAP_FIXED_NOREPLACE = 0x10, 0x100000
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_libc = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *arguments: int) -> int:
    """Call a libc function with integer arguments, without the GIL. A -1 raises OSError."""
    function = getattr(_libc, name)
    wide = name in ("mmap", "mremap", "malloc", "realloc", "sbrk", "read", "shmat")
    function.restype = ctypes.c_long if wide else ctypes.c_int
    result = function(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def map_at(address: int, length: int, flags: int = 0) -> int:
    return libc("mmap", address, length, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE | flags, -1, 0)


def host(address: int, length: int) -> Span:
    return Span(address, length, mem_type=MemoryType.HOST)


def anonymous(length: int) -> mmap.mmap:
    return mmap.mmap(-1, length, flags=_PRIVATE)


def address_of(buffer) -> int:
    return ucx_md.query(buffer).address


def mappings() -> list[tuple[int, int, str]]:
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return [(*(int(edge, 16) for edge in line[0].split("-")), line[1]) for line in lines]


class Pages:
    """Private pages that no Python object owns, in a mapping that merges with no neighbour."""

    def __init__(self, count: int, alignment: int = PAGE):
        self.count, self.length = count, count * PAGE
        self._size = self.length + alignment + PAGE
        self._base = libc("mmap", 0, self._size, 0, _PRIVATE, -1, 0)
        self._holes: set[int] = set()
        self.address = (self._base + alignment) & -alignment
        self.protect(0, count, mmap.PROT_READ | mmap.PROT_WRITE)

    def at(self, page: int) -> int:
        return self.address + page * PAGE

    def span(self, first: int = 0, end: int | None = None) -> Span:
        return host(self.at(first), ((self.count if end is None else end) - first) * PAGE)

    def protect(self, first: int, end: int, rights: int) -> None:
        libc("mprotect", self.at(first), (end - first) * PAGE, rights)

    def replace(self, first: int = 0, end: int | None = None) -> None:
        """Map new pages over these in one step, so that no other thread can take the address."""
        map_at(self.at(first), self.span(first, end).length, MAP_FIXED)

    def unmap(self, first: int = 0, end: int | None = None) -> None:
        libc("munmap", self.at(first), self.span(first, end).length)
        self.disown(first, end)

    def disown(self, first: int = 0, end: int | None = None) -> None:
        """Leave these pages out of the final unmap, as their address may have been reused."""
        self._holes.update(range(first, self.count if end is None else end))

    def __del__(self, munmap=_libc.munmap, word=ctypes.c_long, page=PAGE):
        start = self._base
        for end in [*map(self.at, sorted(self._holes)), self._base + self._size]:
            munmap(word(start), word(end - start))
            start = end + page
