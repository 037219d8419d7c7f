"""The cffi module built from md/host_pin/api.h."""

from typing import Any

ffi: Any
lib: Any
