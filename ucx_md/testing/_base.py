"""Provide every case's fixtures and helpers, and the methods that a plugin may override."""

import functools
import mmap
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import pytest

import ucx_md
from ucx_md import MdFlag, MemoryDomain, MemoryType, Span
from ucx_md._base.errors import BrokenPluginError
from ucx_md.testing._buffers import Memory, assert_same_bytes, read, span_of, write
from ucx_md.testing._ledger import Ledger


def rounds(most: int, seconds: float) -> Iterator[int]:
    """Count to `most`, or for `seconds` if that is sooner, so that slow machines finish too."""
    deadline = time.monotonic() + seconds
    for turn in range(most):
        yield turn
        if time.monotonic() > deadline:
            return


def fill(domain: MemoryDomain, span: Span) -> bytes:
    data = random.randbytes(span.length)
    write(domain, span, data)
    return data


def page_of(domain: MemoryDomain) -> int:
    return max(domain.attr.reg_alignment, mmap.PAGESIZE)


def require(domain: MemoryDomain, flags: MdFlag) -> None:
    if flags not in domain.attr.flags:
        pytest.skip(f"{domain.name} lacks {(flags & ~domain.attr.flags).name}")


def reg_types(domain: MemoryDomain, memory: Memory) -> list[MemoryType]:
    require(domain, MdFlag.REG)
    return memory.types(domain.attr.reg_mem_types, "register")


def in_child(function: Callable[[], None]) -> None:
    """Run `function` after a fork. It fails the test by raising, crashing or hanging."""
    with warnings.catch_warnings():
        # Python, and some libraries, warn of forking a process that has threads.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0, "the forked child failed"


def open_or_skip(open_domain: Callable[[str], MemoryDomain], name: str) -> MemoryDomain:
    """Open a domain. Missing hardware skips the test, but a broken plugin fails it."""
    try:
        return open_domain(name)
    except BrokenPluginError:
        raise
    except ucx_md.NoDeviceError as error:
        pytest.skip(f"{name} is unavailable: {error}")


def skip_for_lack_of_a_peer(domain: MemoryDomain) -> NoReturn:
    pytest.skip(
        f"unverified: that a peer can map the keys of {domain.name}; another process "
        "can open only an installed domain, with no override of open_domain"
    )


class _Unpinned(bytes):
    """Bytes that were read from a buffer itself, and so say nothing about its pin."""


def may_need_no_pin(domain: MemoryDomain, mem_type: MemoryType) -> bool:
    """Tell whether a pin may take nothing: device memory is resident, and no handle is used."""
    uses_handle = MdFlag.NEED_MEMH in domain.attr.flags or domain._md_defines("cpu_read")
    return mem_type is not MemoryType.HOST and not uses_handle


def reads_back(case: Callable[..., None]) -> Callable[..., None]:
    """Make a case end in a skip, not a pass, if the bytes of some type were not read through a pin.

    A type that may need no pin counts only if no other was verified.
    """

    @functools.wraps(case)
    def run(self: "Base", **fixtures: Any) -> None:
        case(self, **fixtures)
        domain, missed = fixtures["domain"], sorted(self._not_read_through_a_pin)
        if self._read_through_a_pin:
            missed = [each for each in missed if not may_need_no_pin(domain, each)]
        if missed or not self._read_through_a_pin:
            pytest.skip(
                f"unverified: that the pins of {' and '.join(missed)} memory in {domain.name} "
                "reach the buffer's bytes; override read_back"
            )

    return run


class Base:
    domains: Sequence[str] = ()
    """The names of the domains to test."""

    _read_through_a_pin = False
    _not_read_through_a_pin: frozenset[MemoryType] = frozenset()

    def open_domain(self, name: str) -> MemoryDomain:
        """Return a new instance of the domain `name`, which the suite closes.

        Override it to pass options, or to open a class that is not installed. Where a key gives its
        owner the original address back, a second process must map it, which works only without this
        override.
        """
        return ucx_md.open_domain(name)

    def read_back(self, domain: MemoryDomain, registration: ucx_md.Registration) -> bytes:
        """Return the bytes of `registration` as the driver sees them, through `domain`'s pins.

        It catches a pin that is stale, short, lost or mixed up with another.

        The default can do that only for device memory and a domain with `cpu_read`. Otherwise it
        returns the buffer's own bytes, which prove nothing. If the driver cannot move bytes, assert
        that it holds the pins, and then return the default's result: a case can then fail, but it
        ends as a skip.
        """
        if registration.mem_type is not MemoryType.HOST and domain._md_defines("cpu_read"):
            return registration.read(0, registration.length)
        return _Unpinned(read(domain, span_of(registration, registration.mem_type)))

    def live_handles(self, domain: MemoryDomain) -> int | None:
        """Return how many pins, allocations and mapped keys the driver of `domain` holds, or None.

        It catches a hook that takes or releases nothing, and an `unpin` that takes an overlapping
        pin with it. Ask the driver or the kernel, never the plugin's own records. Only differences
        matter, so the number may be that of the whole process, and may count pages or bytes.
        """
        return None

    def _check_bytes(self, domain: MemoryDomain, registration: ucx_md.Registration) -> None:
        """Check that the driver sees what the buffer holds. The case needs `reads_back`."""
        seen = self.read_back(domain, registration)
        if isinstance(seen, _Unpinned):
            self._not_read_through_a_pin |= {registration.mem_type}
        else:
            assert_same_bytes(seen, read(domain, span_of(registration, registration.mem_type)))
            self._read_through_a_pin = True

    def _a_peer_can_open(self) -> bool:
        """Tell whether another process can open the domain. It cannot repeat an override."""
        return type(self).open_domain is Base.open_domain

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Run each case for each of `domains`. pytest calls this, with its `metafunc`."""
        if isinstance(self.domains, str) or not self.domains:
            raise TypeError(f'{type(self).__name__} must list its domains: domains = ("mine",)')
        if "domain_name" in metafunc.fixturenames:
            metafunc.parametrize("domain_name", self.domains)

    @pytest.fixture
    def _opened(self, domain_name: str) -> Iterator[tuple[MemoryDomain, Ledger, Memory]]:
        domain = open_or_skip(self.open_domain, domain_name)
        ledger, memory = Ledger(domain), Memory(domain)
        yield domain, ledger, memory
        domain.close()
        memory.close()
        ledger.detach()
        if ledger.failures:
            raise ledger.failures[0]
        assert not ledger.live, "these are still pinned after the domain was closed"

    @pytest.fixture
    def domain(self, _opened: tuple[MemoryDomain, Ledger, Memory]) -> MemoryDomain:
        """The fixture that gives the open domain, for a subclass's own tests too.

        The fixtures `context`, `ledger` and `memory` are the suite's own, and may change.
        """
        return _opened[0]

    @pytest.fixture(name="ledger")
    def _ledger(self, _opened: tuple[MemoryDomain, Ledger, Memory]) -> Ledger:
        return _opened[1]

    @pytest.fixture(name="memory")
    def _memory(self, _opened: tuple[MemoryDomain, Ledger, Memory]) -> Memory:
        return _opened[2]
