"""The conformance suite for memory domains, on pytest.

class TestMine(ucx_md.testing.DomainTests):
    domains = ("mine",)
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("_base", "_promises", "_uct")))

from ucx_md.testing._promises import Promises  # noqa: E402
from ucx_md.testing._uct import UctCases  # noqa: E402

__all__ = ["DomainTests"]


class DomainTests(UctCases, Promises):
    """UCX's test_md.cc and this package's promises, for each of `domains`.

    Give the subclass a name that starts with "Test". A case skips when the domain's attributes
    rule it out, and all skip when the plugin raises `NoDeviceError`. Override `open_domain` to
    pass options, and `read_back` to have the bytes checked through the driver's own pin.
    """
