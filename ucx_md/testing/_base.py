"""Provide every case's fixtures and helpers, and the methods that a plugin may override."""

import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence

import pytest

import ucx_md
from ucx_md import MdFlag, MemoryDomain, MemoryType, Span
from ucx_md._base.errors import BrokenPluginError
from ucx_md.testing._buffers import Memory, read, span_of, write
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


class Base:
    domains: Sequence[str] = ()
    """The names of the domains to test."""

    def open_domain(self, name: str) -> MemoryDomain:
        """Return a new instance, which the suite closes. Each case gets its own."""
        return ucx_md.open_domain(name)

    def read_back(self, domain: MemoryDomain, registration: ucx_md.Registration) -> bytes:
        """Return a registration's bytes, through the domain's pin if its driver has a way."""
        if registration.mem_type is MemoryType.HOST or domain._md_defines("cpu_read"):
            return registration.read(0, registration.length)
        return read(domain, span_of(registration, registration.mem_type))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if isinstance(self.domains, str) or not self.domains:
            raise TypeError(f'{type(self).__name__} must list its domains: domains = ("mine",)')
        if "domain_name" in metafunc.fixturenames:
            metafunc.parametrize("domain_name", self.domains)

    @pytest.fixture
    def _opened(self, domain_name: str) -> Iterator[tuple[MemoryDomain, Ledger, Memory]]:
        try:
            domain = self.open_domain(domain_name)
        except BrokenPluginError:
            raise
        except ucx_md.NoDeviceError as error:
            pytest.skip(str(error))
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
        """The open domain, for a subclass's own tests too."""
        return _opened[0]

    @pytest.fixture(name="ledger")
    def _ledger(self, _opened: tuple[MemoryDomain, Ledger, Memory]) -> Ledger:
        return _opened[1]

    @pytest.fixture(name="memory")
    def _memory(self, _opened: tuple[MemoryDomain, Ledger, Memory]) -> Memory:
        return _opened[2]
