"""`python -m ucx_md`, the same command as `ucx-md`."""

import sys

from ucx_md._cli import main

if __name__ == "__main__":
    sys.exit(main())
