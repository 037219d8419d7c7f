"""For plugins: options as people type them, from keywords or `UCXMD_` variables."""

from ucx_md._base.options import parse_bool, parse_count, parse_size, resolve

__all__ = ["parse_bool", "parse_count", "parse_size", "resolve"]
