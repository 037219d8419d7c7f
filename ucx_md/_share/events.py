"""`SharedEvent`: a CUDA event that orders one process's streams after another's."""

import ctypes
from typing import Any, Self

from ucx_md import _constants, _core, _cuda, _streams
from ucx_md._errors import DriverError, InvalidParamError, StaleError, UnreachableError
from ucx_md._per_process import PerProcess
from ucx_md._share import attaching, keys, offers, tickets
from ucx_md._share.links import Hold
from ucx_md._types import MemoryType

# By secret: the driver refuses to open a process's own handle.
_exported: PerProcess[dict[bytes, "_Native"]] = PerProcess(dict)


class _Native:
    """The driver's event. An imported one holds its exporter's, without which it is undefined."""

    def __init__(
        self, device: int, function: str, argument: object, hold: Hold | None = None
    ) -> None:
        self.device, self.generation = device, _core.generation()
        self._undo = _core.UndoStack()
        if hold:
            self._undo.push(hold.release)
        events = _cuda.undo_stack(self._undo, device)
        self.event = _cuda.create(events, function, argument, undo=_cuda.driver().cuEventDestroy)


class SharedEvent:
    """A CUDA event that other processes can attach, to order later reads and writes.

    Either side may record it. A wait is for the latest record before the call, so tell the
    other side once `record` has returned; neither side's CPU waits for the GPU.
    """

    _native: _Native | None = None
    _entry: offers.Entry | None = None
    _key: bytes | None = None

    def __init__(self, device: int | None = None) -> None:
        with _cuda.context(device) as ordinal:
            self._native = _Native(
                ordinal, "cuEventCreate", _constants.EVENT_NO_TIMING | _constants.EVENT_INTERPROCESS
            )

    def _open(self) -> _Native:
        native = self._native
        if native is None:
            raise InvalidParamError("the SharedEvent is closed")
        if native.generation != _core.generation():
            raise StaleError("the SharedEvent belongs to the parent process")
        return native

    def export(self) -> bytes:
        """Return a key for `SharedEvent.attach`, good until its maker closes the event."""
        native = self._open()
        if self._key is None:
            with _cuda.context(native.device):
                handle = _cuda.call("cuIpcGetEventHandle", native.event)
            data = _cuda.uuid(native.device) + _cuda.to_bytes(handle, _constants.HANDLE_BYTES)
            self._entry = offers.Entry(kept=native)
            ticket = tickets.Ticket.unpack(self._entry.ticket)
            _exported()[ticket.secret] = native
            segment = keys.Segment(0, 0, native.device, MemoryType.CUDA, "", data)
            self._key = keys.encode(keys.Key(keys.Form.EVENT, ticket, [segment]))
        return self._key

    @classmethod
    def attach(cls, key: bytes) -> Self:
        """Open an exported event, on the GPU that it was made for."""
        parsed = attaching.read(key, "SharedEvent.attach()")
        if [len(each.data) for each in parsed.segments] != [
            _constants.UUID_BYTES + _constants.HANDLE_BYTES
        ]:
            raise keys.altered("it holds no event")
        self = cls.__new__(cls)
        self._key = bytes(key)
        self._native = _exported().get(parsed.ticket.secret) or _import(parsed)
        return self

    def record(self, stream: object = None) -> None:
        """Mark all that is queued on a stream of the event's GPU; by default the legacy one."""
        native = self._open()
        if (device := _streams.device(stream)) not in (None, native.device):
            raise InvalidParamError(
                f"cannot record an event of GPU {native.device} on a stream of GPU {device}; "
                f"make a SharedEvent({device}) for that"
            )
        with _cuda.context(native.device):
            _cuda.call("cuEventRecord", native.event, _stream(stream))

    def wait(self, stream: object = None) -> None:
        """Make what is queued on a stream, of any GPU, from now on wait for the latest record."""
        native, handle, named = self._open(), _stream(stream), _streams.device(stream)
        devices = {native.device if named is None else named}
        # A default stream has the same handle on every GPU, so both that may be meant wait.
        unnamed_default = named is None and int(handle) <= _constants.PER_THREAD_STREAM
        if unnamed_default and int(_cuda.call("cuCtxGetCurrent")):
            devices.add(int(_cuda.call("cuCtxGetDevice")))
        for device in devices:
            with _cuda.context(device):
                _cuda.call("cuStreamWaitEvent", handle, native.event, 0)

    def synchronize(self) -> None:
        """Wait on this thread for the latest record."""
        native = self._open()
        with _cuda.context(native.device):
            _cuda.call("cuEventSynchronize", native.event)

    def close(self) -> None:
        """Refuse new calls and new importers. Those who have attached keep the event."""
        entry, self._entry, self._native = self._entry, None, None
        if entry is not None:
            _exported().pop(tickets.Ticket.unpack(entry.ticket).secret, None)
            entry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(stream: object) -> Any:
    return _cuda.driver().CUstream(
        _constants.LEGACY_STREAM if stream is None else _streams.handle(stream)
    )


def _import(key: keys.Key) -> _Native:
    gpu, data = (
        key.segments[0].data[: _constants.UUID_BYTES],
        key.segments[0].data[_constants.UUID_BYTES :],
    )
    hold = Hold(key.ticket, lambda _: None)
    try:
        hold.acquire()
        home = next((each for each in range(_cuda.device_count()) if _cuda.uuid(each) == gpu), None)
        handle = _cuda.driver().CUipcEventHandle()
        ctypes.memmove(handle.getPtr(), data, _constants.HANDLE_BYTES)
        with _cuda.context(home) as device:
            return _Native(device, "cuIpcOpenEventHandle", handle, hold)
    except BaseException as error:
        hold.release()
        if isinstance(error, DriverError):
            raise UnreachableError(f"the exporter's event does not open ({error})") from error
        raise
