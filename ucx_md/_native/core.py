"""Replaces itself with the native module, which is in the same shared object as cffi's `api`."""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

# Free-threaded Python turns the GIL on as the native module loads, unless it is told not to.
if getattr(sys.flags, "gil", None) == 0:
    raise ImportError("ucx_md needs the GIL; start Python without PYTHON_GIL=0 or -X gil=0")

try:
    import ucx_md._native.api as _api
except ModuleNotFoundError as error:
    if error.name != "ucx_md._native.api":
        raise
    raise ImportError(
        f"{__file__.rsplit('/', 2)[0]} is a source tree that has not been built; run from another "
        "folder to use the installed package, or build in place: pip install -e ."
    ) from None

_loader = ExtensionFileLoader(__name__, _api.__file__)
sys.modules[__name__] = _loader.create_module(ModuleSpec(__name__, _loader, origin=_api.__file__))
# A second interpreter gets a copy of the module, for which the initialiser in C does not run.
sys.modules[__name__].require_main_interpreter()
