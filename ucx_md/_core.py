"""Stands in for the native module, which lives in the same file as cffi's `_md`."""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

try:
    import ucx_md._md as _md
except ModuleNotFoundError as error:
    if error.name != "ucx_md._md":
        raise
    raise ImportError(
        f"{__file__.rpartition('/')[0]} is a source tree that has not been built; run from another "
        "folder to use the installed package, or build in place: pip install -e ."
    ) from None

_loader = ExtensionFileLoader(__name__, _md.__file__)
sys.modules[__name__] = _loader.create_module(ModuleSpec(__name__, _loader, origin=_md.__file__))
