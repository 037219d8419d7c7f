"""The portable cases of UCX's test/gtest/uct/test_md.cc, under their upstream names.

Upstream's 128 MiB buffers are 4 MiB here, to fit an 8 MiB locked-memory limit, and its loops
have a time limit.
"""

import mmap
import os
import random
import resource
import threading
from typing import Any

import pytest

import ucx_md
from ucx_md import Access, MdFlag, MemoryDomain, MemoryType, Span
from ucx_md.testing._base import (
    Base,
    fill,
    in_child,
    reads_back,
    reg_types,
    require,
    rounds,
    skip_for_lack_of_a_peer,
)
from ucx_md.testing._buffers import (
    ALL_RIGHTS,
    Memory,
    assert_same_bytes,
    handles,
    large,
    part,
    read,
    read_as_peer,
    span_of,
)

KIB, MIB = 1 << 10, 1 << 20
_NOTHING: Any = None  # passed where a handle belongs


def _require_host(domain: MemoryDomain) -> None:
    require(domain, MdFlag.REG)
    if MemoryType.HOST not in domain.attr.reg_mem_types:
        pytest.skip(f"{domain.name} does not register host memory")


class UctCases(Base):
    def test_rkey_ptr(self, domain: MemoryDomain, domain_name: str, memory: Memory) -> None:
        require(domain, MdFlag.RKEY_PTR)
        keys, verified = [], True
        for memh, mem_type, release in handles(domain, memory, 4 * MIB):
            keys.append(domain.rkey_unpack(domain.mkey_pack(memh)))
            ours = span_of(memh, mem_type)
            theirs = Span(domain.rkey_ptr(keys[-1], memh.address), memh.length, mem_type=mem_type)
            assert domain.rkey_ptr(keys[-1], memh.address + 7) == theirs.address + 7
            if theirs.address != ours.address:
                assert_same_bytes(fill(domain, ours), read(domain, theirs))
                assert_same_bytes(fill(domain, theirs), read(domain, ours))
            elif self._a_peer_can_open():
                # The owner gets its own address back, so only another process can test the key.
                assert_same_bytes(
                    fill(domain, ours), read_as_peer(domain_name, domain.mkey_pack(memh))
                )
            else:
                verified = False
            release(memh)
        # As upstream does, release the keys only after their memory is gone.
        for rkey in keys:
            domain.rkey_release(rkey)
        if not verified:
            skip_for_lack_of_a_peer(domain)

    def test_alloc(self, domain: MemoryDomain) -> None:
        require(domain, MdFlag.ALLOC)
        sizes = random.Random(1)
        for mem_type in sorted(domain.attr.alloc_mem_types):
            outcomes = []
            for _ in rounds(300, 0.5):
                size = sizes.randrange(1, min(63356, large(domain, domain.attr.max_alloc) + 1))
                try:
                    memh = domain.mem_alloc(size, mem_type=mem_type)
                except ucx_md.OutOfMemoryError:
                    outcomes.append(False)
                    continue
                outcomes.append(True)
                assert memh.address
                assert memh.length >= size
                if mem_type is MemoryType.HOST:
                    span = part(span_of(memh, mem_type), 0, size)
                    assert_same_bytes(fill(domain, span), read(domain, span))
                if domain.attr.rkey_packed_size:
                    assert domain.mkey_pack(memh)
                domain.mem_free(memh)
            assert outcomes.count(False) < len(outcomes) / 2

    def test_mem_type_detect_mds(self, domain: MemoryDomain, memory: Memory) -> None:
        slices = random.Random(2)
        for mem_type in memory.types(domain.attr.detect_mem_types, "detect"):
            span = memory.allocate(KIB, mem_type)
            whole = domain.mem_query(span.address, span.length)
            assert whole.mem_type is mem_type
            for _ in rounds(300, 0.5):
                address = span.address + slices.randrange(KIB)
                length = slices.randint(1, span.address + KIB - address)
                info = domain.mem_query(address, length)
                assert (info.mem_type, info.address, info.length) == (mem_type, address, length)
                end = info.base_address + info.alloc_length
                assert info.base_address <= address < address + length <= end
                if mem_type is not MemoryType.HOST:
                    assert info.base_address == whole.base_address <= span.address
                    assert info.alloc_length == whole.alloc_length >= span.length
            if mem_type is not MemoryType.HOST:
                for edge in (whole.base_address, whole.base_address + whole.alloc_length - 1):
                    assert domain.mem_query(edge, 1).base_address == whole.base_address

    def test_mem_query(self, domain: MemoryDomain, memory: Memory) -> None:
        assert domain.attr.reg_alignment > 0
        detected = domain.attr.detect_mem_types
        for mem_type in memory.types(detected, "detect") if detected else ():
            span = memory.allocate(4 * KIB, mem_type)
            info = domain.mem_query(span.address, span.length)
            assert info.mem_type is mem_type
            assert info.device is not None or mem_type is not MemoryType.CUDA

    def test_reg(self, domain: MemoryDomain, memory: Memory) -> None:
        sizes = random.Random(3)
        for mem_type in reg_types(domain, memory):
            for _ in rounds(300, 0.5):
                size = sizes.randrange(1, min(64 * KIB, large(domain, domain.attr.max_reg) + 1))
                span = memory.allocate(size, mem_type)
                data = fill(domain, span)
                memh = domain.mem_reg(span.address, span.length, ALL_RIGHTS)
                assert (memh.address, memh.length) == (span.address, span.length)
                assert_same_bytes(read(domain, span), data)
                domain.mem_dereg(memh)
                assert_same_bytes(read(domain, span), data)
                memory.free(span)

    def test_reg_perf(self, domain: MemoryDomain, memory: Memory) -> None:
        for mem_type in reg_types(domain, memory):
            for size in (4 * KIB << doubling for doubling in range(11)):
                span = memory.allocate(min(size, large(domain, domain.attr.max_reg)), mem_type)
                for _ in rounds(10000, 0.01):
                    memh = domain.mem_reg(span.address, span.length, ALL_RIGHTS)
                    assert memh.length == span.length
                    domain.mem_dereg(memh)
                memory.free(span)

    def test_reg_advise(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.ADVISE)
        for mem_type in reg_types(domain, memory):
            span = memory.allocate(large(domain, domain.attr.max_reg), mem_type)
            data = fill(domain, span)
            memh = domain.mem_reg(span.address, span.length, ALL_RIGHTS)
            domain.mem_advise(memh, span.address + 7, min(32 * KIB, span.length - 7))
            domain.mem_dereg(memh)
            assert_same_bytes(read(domain, span), data)

    def test_alloc_advise(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.ALLOC | MdFlag.ADVISE)
        attr = domain.attr
        for mem_type in memory.types(attr.alloc_mem_types & attr.access_mem_types, "access"):
            memh = domain.mem_alloc(large(domain, attr.max_alloc), mem_type=mem_type)
            domain.mem_advise(memh, memh.address + 7, min(32 * KIB, memh.length - 7))
            assert_same_bytes(
                fill(domain, span_of(memh, mem_type)), read(domain, span_of(memh, mem_type))
            )
            domain.mem_free(memh)

    def test_reg_multi_thread(self, domain: MemoryDomain, memory: Memory) -> None:
        _require_host(domain)
        sizes, stop = random.Random(4), threading.Event()

        def churn() -> None:
            while not stop.wait(1e-4):
                garbage = [bytearray(1 << power) for power in range(20)]
                garbage.clear()

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in rounds(10000, 0.2):
                buffer = bytearray(sizes.randint(1, 64 * KIB))
                with ucx_md.register(buffer, domains=[domain]) as registration:
                    assert registration.valid
        finally:
            stop.set()
            thread.join()

    def test_reg_bad_arg(self, domain: MemoryDomain, memory: Memory) -> None:
        _require_host(domain)
        span = memory.allocate(mmap.PAGESIZE)
        for address, length in ((0, 0), (0, span.length), (span.address, 0), (span.address, -1)):
            with pytest.raises(ucx_md.InvalidParamError):
                domain.mem_reg(address, length)

    def test_dereg_bad_arg(self, domain: MemoryDomain, memory: Memory) -> None:
        _require_host(domain)
        span = memory.allocate(mmap.PAGESIZE)
        for access in (Access.REMOTE_READ | Access.REMOTE_WRITE, Access.REMOTE_ATOMIC):
            memh = domain.mem_reg(span.address, span.length, Access.READ | access)
            with pytest.raises(ucx_md.InvalidParamError):
                domain.mem_dereg(_NOTHING)
            with pytest.raises(ucx_md.InvalidParamError):
                domain.mem_free(memh)
            domain.mem_dereg(memh)
            with pytest.raises(ucx_md.InvalidParamError):
                domain.mem_dereg(memh)

    def test_rkey_compare_params_check(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.NEED_RKEY)
        for memh, _, release in handles(domain, memory, mmap.PAGESIZE):
            rkey = domain.rkey_unpack(domain.mkey_pack(memh))
            for pair in ((rkey, _NOTHING), (_NOTHING, rkey)):
                with pytest.raises(ucx_md.InvalidParamError):
                    domain.rkey_compare(*pair)
            domain.rkey_release(rkey)
            with pytest.raises(ucx_md.InvalidParamError):
                domain.rkey_compare(rkey, rkey)
            release(memh)

    def test_rkey_compare(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.NEED_RKEY)
        for mem_type in reg_types(domain, memory):
            span = memory.allocate(mmap.PAGESIZE, mem_type)
            handles = [domain.mem_reg(span.address, span.length, ALL_RIGHTS) for _ in range(2)]
            first, second = (domain.rkey_unpack(domain.mkey_pack(memh)) for memh in handles)
            assert len(domain.pack(handles[0].handle, span)) <= domain.attr.rkey_packed_size
            assert domain.rkey_compare(first, first) == 0
            assert domain.rkey_compare(first, second) == -domain.rkey_compare(second, first)
            for rkey, memh in zip((first, second), handles, strict=True):
                domain.rkey_release(rkey)
                domain.mem_dereg(memh)

    @reads_back
    def test_fork(self, domain: MemoryDomain, memory: Memory) -> None:
        _require_host(domain)
        span = part(memory.allocate(mmap.PAGESIZE), 0, 100)
        data = fill(domain, span)
        ucx_md.register(span, domains=[domain]).close()

        def child() -> None:
            assert_same_bytes(read(domain, span), data)

        in_child(child)
        fill(domain, span)
        with ucx_md.register(span, domains=[domain]) as registration:
            self._check_bytes(domain, registration)

    def test_md_open(self, domain: MemoryDomain, domain_name: str) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if hard == 0:
            pytest.skip("the locked-memory limit cannot be set")
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1, hard))
        try:
            with self.open_domain(domain_name) as limited:
                assert limited.attr.flags == domain.attr.flags
        finally:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))

    def test_mem_query_dmabuf(self, domain: MemoryDomain, memory: Memory) -> None:
        attr = domain.attr
        memory.types(attr.dmabuf_mem_types & attr.access_mem_types, "export as a dma-buf")
        for mem_type in memory.types(attr.access_mem_types, "access"):
            # Small GPU allocations need not start a page.
            span = memory.allocate(2 * MIB, mem_type)
            if mem_type not in attr.dmabuf_mem_types:
                with pytest.raises((ucx_md.UnsupportedError, ucx_md.InvalidParamError)):
                    domain.mem_query(span.address, mmap.PAGESIZE, dmabuf=True)
                continue
            for offset in (0, 128):
                info = domain.mem_query(span.address + offset, mmap.PAGESIZE - offset, dmabuf=True)
                os.close(info.dmabuf_fd)
                assert (info.mem_type, info.dmabuf_offset) == (mem_type, offset)
                assert info.base_address <= info.address == span.address + offset

    @reads_back
    def test_sparse_regions(self, domain: MemoryDomain, memory: Memory) -> None:
        """Register the CUDA allocations that remain after some of their neighbours are freed.

        Upstream covers them with one region. Here no region spans CUDA allocations, so one call
        registers each by itself.
        """
        require(domain, MdFlag.REG)
        attr = domain.attr
        memory.types(attr.reg_mem_types & attr.cache_mem_types & {MemoryType.CUDA}, "cache")
        spans = [memory.allocate(64 * KIB, MemoryType.CUDA) for _ in range(5)]
        memory.free(spans.pop(4))
        memory.free(spans.pop(2))
        with ucx_md.register_many(spans, domains=[domain]):
            for span in spans:
                fill(domain, span)
                with ucx_md.register(span, domains=[domain]) as registration:
                    self._check_bytes(domain, registration)
                if attr.rkey_packed_size:
                    memh = domain.mem_reg(span.address, span.length)
                    assert domain.mkey_pack(memh)
                    domain.mem_dereg(memh)
