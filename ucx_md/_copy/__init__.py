"""`copy`, `copy_blocks` and `Transfer`."""

# Pickles made by version 0.1.0 look for `copy` in this module.
from ucx_md._copy.buffers import copy as copy
