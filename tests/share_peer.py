"""Other processes for the sharing tests, and the helpers that both sides use.

A test module gets the fixtures with `pytest_plugins = ["share_peer"]`, after importing it:
hence PYTEST_DONT_REWRITE.
"""

import ast
import contextlib
import ctypes
import gc
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import pytest

import ucx_md
from ucx_md import cuda

MIB = 1 << 20
CHUNK = 2 * MIB
FD, FABRIC = 1, 8


class Peer:
    """A process that runs code in a namespace that lasts, and returns its last expression."""

    def __init__(self, **env):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **env},
            )

    def start(self, code, **names):
        self._pipe.send((textwrap.dedent(code), names))

    def finish(self):
        assert self._pipe.poll(120), "the peer hangs"
        failed, value = self._pipe.recv()
        if failed:
            raise value
        return value

    def __call__(self, code, **names):
        self.start(code, **names)
        return self.finish()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def exit(self):
        self._pipe.close()
        return self.process.wait(60)


def _serve(pipe):
    space = {}
    with contextlib.suppress(EOFError):
        while True:
            code, names = pipe.recv()
            if not code:
                space.clear()
                gc.collect()
            space.update(globals() | space | names)
            pipe.send(_evaluate(ast.parse(code), space))


def _evaluate(tree, space):
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, "<peer>", "exec"), space)
        return False, last and eval(compile(ast.Expression(last.value), "<peer>", "eval"), space)
    except Exception as error:
        return True, error.with_traceback(None)


@pytest.fixture(scope="session")
def _residents():
    residents = Peer(), Peer()
    yield residents
    assert [each.exit() for each in residents] == [0, 0]


@pytest.fixture
def peer(_residents):
    """A process that many tests use in turn, because a CUDA context takes a second to make."""
    yield _residents[0]
    _residents[0]("")


@pytest.fixture
def other(_residents):
    """A second such process."""
    yield _residents[1]
    _residents[1]("")


@pytest.fixture
def spawn():
    """Start processes of this test's own, with extra environment variables."""
    with contextlib.ExitStack() as stack:

        def start(**env):
            started = Peer(**env)
            stack.callback(started.kill)
            return started

        yield start


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def stays(condition):
    return not eventually(lambda: not condition(), 0.15)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def memfd_mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:ucx_md")


def read(address, length):
    """Read host or GPU memory without the package's copy engine."""
    if cuda.identify(address, length) is None:
        return ctypes.string_at(address, length)
    data = bytearray(length)
    with cuda.context(address=address):
        cuda.call("cuMemcpyDtoH", data, address, length)
    return bytes(data)


def write(address, data):
    if cuda.identify(address, len(data)) is None:
        ctypes.memmove(address, data, len(data))
        return
    with cuda.context(address=address):
        cuda.call("cuMemcpyHtoD", address, data, len(data))
        cuda.call("cuCtxSynchronize")


def contents(buffer):
    return read(buffer.address, buffer.length)


def is_mapped(address):
    return cuda.identify(address, 1) is not None


def new_stream(device=0):
    with cuda.context(device):
        return int(cuda.call("cuStreamCreate", 1))


def _call_in(device, *call):
    with cuda.context(device):
        return cuda.call(*call)


class GpuMemory:
    """Memory of someone else's allocator. It is freed when this is collected."""

    address: int

    def _finally(self, *call):
        weakref.finalize(self, _call_in, self.device, *call).atexit = False

    def span(self, offset=0, length=None):
        length = self.size - offset if length is None else length
        return ucx_md.Span(self.address + offset, length, owner=self)


class Malloc(GpuMemory):
    def __init__(self, size=CHUNK, device=0, call=("cuMemAlloc",)):
        self.size, self.device = size, device
        self.address = int(_call_in(device, call[0], size, *call[1:]))
        _call_in(device, "cuCtxSynchronize")
        self._finally("cuMemFree", self.address)


class Vmm(GpuMemory):
    """A row of chunks in a larger reservation, as in torch's expandable segments."""

    def __init__(self, chunks=1, handle_type=FD, device=0):
        self.size, self.device, self._handle_type = chunks * CHUNK, device, handle_type
        room = self.size + 4 * CHUNK
        base = int(_call_in(device, "cuMemAddressReserve", room, 0, 0, 0))
        self.address = base + CHUNK
        for index in range(chunks):
            self._map(self.address + index * CHUNK)
        weakref.finalize(self, self._free, device, base, chunks).atexit = False

    @staticmethod
    def _free(device, base, chunks):
        for index in range(chunks):
            _call_in(device, "cuMemUnmap", base + (1 + index) * CHUNK, CHUNK)
        _call_in(device, "cuMemAddressFree", base, (chunks + 4) * CHUNK)

    def _map(self, address):
        cu = cuda.driver()
        properties, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = cu.CUmemAllocationHandleType(self._handle_type)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = self.device
        with cuda.context(self.device):
            handle = cuda.call("cuMemCreate", CHUNK, properties, 0)
            cuda.call("cuMemMap", address, CHUNK, 0, handle, 0)
            cuda.call("cuMemRelease", handle)
            cuda.call("cuMemSetAccess", address, CHUNK, [access], 1)

    def replace(self, index):
        """Put new memory at a chunk's address."""
        _call_in(self.device, "cuMemUnmap", self.address + index * CHUNK, CHUNK)
        self._map(self.address + index * CHUNK)


class Shared(GpuMemory):
    def __init__(self, size=CHUNK, mem_type="host"):
        self.buffer = ucx_md.alloc(size, mem_type=mem_type, shared=True, domains=())
        self.address, self.size = self.buffer.address, size


KINDS = {
    "host": Shared,
    "malloc": Malloc,
    "vmm": lambda size=CHUNK: Vmm(size // CHUNK),
    "own-vmm": lambda size=CHUNK: Shared(size, "cuda"),
}


def register(memory, offset=0, length=None):
    """Register with no pin that would count against the locked-memory limit."""
    return ucx_md.register(memory.span(offset, length), domains=())


class FileGroup:
    """What the package uses of an mpi4py communicator, over a folder."""

    def __init__(self, folder, rank, size):
        self._folder, self._rank, self._size, self._turn = Path(folder), rank, size, 0

    def Get_rank(self):
        return self._rank

    def Get_size(self):
        return self._size

    def Is_inter(self):
        return False

    def allgather(self, value):
        self._turn += 1
        paths = [self._folder / f"{self._turn}-{rank}" for rank in range(self._size)]
        partial = self._folder / f"partial-{self._rank}"
        partial.write_bytes(pickle.dumps(value))
        partial.rename(paths[self._rank])
        assert eventually(lambda: all(path.exists() for path in paths), 60), "a rank is missing"
        return [pickle.loads(path.read_bytes()) for path in paths]


if __name__ == "__main__":
    _serve(multiprocessing.connection.Connection(int(sys.argv[1])))
