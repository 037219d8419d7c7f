"""Check that a domain's optional hooks reach exactly the bytes that they are given."""

import itertools
import mmap
import random

import pytest

import ucx_md
from ucx_md import MdFlag, MemoryDomain, MemoryType, Span
from ucx_md.testing._base import Base, fill, page_of, reg_types, require, skip_for_lack_of_a_peer
from ucx_md.testing._buffers import (
    Memory,
    assert_same_bytes,
    handles,
    part,
    read,
    read_as_peer,
    span_of,
)


def _odd_parts(page: int) -> list[tuple[int, int]]:
    """Return offsets and lengths within three pages: words, odd bytes, and across two seams."""
    return [(0, 1), (8, 8), (page + 4, 4), (page + 3, 101), (page - 5, page + 11)]


def _patched(data: bytes, offset: int, patch: bytes) -> bytes:
    return data[:offset] + patch + data[offset + len(patch) :]


class ByteCases(Base):
    def test_the_cpu_reads_and_writes_exactly_the_bytes_named(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        types = set(reg_types(domain, memory)) - {MemoryType.HOST}
        if not types or not domain._md_defines("cpu_read"):
            pytest.skip(f"{domain.name} maps no device memory for the CPU")
        page = page_of(domain)
        for mem_type in sorted(types):
            whole = memory.allocate(3 * page, mem_type)
            with ucx_md.register(whole, domains=[domain]) as registration:
                for offset, length in _odd_parts(page):
                    data, patch = fill(domain, whole), random.randbytes(length)
                    assert_same_bytes(
                        registration.read(offset, length), data[offset : offset + length]
                    )
                    if domain._md_defines("cpu_write"):
                        registration.write(offset, patch)
                        assert_same_bytes(read(domain, whole), _patched(data, offset, patch))

    def test_a_copy_moves_exactly_the_bytes_named(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        require(domain, MdFlag.MEMTYPE_COPY)
        page, types = page_of(domain), memory.types(domain.attr.access_mem_types, "access")
        for dst_type, src_type in itertools.product(types, repeat=2):
            if dst_type is src_type is MemoryType.HOST:
                continue  # the core makes those copies itself
            dst, src = memory.allocate(3 * page, dst_type), memory.allocate(3 * page, src_type)
            for offset, length in _odd_parts(page):
                before, data = fill(domain, dst), fill(domain, src)
                domain.copy(part(dst, offset, length), part(src, offset + 17, length))
                assert_same_bytes(
                    read(domain, dst), _patched(before, offset, data[offset + 17 :][:length])
                )
                assert_same_bytes(read(domain, src), data)

    def test_detection_ends_where_an_allocation_ends(
        self, domain: MemoryDomain, memory: Memory
    ) -> None:
        detected = domain.attr.detect_mem_types
        for mem_type in memory.types(detected - {MemoryType.HOST}, "detect"):
            span = memory.allocate(page_of(domain), mem_type)
            whole = domain.mem_query(span.address, span.length)
            for outside in (whole.base_address - 1, whole.base_address + whole.alloc_length):
                if info := domain.identify(outside, 1):
                    assert info.base_address <= outside < info.base_address + info.alloc_length
        info = domain.identify(memory.allocate(mmap.PAGESIZE).address, 1)
        assert info is None or info.mem_type is MemoryType.HOST, "host memory taken for a device's"

    def test_a_key_to_a_part_maps_that_part(
        self, domain: MemoryDomain, domain_name: str, memory: Memory
    ) -> None:
        require(domain, MdFlag.RKEY_PTR)
        verified = True
        for memh, mem_type, release in handles(domain, memory, 3 * page_of(domain)):
            ours = span_of(memh, mem_type)
            offset, length = ours.length // 2 + 3, ours.length // 4
            expected = fill(domain, ours)[offset : offset + length]
            key = domain.mkey_pack(memh, ours.address + offset, length)
            rkey = domain.rkey_unpack(key)
            theirs = Span(domain.rkey_ptr(rkey), length, mem_type=mem_type)
            if theirs.address != rkey.address:
                assert_same_bytes(read(domain, theirs), expected)
            elif self._a_peer_can_open():
                assert_same_bytes(read_as_peer(domain_name, key), expected)
            else:
                verified = False
            domain.rkey_release(rkey)
            release(memh)
        if not verified:
            skip_for_lack_of_a_peer(domain)

    def test_a_reused_address_gets_a_new_key(self, domain: MemoryDomain, memory: Memory) -> None:
        require(domain, MdFlag.RKEY_PTR)
        addresses, keys = set(), []
        for _ in range(8):
            for memh, _mem_type, release in handles(domain, memory, page_of(domain)):
                addresses.add(memh.address)
                keys.append(domain.mkey_pack(memh))
                release(memh)
        if len(addresses) == len(keys):
            pytest.skip(f"unverified: the keys of {domain.name} after a free; no address recurred")
        assert len(set(keys)) == len(keys), "attach would give the old memory for a new key"
