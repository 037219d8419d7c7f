"""A record of what the core has asked a domain to pin and unpin."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ucx_md import Access, MemoryDomain, Span

_HOOKS = ("pin", "unpin", "pin_many", "unpin_many", "shutdown")


class Ledger:
    """Stands between the core and one instance's hooks until `detach`."""

    def __init__(self, domain: MemoryDomain) -> None:
        self.spans: list[Span] = []
        """Everything that was ever pinned."""
        self.live: list[object] = []
        """The handles that are not unpinned yet."""
        self.failures: list[Exception] = []
        """What the hooks raised where the core can only log it."""
        self._domain = domain
        self._hooks: dict[str, Callable[..., Any]] = {n: getattr(domain, n) for n in _HOOKS}
        self._lock = threading.RLock()
        self._thread = threading.local()
        vars(domain).update({name: getattr(self, f"_{name}") for name in _HOOKS})

    def detach(self) -> None:
        for name in _HOOKS:
            del vars(self._domain)[name]

    def holds(self, handle: object) -> bool:
        with self._lock:
            return any(each is handle for each in self.live)

    def _call(self, hook: str, *args: object) -> tuple[Any, bool]:
        """Also tell whether the core made the call: one hook may call another."""
        outermost = not getattr(self._thread, "inside", False)
        self._thread.inside = True
        try:
            return self._hooks[hook](*args), outermost
        except Exception as error:
            if outermost and hook not in ("pin", "pin_many"):
                self.failures.append(error)
            raise
        finally:
            self._thread.inside = not outermost

    def _add(self, spans: Sequence[Span], handles: Sequence[object]) -> None:
        with self._lock:
            self.spans += spans
            self.live += handles

    def _remove(self, handles: Sequence[object]) -> None:
        with self._lock:
            for handle in handles:
                del self.live[[each is handle for each in self.live].index(True)]

    def _pin(self, span: Span, access: Access) -> object:
        handle, outermost = self._call("pin", span, access)
        if outermost:
            self._add([span], [handle])
        return handle

    def _pin_many(self, requests: Sequence[tuple[Span, Access]]) -> object:
        handles, outermost = self._call("pin_many", requests)
        if outermost:
            self._add([span for span, _ in requests], handles)
        return handles

    def _unpin(self, handle: object) -> None:
        if self._call("unpin", handle)[1]:
            self._remove([handle])

    def _unpin_many(self, handles: Sequence[object]) -> None:
        if self._call("unpin_many", handles)[1]:
            self._remove(handles)

    def _shutdown(self) -> None:
        self._call("shutdown")
