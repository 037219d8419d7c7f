"""`SharedEvent`: a CUDA event that orders one process's streams after another's."""

import contextlib
import ctypes
import os
from typing import Any, Self

from ucx_md import _core, _streams, cuda
from ucx_md._errors import DriverError, Error, InvalidParamError, StaleError, UnreachableError
from ucx_md._share import attaching, keys, offers, station, tickets
from ucx_md._share.links import Hold
from ucx_md._types import MemoryType

_DISABLE_TIMING, _INTERPROCESS = 2, 4
_HANDLE_BYTES, _UUID_BYTES = 64, 16
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2

# By secret: the driver refuses to open a process's own handle.
_exported: station.PerProcess[dict[bytes, "_Native"]] = station.PerProcess(dict)


class _Native:
    """The driver's event. An imported one holds its exporter's, without which it is undefined."""

    def __init__(self, event: Any, device: int, hold: Hold | None = None) -> None:
        self.event, self.device, self.hold = event, device, hold
        self.pid = os.getpid()

    def __del__(self, core: Any = _core) -> None:
        if not core.is_finalizing() and self.pid == os.getpid():
            with contextlib.suppress(Error), cuda.context(self.device):
                cuda.driver().cuEventDestroy(self.event)
            if self.hold:
                self.hold.release()


def _uuid(device: int) -> bytes:
    uuid = cuda.call("cuDeviceGetUuid", device)
    return ctypes.string_at(uuid.getPtr(), _UUID_BYTES)


class SharedEvent:
    """A CUDA event that other processes can attach, to order later reads and writes.

    Either side may record it. A wait is for the latest record before the call, so tell the
    other side once `record` has returned; neither side's CPU waits for the GPU.
    """

    _native: _Native | None = None
    _entry: offers.Entry | None = None
    _key: bytes | None = None

    def __init__(self, device: int | None = None) -> None:
        with cuda.context(device) as ordinal:
            event = cuda.call("cuEventCreate", _DISABLE_TIMING | _INTERPROCESS)
            self._native = _Native(event, ordinal)

    def _open(self) -> _Native:
        native = self._native
        if native is None:
            raise InvalidParamError("the SharedEvent is closed")
        if native.pid != os.getpid():
            raise StaleError("the SharedEvent belongs to the parent process")
        return native

    def export(self) -> bytes:
        """Return a key for `SharedEvent.attach`, good until its maker closes the event."""
        native = self._open()
        if self._key is None:
            with cuda.context(native.device):
                handle = cuda.call("cuIpcGetEventHandle", native.event)
            data = _uuid(native.device) + ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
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
        if [len(each.data) for each in parsed.segments] != [_UUID_BYTES + _HANDLE_BYTES]:
            raise keys.altered("it holds no event")
        self = cls.__new__(cls)
        self._key = bytes(key)
        self._native = _exported().get(parsed.ticket.secret) or _import(parsed)
        return self

    def record(self, stream: object = None) -> None:
        """Mark all that is queued on a stream of the event's GPU; by default the legacy one."""
        native = self._open()
        if (device := _device_of(stream)) not in (None, native.device):
            raise InvalidParamError(
                f"cannot record an event of GPU {native.device} on a stream of GPU {device}; "
                f"make a SharedEvent({device}) for that"
            )
        with cuda.context(native.device):
            cuda.call("cuEventRecord", native.event, _stream(stream))

    def wait(self, stream: object = None) -> None:
        """Make what is queued on a stream, of any GPU, from now on wait for the latest record."""
        native, handle, named = self._open(), _stream(stream), _device_of(stream)
        devices = {native.device if named is None else named}
        # A default stream has the same handle on every GPU, so both that may be meant wait.
        unnamed_default = named is None and int(handle) <= _PER_THREAD_STREAM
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
            _exported().pop(tickets.Ticket.unpack(entry.ticket).secret, None)
            entry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(stream: object) -> Any:
    return cuda.driver().CUstream(_LEGACY_STREAM if stream is None else _streams.handle(stream))


def _device_of(stream: object) -> int | None:
    """Name a stream's GPU, where its library tells: torch does."""
    index = getattr(getattr(stream, "device", None), "index", None)
    return index if isinstance(index, int) else None


def _import(key: keys.Key) -> _Native:
    gpu, data = key.segments[0].data[:_UUID_BYTES], key.segments[0].data[_UUID_BYTES:]
    hold = Hold(key.ticket, lambda _: None)
    try:
        hold.acquire()
        home = next((each for each in range(cuda.device_count()) if _uuid(each) == gpu), None)
        handle = cuda.driver().CUipcEventHandle()
        ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
        with cuda.context(home) as device:
            return _Native(cuda.call("cuIpcOpenEventHandle", handle), device, hold)
    except BaseException as error:
        hold.release()
        if isinstance(error, DriverError):
            raise UnreachableError(f"the exporter's event does not open ({error})") from error
        raise
