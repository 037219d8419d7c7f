"""The compiled modules, and the table of callbacks that they are given."""

import sys

# Free-threaded Python turns the GIL on as the native module loads, unless it is told not to.
if getattr(sys.flags, "gil", None) == 0:
    raise ImportError("ucx_md needs the GIL; start Python without PYTHON_GIL=0 or -X gil=0")

try:
    import ucx_md._native.api  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "ucx_md._native.api":
        raise
    raise ImportError(
        f"{__file__.rsplit('/', 2)[0]} is a source tree that has not been built; run from another "
        "folder to use the installed package, or build in place: pip install -e ."
    ) from None
