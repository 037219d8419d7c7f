"""Map the memory that a key names. A process maps each allocation once for each GPU.

A mapping ends with its last reference, so releasing one takes no lock.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Generator
from typing import Any

from ucx_md import (
    DriverError,
    OutOfMemoryError,
    StaleError,
    UndoStack,
    UnreachableError,
    UnsupportedError,
    cuda,
    peers,
)
from ucx_md_cuda_ipc import _driver, _key, _vmm
from ucx_md_cuda_ipc._driver import Owned
from ucx_md_cuda_ipc._key import Chunk, Key
from ucx_md_cuda_ipc._shim import lib
from ucx_md_cuda_ipc._tables import WeakTable, new_lock

_IMPORT = "cuMemImportFromShareableHandle"


class Import:
    __slots__ = ("device", "mappings", "shift")

    def __init__(self, device: int, shift: int, mappings: tuple[object, ...] = ()) -> None:
        self.device = device
        self.shift = shift  # from the exporter's addresses to ours
        self.mappings = mappings


# Every live mapping of another process's memory, by id.
_imported: "WeakTable[int, _Opened | _Window]" = WeakTable()


class _Opened:
    """A cudaMalloc allocation of another process, mapped in the current context."""

    __slots__ = ("__weakref__", "_mapping", "_undo", "address", "size")

    def __init__(self, handle: bytes, size: int) -> None:
        with UndoStack() as self._undo:
            self._mapping = mapping = self._undo.call(
                lib.md_ipc_open, handle, undo=lib.md_ipc_close
            )
            if mapping.status:
                cuda.check("cuIpcOpenMemHandle", mapping.status)
            if size > mapping.size:
                raise UnreachableError(
                    f"the key was altered: its allocation has only {mapping.size} bytes"
                )
            self.address: int = mapping.address
            self.size = size
            _imported[id(self)] = self

    def has_ended(self) -> bool:
        """Tell whether the mapping went with its context."""
        return bool(lib.md_ipc_has_ended(self._mapping))


class _Window(_vmm.Reservation):
    """An address reservation that mirrors the exporter's.

    Each chunk is mapped at the offset that it has in the exporter, so buffers that share a chunk
    there share one mapping here.
    """

    def __init__(self, base: int, size: int, device: int) -> None:
        super().__init__(size, 0, device)
        _imported[id(self)] = self
        self.shift = self.address - base
        # A chunk is listed from before it is mapped until after it is unmapped. Its entry is None
        # until the GPU has access, and a dead reference once its last user has gone. Both mean
        # that the addresses are taken, but cannot be used.
        self._chunks: dict[Chunk, weakref.ref[Owned] | None] = {}

    def claim(self, chunks: tuple[Chunk, ...]) -> dict[Chunk, Owned] | None:
        """Return the mappings that this window already has of `chunks`.

        Return None if the window cannot serve them: they lie outside it, or an older chunk is still
        mapped at their addresses.
        """
        start, end = chunks[0].address, chunks[-1].end
        if not self.address <= start + self.shift <= self.address + self.size - (end - start):
            return None
        wanted, found = set(chunks), {}
        for chunk, reference in self._chunks.copy().items():
            if chunk.address < end and start < chunk.address + chunk.size:
                mapped = reference() if reference else None
                if mapped is None or chunk not in wanted:
                    return None
                found[chunk] = mapped
        return found

    def map(self, chunks: list[Chunk], handles: Generator[Any, None, None]) -> list[Owned]:
        """Map chunks, all or none. One call gives the GPU access to each row of adjacent ones."""
        mapped: list[Owned] = []
        rows: list[list[int]] = []
        try:
            for chunk, handle in zip(chunks, handles, strict=True):
                mapped.append(owned := Owned(self.device))
                owned.steps.push(functools.partial(self._forget, chunk))
                self._chunks[chunk] = None
                _vmm.map_chunk(owned, chunk.address + self.shift, chunk.size, handle)
                if rows and rows[-1][1] == chunk.address:
                    rows[-1][1] = chunk.end
                else:
                    rows.append([chunk.address, chunk.end])
            for start, end in rows:
                _vmm.grant_access(start + self.shift, end - start, self.device)
        except BaseException:
            handles.close()
            for owned in mapped:
                owned.close()
            raise
        self._chunks.update(zip(chunks, map(weakref.ref, mapped), strict=True))
        return mapped

    def has_ended(self) -> bool:
        return False  # VMM mappings belong to no context

    def _forget(self, chunk: Chunk) -> None:
        self._chunks.pop(chunk, None)


class _Peer:
    """The mappings of one exporting process on one GPU.

    Each peer has its own lock, so that one which does not answer delays no import from another.
    """

    def __init__(self) -> None:
        self.lock = new_lock()
        self.opened: WeakTable[Chunk, _Opened] = WeakTable()
        self.windows: WeakTable[int, _Window] = WeakTable()


_peers: WeakTable[tuple[bytes, int], _Peer] = WeakTable()
_peers_lock = new_lock()


def is_imported(address: int) -> bool:
    for each in _imported.values():
        if 0 <= address - each.address < each.size and not each.has_ended():
            return True
    return False


def open_key(key: Key, device: int | None, fabric: bool | None) -> Import:
    local = peers.is_local(key.origin)
    if not local and (key.kind == _key.LEGACY or not key.handles):
        peers.require_local(key.origin)
    gpus = _driver.uuids()
    home = gpus.index(key.gpu) if key.gpu in gpus else None
    if device is None and home is None and local:
        raise UnreachableError(
            f"the memory is on GPU-{key.gpu.hex()}, which this process does not see; add it to "
            "CUDA_VISIBLE_DEVICES, or pass device= to reach it as a peer"
        )
    with cuda.context(home if device is None else device) as device:
        if home not in (None, device) and not cuda.call("cuDeviceCanAccessPeer", device, home):
            raise UnreachableError(
                f"the memory is on GPU {home}, to which GPU {device} has no peer access; "
                f"attach it with device={home}"
            )
        if key.origin == peers.origin() and (key.kind == _key.LEGACY or home == device):
            return _own(key, home, device)
        with _peers_lock:
            name = key.origin, device
            if (peer := _peers.get(name)) is None:
                peer = _peers[name] = _Peer()
        try:
            with peer.lock:
                if key.kind == _key.LEGACY:
                    return _open_legacy(peer, key, device)
                by_fd = local and bool(key.ticket) and not (fabric and key.handles)
                return _open_vmm(peer, key, device, by_fd)
        except (DriverError, UnsupportedError) as error:
            raise UnreachableError(
                f"GPU {device} cannot map the exporter's memory ({error}): the exporter has freed "
                "it or exited, or the two processes cannot reach each other's GPUs"
            ) from error


def _own(key: Key, home: int | None, device: int) -> Import:
    """Open a key that this process packed, by using its addresses as they are.

    The driver refuses to open a handle in the process that made it.
    """
    if any(_driver.buffer_id(chunk.address) != chunk.buffer_id for chunk in key.chunks):
        raise StaleError(f"the key is stale: the memory at {key.chunks[0].address:#x} was freed")
    for chunk in key.chunks:
        if tuple(map(int, cuda.call("cuMemGetAddressRange", chunk.address))) != chunk[:2]:
            raise UnreachableError("the key was altered: its allocation has another size")
    if home != device:
        owner = cuda.driver().CUcontext(_driver.attributes(key.chunks[0].address, "CONTEXT")[0])
        try:
            cuda.call("cuCtxEnablePeerAccess", owner, 0)
        except DriverError as error:
            if error.code != cuda.driver().CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
                raise
    return Import(device, 0)


def _open_legacy(peer: _Peer, key: Key, device: int) -> Import:
    (chunk,) = key.chunks
    opened = peer.opened.get(chunk)
    if opened is None or opened.has_ended():
        opened = peer.opened[chunk] = _Opened(key.handles[0], chunk.size)
    return Import(device, opened.address - chunk.address, (peer, opened))


def _open_vmm(peer: _Peer, key: Key, device: int, by_fd: bool) -> Import:
    for window in peer.windows.values():
        if (mapped := window.claim(key.chunks)) is not None:
            break
    else:
        first, last, mapped = key.chunks[0], key.chunks[-1], {}
        try:
            window = _Window(*key.reservation, device)
        except OutOfMemoryError:
            window = _Window(first.address, last.end - first.address, device)
        peer.windows[id(window)] = window
    missing = [index for index, chunk in enumerate(key.chunks) if chunk not in mapped]
    handles = _by_descriptor(key, missing) if by_fd else _by_fabric(key, missing)
    try:
        new = window.map([key.chunks[index] for index in missing], handles)
    except BaseException:
        # Drop the references, or the traceback would keep the chunks mapped.
        mapped.clear()
        raise
    return Import(device, window.shift, (peer, *mapped.values(), *new))


def _by_descriptor(key: Key, indices: list[int]) -> Generator[Any, None, None]:
    """Yield a handle to each of these chunks, which is valid until the next is asked for."""
    with contextlib.closing(peers.fetch(key.ticket, indices)) as descriptors:
        for fd in descriptors:
            held = UndoStack()
            try:
                yield _vmm.take_handle(held, _IMPORT, fd, _vmm.handle_types()[0])
            finally:
                os.close(fd)
                held.close()


def _by_fabric(key: Key, indices: list[int]) -> Generator[Any, None, None]:
    """Like `_by_descriptor`, through the fabric handles in the key."""
    for index in indices:
        held = UndoStack()
        data = ctypes.create_string_buffer(key.handles[index], _driver.HANDLE_BYTES)
        try:
            yield _vmm.take_handle(held, _IMPORT, ctypes.addressof(data), _vmm.handle_types()[1])
        except (DriverError, UnsupportedError) as error:
            raise UnreachableError(
                f"the fabric handle does not open ({error}): its memory was freed, or this process "
                f"is not on the exporter's channel; {_vmm.IMEX}"
            ) from error
        finally:
            held.close()
