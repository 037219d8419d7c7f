"""gtest_port/test_rcache.py again, with a memory region of the device behind every fake pin."""

import pytest

import ucx_md
from gtest_port.test_rcache import (  # noqa: F401
    TestRcache,
    TestRcacheNoRegister,
    TestRcacheStats,
    TestRcacheWithLimit,
    rig,
    strict,
)
from support.fake_domain import Fake


@pytest.fixture(autouse=True)
def _real_pins(monkeypatch):
    fake_pin, fake_unpin, regions = Fake.pin, Fake.unpin, {}

    def pin(self, span, access):
        handle = fake_pin(self, span, access)
        regions[handle] = ib.pin(span, access)
        return handle

    def unpin(self, handle):
        ib.unpin(regions.pop(handle))
        fake_unpin(self, handle)

    monkeypatch.setattr(Fake, "pin", pin)
    monkeypatch.setattr(Fake, "unpin", unpin)
    with ucx_md.open_domain("ib") as ib:
        yield
    assert not regions
