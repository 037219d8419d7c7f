"""Stands in for the native module, which lives in the same file as cffi's `_md`."""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from ucx_md import _md

_loader = ExtensionFileLoader(__name__, _md.__file__)
sys.modules[__name__] = _loader.create_module(ModuleSpec(__name__, _loader, origin=_md.__file__))
