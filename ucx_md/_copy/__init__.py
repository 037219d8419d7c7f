"""`copy`, `copy_blocks` and `Transfer`."""

# Pickles of version 0.1.0 name `copy` here.
from ucx_md._copy.buffers import copy as copy
