"""What md/api.h declares, through cffi."""

from typing import Any

ffi: Any
lib: Any
