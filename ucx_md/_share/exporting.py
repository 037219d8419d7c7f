"""`export`: turning a registration, a set or a Buffer into a key."""

from typing import Any

from ucx_md._base import threads
from ucx_md._base.errors import Error, InvalidParamError
from ucx_md._base.per_process import PerProcess
from ucx_md._base.types import Access
from ucx_md._cache.registration import RegistrationSet
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share import keys, offers, segments, tickets
from ucx_md._share.keys import Form
from ucx_md._views import trees

_WRITES = (Access.WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC).value

_lock = PerProcess(threads.RLock)


def export(source: Any) -> bytes:
    """Implement the `export` methods. Exporting a source again returns the same key."""
    exported = None
    try:
        with _lock():
            source._check()
            exported = _published(source) or Export(source)
        exported.keep_reachable()
        exported.synchronize()
        with _lock():
            source._on_close = published = _published(source) or exported
        try:
            source._check()  # another thread may have closed it meanwhile
        except Error:
            published.close()
            raise
        return published.key
    finally:
        if exported is not None and source._on_close is not exported:
            exported.close()


def unexport(key: bytes) -> None:
    """Implement `ucx_md.unexport`."""
    ticket = keys.decode(key).ticket
    if ticket.origin != tickets.origin():
        raise InvalidParamError(
            "cannot unexport a key that another process made; call unexport in the exporter, or "
            "close the attached Buffers here"
        )
    if (entry := offers.find(ticket)) is not None:
        (entry.end or entry.close)()


def _published(source: Any) -> "Export | None":
    """Return the export that this process has open of a source, if there is one."""
    found = source._on_close
    return found if isinstance(found, Export) and found.open else None


def twin(source: Any) -> Any:
    """Replace a Buffer by a twin, so that a Pool can tell whether the user still has the Buffer."""
    if not isinstance(source, Buffer):
        return source
    offset = source._first - source.address
    return source._layout(offset, source.shape, source.strides, *source._dlpack_dtype, False)


class Export:
    """An open export. The server keeps it, and with it the memory, until it is closed."""

    def __init__(self, source: Any) -> None:
        self._entry: offers.Entry | None = None
        self._registration = source if isinstance(source, core.NativeRegistration) else None
        segmenter = segments.Segmenter(self._registration)
        self._own, self._written = segmenter.registrations, segmenter.written
        views = (core.inspect(twin(source)),) if self._registration is None else source._views
        access = 0 if self._registration is None else source._access
        try:
            found, placed = segmenter.group(views)
            readonly = bool(access and not access & _WRITES)
            layouts, items = segments.items(views, found, placed, readonly)
            form, names = Form.BUFFER, None
            if isinstance(source, RegistrationSet):
                form, names = keys.describe_set(source._names)
            self._entry = offers.Entry(
                kept=(views, segmenter.allocations), is_fresh=self._is_fresh, end=self.close
            )
            ticket = self._entry.ticket
            self.key = keys.encode(keys.Key(form, ticket, found, layouts, items, names or ()))
        except BaseException as error:
            self.close()
            if isinstance(error, Error) and isinstance(source, RegistrationSet):
                trees.name_entry("the set", error, source._names, views)
            raise

    @property
    def open(self) -> bool:
        return (entry := self._entry) is not None and entry.open

    def keep_reachable(self) -> None:
        if (entry := self._entry) is not None:
            entry.keep_reachable()

    def _is_fresh(self) -> bool:
        return all(each.valid for each in (*self._own, self._registration) if each is not None)

    def synchronize(self) -> None:
        """Finish the writes that are queued, so that an importer sees them."""
        for (domain, _), span in self._written.items():
            domain.synchronize(span)

    def close(self) -> None:
        if (entry := self._entry) is not None:
            entry.close()
        own, self._own, self._entry, self._registration = self._own, [], None, None
        for each in own:
            each.close()

    __call__ = close
