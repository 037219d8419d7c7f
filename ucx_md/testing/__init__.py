"""The conformance suite for memory domains, on pytest."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("_base", "_bytes", "_driver", "_promises", "_uct"))
)

from ucx_md.testing._bytes import ByteCases  # noqa: E402
from ucx_md.testing._driver import DriverCases  # noqa: E402
from ucx_md.testing._each import each_domain  # noqa: E402
from ucx_md.testing._promises import Promises  # noqa: E402
from ucx_md.testing._uct import UctCases  # noqa: E402

__all__ = ["DomainTests", "each_domain"]

each_domain.__module__ = __name__


class DomainTests(UctCases, Promises, DriverCases, ByteCases):
    """UCX's test_md.cc and this package's promises, for each of the names in `domains`.

    Give the subclass a name that starts with "Test". The promises are overlaps that close in any
    order, alignment, batches, all or nothing, address reuse, fork, threads and leaked descriptors;
    and that detection, copies, CPU access and keys reach exactly the bytes named. Each case opens
    its own instance, and fails if a pin is left at the end, or if `unpin` or `shutdown` raises. The
    suite fits an 8 MiB locked-memory limit.

    A plugin that does not import, or that crashes as it opens, fails. A case skips when the
    domain's attributes rule it out, and all skip when the plugin raises `NoDeviceError`.

    Override `live_handles` and `read_back` to give the suite the driver's own word. Where one is
    missing for some memory type, the cases that need it skip, with a reason that starts with
    "unverified:"; those that need `read_back` run their other checks first. Device memory is
    resident already, so a domain with neither `NEED_MEMH` nor `cpu_read` may pin it without its
    driver, as `cuda_copy` does. If the count does not rise then, the case skips as unverified.

    The suite allocates host and CUDA memory itself. Any other type must be in the domain's
    `alloc_mem_types`, and be served by its `copy`.
    """
