"""The cffi module built from md/verbs/api.h."""

from typing import Any

ffi: Any
lib: Any
