"""What the tests of the registration core share: raw pages, a fake domain, threads, children."""

import ctypes
import itertools
import mmap
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import command
import doubles
import ucx_md
from ucx_md import Access, MdAttr, MdFlag, MemoryType, Span, _watcher

TESTS = Path(__file__).parent
PAGE = mmap.PAGESIZE
READ, WRITE, READ_WRITE = Access.READ, Access.WRITE, Access.READ | Access.WRITE
MAP_FIXED, MAP_FIXED_NOREPLACE = 0x10, 0x100000
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *arguments: int) -> int:
    """Call a function of words, without the GIL. -1 raises OSError."""
    function = getattr(_libc, name)
    wide = name in ("mmap", "mremap", "malloc", "realloc", "sbrk", "read")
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
        """Put new pages in the place of these, leaving no moment for anyone else to take it."""
        map_at(self.at(first), self.span(first, end).length, MAP_FIXED)

    def unmap(self, first: int = 0, end: int | None = None) -> None:
        libc("munmap", self.at(first), self.span(first, end).length)
        self.disown(first, end)

    def disown(self, first: int = 0, end: int | None = None) -> None:
        self._holes.update(range(first, self.count if end is None else end))

    def __del__(self, munmap=_libc.munmap, word=ctypes.c_long, page=PAGE):
        start = self._base
        for end in [*map(self.at, sorted(self._holes)), self._base + self._size]:
            munmap(word(start), word(end - start))
            start = end + page


@dataclass(frozen=True)
class Pin:
    number: int
    start: int
    end: int
    access: Access


class Fake(ucx_md.MemoryDomain):
    """Numbers its pins and keeps them in `live`. `on_pin` and `on_unpin` run first, if set."""

    _names = itertools.count()
    on_pin = on_unpin = None

    def __init__(self, *, types=("host",), cached=True, capacity=None, **attributes):
        # Exclusive domains of one name share their pins.
        self.name = f"fake{next(self._names)}"
        self.live: dict[int, Pin] = {}
        self.pins: list[Pin] = []
        self.faults: list[str] = []
        self.shutdowns = 0
        self._numbers = itertools.count()
        self._capacity = capacity
        self._attributes = {
            "flags": MdFlag.REG,
            "reg_mem_types": types,
            "cache_mem_types": types if cached else (),
            "reg_alignment": PAGE,
        } | attributes

    def describe(self):
        return MdAttr(**self._attributes)

    def pin(self, span, access):
        pin = Pin(next(self._numbers), span.address, span.address + span.length, access)
        if self.on_pin:
            self.on_pin(pin)
        if (pin.start | pin.end) % self.attr.reg_alignment or span.length > self.attr.max_reg:
            self.faults.append(f"{pin} is unaligned or too long")
        if self.attr.exclusive and any(
            other.start < pin.end and pin.start < other.end for other in self.live.copy().values()
        ):
            self.faults.append(f"{pin} overlaps another")
        if self._capacity is not None and len(self.live) >= self._capacity:
            raise ucx_md.OutOfMemoryError("the fake domain is full")
        self.pins.append(pin)
        self.live[pin.number] = pin  # no signal handler can run between this and the return
        return pin

    def unpin(self, handle):
        known = handle.number in self.live
        if self.on_unpin:
            self.on_unpin(handle)
        if known:
            del self.live[handle.number]
        else:
            self.faults.append(f"{handle} is unpinned twice")

    def shutdown(self):
        self.shutdowns += 1

    def ranges(self, pages: Pages) -> list[tuple[int, int]]:
        """List what is pinned, in pages."""
        return sorted(
            ((pin.start - pages.address) // PAGE, (pin.end - pages.address) // PAGE)
            for pin in self.live.copy().values()
        )


class Rig:
    """A context whose default is one fake domain. Its `with` ends by checking for leaks."""

    def __init__(self, domain: Fake | None = None, **options):
        self.domain = domain or Fake()
        self.context = ucx_md.Context(domains=[self.domain], **options)
        self.register, self.register_many = self.context.register, self.context.register_many
        self.stats = self.context.stats

    def pin_of(self, registration) -> Pin:
        (region,) = registration.regions(self.domain)
        return region.handle

    def touch(self, buffer, **options) -> Pin:
        """Register and close, and tell which pin served."""
        with self.register(buffer, **options) as registration:
            return self.pin_of(registration)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.context.flush()
        self.context.close()
        if kind is None:
            assert not self.domain.faults, self.domain.faults
            assert not self.domain.live, self.domain.live


def need_watcher() -> None:
    running, reason = _watcher.mode()
    if not running:
        pytest.skip(reason)


def eventually(condition, seconds: float = 20) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return bool(condition())


def storm(work, generator, count: int, longest: float) -> None:
    """Interrupt `work` at `count` random moments. It takes SIGALRM, so use it in a child."""
    armed, caught = False, 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    while caught < count:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, longest))
            for _ in range(20):
                work()
            armed = False
        except KeyboardInterrupt:
            armed = False
            caught += 1


def in_threads(count: int, work) -> list:
    """Run `work(index)` on several threads at once, and return the results."""
    start = threading.Barrier(count)

    def run(index):
        start.wait(60)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def in_fork(work) -> None:
    """Run `work` in a forked child, which must neither raise nor hang."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, from Python and from JAX
        pid = os.fork()
    if not pid:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            status = 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def in_child(work, *arguments, path: Path | None = None, **variables):
    """Run a test module's function in a new interpreter, and return the finished process."""
    program = (
        "import faulthandler, runpy, sys; faulthandler.dump_traceback_later(200, exit=True); "
        f"sys.path.append({str(TESTS)!r}); "
        f"runpy.run_path({work.__code__.co_filename!r})[{work.__name__!r}](*{arguments!r})"
    )
    return command.run(sys.executable, "-c", program, path=path, **variables)


def install(folder: Path, package: str, source: str, *entry_points: str) -> None:
    """Lay out a plugin of one module in a folder, as pip would."""
    (folder / f"{package}.py").write_text(source)
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(["[ucx_md.domains]", *entry_points, ""]))


def meddler() -> dict[str, str]:
    """Return the variables that put doubles/meddler.c between a child and the kernel."""
    library = doubles.build("libmeddler.so", [TESTS / "doubles" / "meddler.c"], ["-ldl"])
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def meddling(name: str) -> ctypes.c_int:
    """In such a child, return one of its switches or counters."""
    return ctypes.c_int.in_dll(_libc, f"meddler_{name}")
