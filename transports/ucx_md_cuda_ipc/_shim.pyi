"""The cffi module built from md/ipc/api.h."""

from typing import Any

ffi: Any
lib: Any
