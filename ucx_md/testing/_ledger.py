"""Record what the core has asked a domain to pin and unpin."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from ucx_md import MemoryDomain, Span

_HOOKS = ("pin", "unpin", "pin_many", "unpin_many", "shutdown")


class Ledger:
    """Wraps one domain's hooks, and records their calls until `detach`."""

    def __init__(self, domain: MemoryDomain) -> None:
        self.spans: list[Span] = []
        """Everything that was ever pinned."""
        self.live: list[object] = []
        """The handles that are not unpinned yet."""
        self.failures: list[Exception] = []
        """The errors of `unpin`, `unpin_many` and `shutdown`, which the core only logs."""
        self._domain = domain
        self._lock = threading.RLock()
        self._thread = threading.local()
        for name in _HOOKS:
            vars(domain)[name] = functools.partial(self._call, name, getattr(domain, name))

    def detach(self) -> None:
        for name in _HOOKS:
            del vars(self._domain)[name]

    def is_pinned(self, handle: object) -> bool:
        with self._lock:
            return any(each is handle for each in self.live)

    def _call(self, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        """Call a hook, and record the outcome if the call came from the core.

        One hook may call another, as `pin_many` may call `pin`. Such a call is not recorded,
        because its pin would count twice.
        """
        if getattr(self._thread, "inside", False):
            return hook(*args)
        self._thread.inside = True
        try:
            result = hook(*args)
        except Exception as error:
            if name not in ("pin", "pin_many"):
                self.failures.append(error)
            raise
        finally:
            self._thread.inside = False
        with self._lock:
            if name == "pin":
                self.spans.append(args[0])
                self.live.append(result)
            elif name == "pin_many":
                self.spans += [span for span, _ in args[0]]
                self.live += result
            else:
                for handle in args[0] if name == "unpin_many" else args:
                    del self.live[[each is handle for each in self.live].index(True)]
        return result
