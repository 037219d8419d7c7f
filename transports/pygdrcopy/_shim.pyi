"""The compiled shim. md/gdr/api.h declares what `lib` has."""

from typing import Any

ffi: Any
lib: Any
