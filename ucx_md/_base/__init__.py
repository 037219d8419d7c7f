"""The lowest layer: types, errors, ranges, options, limits and per-process state."""
