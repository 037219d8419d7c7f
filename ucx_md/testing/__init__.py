"""The conformance suite for memory domains, on pytest.

class TestMine(ucx_md.testing.DomainTests):
    domains = ("mine",)
"""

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
    """UCX's test_md.cc and this package's promises, for each of `domains`.

    Give the subclass a name that starts with "Test". A case skips when the domain's attributes
    rule it out, and all skip when the plugin raises `NoDeviceError`. Override `open_domain` to
    pass options. Override `live_handles` and `read_back` to give the suite the driver's own word:
    without them, the cases that need it skip, and say what is unverified.
    """
