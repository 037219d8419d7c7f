"""`SharedEvent`: a CUDA event that orders one process's streams after another's."""

import ctypes
from typing import Any, Self

from ucx_md._base.errors import DriverError, InvalidParamError, StaleError, UnreachableError
from ucx_md._base.types import MemoryType
from ucx_md._cuda import constants, cuda, streams
from ucx_md._native import core
from ucx_md._share import attaching, keys, offers
from ucx_md._share.links import ExportLease


class _Native:
    """The driver's event.

    An imported event keeps a lease on its export, because using it is undefined once the exporter
    has destroyed the original.
    """

    def __init__(
        self, device: int, function: str, argument: object, lease: ExportLease | None = None
    ) -> None:
        self.device, self.generation = device, core.generation()
        self._undo = core.UndoStack()
        if lease:
            self._undo.push(lease.release)
        events = cuda.undo_stack(self._undo, device)
        self.event = cuda.create(events, function, argument, undo=cuda.driver().cuEventDestroy)
        self.is_gone = cuda.watch_context(int(cuda.call("cuCtxGetCurrent")))


class SharedEvent:
    """A CUDA event that other processes can attach, to order later reads and writes.

    It is made on the GPU `device`, by default the one in use. Either side may record it. A wait is
    for the latest record before the call, so tell the other side once `record` has returned;
    neither side's CPU waits for the GPU.

    A stream is one of torch, CuPy or cuda.core, or a handle. The default is the legacy stream.
    """

    _native: _Native | None = None
    _entry: offers.Entry | None = None
    _key: bytes | None = None

    def __init__(self, device: int | None = None) -> None:
        with cuda.context(device) as ordinal:
            self._native = _Native(
                ordinal, "cuEventCreate", constants.EVENT_NO_TIMING | constants.EVENT_INTERPROCESS
            )

    def _open(self) -> _Native:
        native = self._native
        if native is None:
            raise InvalidParamError("the SharedEvent is closed")
        if native.generation != core.generation():
            raise StaleError("the SharedEvent belongs to the parent process")
        if native.is_gone():
            raise StaleError(
                "the SharedEvent ended when its CUDA context was reset or destroyed; "
                "make or attach it again"
            )
        return native

    def export(self) -> bytes:
        """Return a key for `SharedEvent.attach`, good until `close` or `ucx_md.unexport`."""
        native = self._open()
        entry = self._entry
        if entry is not None and entry.open:
            entry.keep_reachable()
        elif entry is not None or self._key is None:
            with cuda.context(native.device):
                handle = cuda.call("cuIpcGetEventHandle", native.event)
            data = cuda.uuid(native.device) + cuda.to_bytes(handle, constants.HANDLE_BYTES)
            self._entry = offers.Entry(kept=native)
            ticket = self._entry.ticket
            segment = keys.Segment(0, 0, native.device, MemoryType.CUDA, "", data)
            self._key = keys.encode(keys.Key(keys.Form.EVENT, ticket, [segment]))
        assert self._key is not None
        return self._key

    @classmethod
    def attach(cls, key: bytes) -> Self:
        """Open the event that has this `key`, on the GPU that it was made for."""
        parsed = attaching.read(key, "SharedEvent.attach()")
        size = constants.UUID_BYTES + constants.HANDLE_BYTES
        if [len(each.data) for each in parsed.segments] != [size]:
            raise keys.altered("it holds no event")
        self = cls.__new__(cls)
        self._key = bytes(key)
        # The driver refuses to open a handle in the process that made it.
        own = getattr(offers.find(parsed.ticket), "kept", None)
        self._native = own if isinstance(own, _Native) else _import(parsed)
        return self

    def record(self, stream: object = None) -> None:
        """Mark the work that is queued so far on `stream`, which must be of the event's GPU."""
        native = self._open()
        if (device := streams.device(stream)) not in (None, native.device):
            raise InvalidParamError(
                f"cannot record an event of GPU {native.device} on a stream of GPU {device}; "
                f"make a SharedEvent({device}) for that"
            )
        with cuda.context(native.device):
            cuda.call("cuEventRecord", native.event, _stream(stream))

    def wait(self, stream: object = None) -> None:
        """Make what is queued on `stream`, of any GPU, from now on wait for the latest record.

        A default stream that does not name its GPU waits on both the event's GPU and the thread's
        current one.
        """
        native, handle, named = self._open(), _stream(stream), streams.device(stream)
        devices = {native.device if named is None else named}
        # A default stream has the same handle on every GPU. So if the stream names no GPU, make it
        # wait on both that may be meant: the event's GPU and the thread's current one.
        unnamed_default = named is None and int(handle) <= constants.PER_THREAD_STREAM
        if unnamed_default and int(cuda.call("cuCtxGetCurrent")):
            devices.add(int(cuda.call("cuCtxGetDevice")))
        for device in devices:
            with cuda.context(device):
                cuda.call("cuStreamWaitEvent", handle, native.event, 0)

    def synchronize(self) -> None:
        """Wait on this thread for the latest record."""
        native = self._open()
        with cuda.context(native.device):
            cuda.call("cuEventSynchronize", native.event)

    def close(self) -> None:
        """Refuse new calls and new importers. Those who have attached keep the event."""
        entry, self._entry, self._native = self._entry, None, None
        if entry is not None:
            entry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(stream: object) -> Any:
    return cuda.driver().CUstream(
        constants.LEGACY_STREAM if stream is None else streams.handle(stream)
    )


def _import(key: keys.Key) -> _Native:
    packed = key.segments[0].data
    gpu, data = packed[: constants.UUID_BYTES], packed[constants.UUID_BYTES :]
    lease = ExportLease(key.ticket, lambda _: None)
    try:
        lease.acquire()
        home = next((each for each in range(cuda.device_count()) if cuda.uuid(each) == gpu), None)
        handle = cuda.driver().CUipcEventHandle()
        ctypes.memmove(handle.getPtr(), data, constants.HANDLE_BYTES)
        with cuda.context(home) as device:
            return _Native(device, "cuIpcOpenEventHandle", handle, lease)
    except BaseException as error:
        lease.release()
        if isinstance(error, DriverError):
            raise UnreachableError(f"the exporter's event does not open ({error})") from error
        raise
