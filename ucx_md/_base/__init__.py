"""Types, errors, ranges, options, limits and per-process state. It imports nothing of ours."""
