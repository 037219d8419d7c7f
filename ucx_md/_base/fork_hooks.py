"""Fork hooks that lose no interrupt, for the code that lies below the native module.

`fork` swallows what a hook raises, and a signal handler can raise in any hook that is Python code.
Only native code can prevent that, so each hook is wrapped as soon as the native module is loaded.
"""

# `import ucx_md` loads this module, so it imports nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Hook = Callable[[], object]

_classes: "list[Any]" = []
_wrap: "Callable[[Hook], Hook] | None" = None


def protected(hook: "Hook") -> "Hook":
    """Return what to give `os.register_at_fork`. An interrupt makes the hook run again."""

    # A registered function cannot be replaced, but a class's `__call__` can.
    class Replaceable:
        __call__ = staticmethod(_wrap(hook) if _wrap else hook)

    _classes.append(Replaceable)
    return Replaceable()


def protect_with(wrap: "Callable[[Hook], Hook]") -> None:
    global _wrap
    _wrap = wrap
    for each in _classes:
        each.__call__ = staticmethod(wrap(each.__call__))
