"""Replaces itself with the native module, which is in the same shared object as cffi's `api`."""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

import ucx_md._native.api as _api

_loader = ExtensionFileLoader(__name__, _api.__file__)
sys.modules[__name__] = _loader.create_module(ModuleSpec(__name__, _loader, origin=_api.__file__))
# A second interpreter gets a copy of the module, for which the initialiser in C does not run.
sys.modules[__name__].require_main_interpreter()
