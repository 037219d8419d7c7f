"""A plugin with a memory type of its own, on a pretend driver whose allocations are memfds."""

import ctypes
import itertools
import mmap
import os
import struct

import ucx_md
from ucx_md import MdFlag, MemoryType, peers

NPU = MemoryType.define("npu", dlpack_device=12)


class Driver:
    """Knows its mappings and pins, and moves bytes only through a pin."""

    def __init__(self):
        self.mappings, self.pins, self._numbers = {}, {}, itertools.count(1)

    def map(self, fd):
        pages = mmap.mmap(fd, 0)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.mappings[address] = pages, next(self._numbers), fd
        return address

    def unmap(self, address):
        pages, _, fd = self.mappings.pop(address)
        pages.close()
        os.close(fd)

    def find(self, address):
        """Return the base, size and id of the mapping around an address, or None."""
        for base, (pages, number, _) in list(self.mappings.items()):
            if base <= address < base + len(pages):
                return base, len(pages), number
        return None

    def pin(self, address, length):
        number = next(self._numbers)
        self.pins[number] = address, length, self.find(address)
        return number

    def unpin(self, number):
        self.pins.pop(number, None)

    def read(self, number, address, length):
        start, size, mapping = self.pins[number]
        if not start <= address <= start + size - length or mapping != self.find(start):
            raise OSError("the device faulted")
        return ctypes.string_at(address, length)


class NpuDomain(ucx_md.MemoryDomain):
    name = "npu"

    def __init_subclass__(cls):
        cls.driver = Driver()

    driver = Driver()

    def __init__(self):
        self._offers = {}

    def describe(self):
        flags = MdFlag.REG | MdFlag.NEED_MEMH | MdFlag.ALLOC | MdFlag.MEMTYPE_COPY
        return ucx_md.MdAttr(
            flags=flags | MdFlag.NEED_RKEY | MdFlag.RKEY_PTR,
            reg_mem_types={NPU},
            alloc_mem_types={NPU},
            cache_mem_types={NPU},
            detect_mem_types={NPU},
            access_mem_types={NPU, "host"},
            reg_alignment=512,
            max_alloc=1 << 26,
            rkey_packed_size=56,
        )

    def pin(self, span, access):
        return self.driver.pin(span.address, span.length)

    def unpin(self, handle):
        self.driver.unpin(handle)

    def allocate(self, length, mem_type, device, alignment):
        fd = ctypes.CDLL(None).memfd_create(b"npu", 1)
        os.ftruncate(fd, length)
        address = self.driver.map(fd)
        return ucx_md.Region(address, length, address)

    def free(self, handle):
        if offer := self._offers.pop(self.buffer_id(handle), None):
            offer.close()
        self.driver.unmap(handle)

    def identify(self, address, length):
        found = self.driver.find(address)
        return found and ucx_md.MemInfo(
            address=address,
            length=length,
            mem_type=NPU,
            device=0,
            base_address=found[0],
            alloc_length=found[1],
        )

    def buffer_id(self, address):
        found = self.driver.find(address)
        return found and found[2]

    def copy(self, dst, src):
        ctypes.memmove(dst.address, src.address, src.length)

    def pack(self, handle, span):
        base, _, number = self.driver.find(span.address)
        if number not in self._offers:
            fd = self.driver.mappings[base][2]
            self._offers[number] = peers.Offer(lambda index: os.dup(fd))
        return struct.pack("<Q", base) + self._offers[number].ticket

    def unpack(self, data, span):
        return struct.unpack_from("<Q", data)[0], self.driver.map(peers.fetch(data[8:]))

    def pointer(self, handle, address):
        return address - handle[0] + handle[1]

    def release(self, handle):
        self.driver.unmap(handle[1])
