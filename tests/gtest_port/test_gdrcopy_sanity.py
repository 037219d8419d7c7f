"""The client-side cases of GDRCopy's tests/sanity.cpp, on pygdrcopy.

A case that upstream has as `_cumemalloc` and `_vmmalloc` takes that as a parameter. Where
upstream expects a fault, pygdrcopy must raise instead. Left out, because they test the kernel
module: basic_with_tokens, invalidation_fork_access_after_free, invalidation_fork_map_and_free,
invalidation_unix_sock_shared_fd_gdr_pin_buffer, invalidation_unix_sock_shared_fd_gdr_map,
invalidation_fork_child_gdr_pin_parent_with_tokens and leakage_pin_pages_fork.
"""

import ctypes
import errno
import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pygdrcopy
from pygdrcopy import MappingType
from support.driver import read, write
from support.gdr import PAGE, EveryLibrary
from support.processes import in_fork

SIZE = 5 * PAGE
DATA = random.Random(0).randbytes(SIZE)


def needs_v2(gdr):
    if gdr.version < (2, 5):
        pytest.skip("needs libgdrapi 2.5")


def default_type(gdr, address):
    with gdr.pin(address, PAGE) as pin:
        pin.map()
        return pin.info().mapping_type


def validate(pin, mapping_type=None):
    assert pin.info().mapping_type is None
    mapping = pin.map(mapping_type)
    assert pin.info().mapping_type is not None
    ctypes.memmove(mapping, DATA[::-1], SIZE)
    assert pin.read(0, 4) == DATA[::-1][:4]  # this fences the stores
    assert read(pin.address, SIZE) == DATA[::-1]
    pin.write(0, DATA)
    assert read(pin.address, SIZE) == pin.read(0, SIZE) == DATA
    for step in (*range(1, 8), 11, 129, 1023):
        for shift in (step, 4 * step):
            for device, host in ((shift, 0), (0, shift), (shift, shift)):
                data, back = memoryview(DATA)[host:][: SIZE - shift], bytearray(SIZE)
                pin.write(device, data)
                pin.read_into(device, memoryview(back)[host:][: len(data)])
                assert back[host:][: len(data)] == bytes(data)
    assert read(pin.address + shift, SIZE - shift) == DATA[shift:]


class TestSanity(EveryLibrary):
    @pytest.fixture(params=["cumemalloc", "vmmalloc"])
    def allocate(self, request, gpu):
        def filled():
            address = getattr(gpu, request.param)(SIZE)
            write(address, DATA)
            return address

        return filled

    @pytest.fixture
    def coherent(self, gpu, library, monkeypatch):
        monkeypatch.setenv("SIM_GDRAPI_COHERENT", "1")
        with pygdrcopy.Gdr(library) as gdr:
            needs_v2(gdr)
            if default_type(gdr, gpu.cumemalloc(PAGE)) is not MappingType.CACHING:
                pytest.skip("needs a coherent platform")
            yield gdr

    @pytest.fixture
    def pcie(self, coherent):
        if not coherent.supports_force_pcie:
            pytest.skip("needs FORCE_PCIE")
        return coherent

    def test_basic(self, gdr, allocate):
        address = allocate()
        with gdr.pin(address, SIZE) as pin:
            assert pin.info() == pygdrcopy.PinInfo(address, SIZE, gdr.page_size, None, False)

    def test_basic_v2(self, gdr, allocate):
        needs_v2(gdr)
        with gdr.pin(allocate(), SIZE, force_pcie=False) as pin:
            pin.map(default_type(gdr, pin.address))
            assert pin.read(0, SIZE) == DATA

    def test_basic_v2_forcepci(self, pcie, allocate):
        with pcie.pin(allocate(), SIZE, force_pcie=True) as pin:
            pin.map()
            assert pin.info().mapping_type is MappingType.WRITE_COMBINING

    def test_basic_unaligned_mapping(self, gdr, gpu):
        for _ in range(10):
            neighbour, address = gpu.alloc(4), gpu.alloc(2 * PAGE + 4)
            if address % gdr.page_size:
                break
        else:
            pytest.skip("every allocation was aligned")
        with gdr.pin(address, 8) as pin, pytest.raises(ValueError, match="round the address down"):
            pin.map()
        with gdr.pin((address + PAGE - 1) & -PAGE, PAGE) as pin:
            pin.map()
            gpu.free(neighbour)
            pin.write(0, DATA[:PAGE])
            assert read(pin.address, PAGE) == DATA[:PAGE]

    def test_basic_small_buffers_mapping(self, gdr, gpu):
        address = gpu.cumemalloc(PAGE)
        with gdr.pin(address, 8) as first, gdr.pin(address + 8, 8) as second:
            assert first.info() == second.info()
            first.map()
            with pytest.raises(ValueError, match="round the address down"):
                second.map()

    def test_data_validation(self, gdr, gpu, allocate):
        with gdr.pin(allocate(), SIZE) as pin:
            validate(pin)

    def test_data_validation_v2_cumemalloc(self, gdr, gpu):
        needs_v2(gdr)
        with gdr.pin(gpu.cumemalloc(SIZE), SIZE) as pin:
            validate(pin, default_type(gdr, pin.address))

    def test_data_validation_v2_forcepci_cumemalloc(self, pcie, gpu):
        with pcie.pin(gpu.cumemalloc(SIZE), SIZE, force_pcie=True) as pin:
            validate(pin)

    def test_data_validation_mix_mappings_cumemalloc(self, coherent, gpu):
        if coherent.driver_version is None or coherent.driver_version < (2, 5):
            pytest.skip("only gdrdrv 2.5 or later offers a choice of mapping type")
        address = gpu.cumemalloc(SIZE)
        with coherent.pin(address, SIZE) as combining, coherent.pin(address, SIZE) as caching:
            combining.map(MappingType.WRITE_COMBINING)
            caching.map(MappingType.CACHING)
            combining.write(0, DATA)
            assert caching.read(0, SIZE) == DATA
            caching.write(0, DATA[::-1])
            assert combining.read(0, SIZE) == DATA[::-1]

    def test_invalidation_access_after_gdr_close(self, gdr, allocate):
        pin = gdr.pin(allocate(), SIZE)
        pin.map()
        gdr.close()
        with pytest.raises(ValueError, match="closed"):
            pin.read(0, 4)

    def test_invalidation_access_after_free(self, gdr, gpu, allocate):
        with gdr.pin(allocate(), SIZE) as pin:
            pin.map()
            gpu.free(pin.address)
            if gdr.persistent is not None:
                assert pin.info().revoked is not gdr.persistent
            if pin.info().revoked:
                with pytest.raises(pygdrcopy.Error, match="was freed") as caught:
                    pin.read(0, SIZE)
                assert caught.value.errno == errno.ESTALE
            else:
                assert pin.read(0, SIZE) == DATA

    def test_invalidation_two_mappings(self, gdr, gpu, allocate):
        with gdr.pin(allocate(), SIZE) as freed, gdr.pin(allocate(), SIZE) as kept:
            freed.map()
            kept.map()
            gpu.free(freed.address)
            freed.unmap()
            assert kept.read(0, SIZE) == DATA

    def test_invalidation_fork_after_gdr_map(self, gdr, allocate):
        def child():
            with pytest.raises(pygdrcopy.Error, match="parent process"):
                pin.read(0, 4)
            resident = ctypes.create_string_buffer(1)
            assert ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping), mmap.PAGESIZE, resident)
            pin.close()
            gdr.close()

        with gdr.pin(allocate(), SIZE) as pin:
            mapping = pin.map()
            in_fork(child)
            assert pin.read(0, SIZE) == DATA

    def test_invalidation_fork_child_gdr_map_parent(self, gdr, allocate):
        def child():
            for call in (pin.map, pin.info, lambda: gdr.pin(pin.address, SIZE)):
                with pytest.raises(pygdrcopy.Error, match="parent process") as caught:
                    call()
                assert caught.value.errno == errno.EACCES

        with gdr.pin(allocate(), SIZE) as pin:
            in_fork(child)

    def test_basic_child_thread_pins_buffer(self, gdr, allocate):
        address, together = allocate(), threading.Barrier(2)

        def set_up(_):
            together.wait()
            pin = gdr.pin(address, SIZE)
            pin.map()
            return pin

        with ThreadPoolExecutor(2) as threads:
            first, second = threads.map(set_up, range(2))
            assert first.read(0, SIZE) == second.read(0, SIZE) == DATA
            first.close()
            threads.submit(second.close).result()
            threads.submit(gdr.close).result()

    def test_attributes_sanity(self, gdr, variant):
        needs_v2(gdr)
        assert isinstance(gdr.supports_force_pcie, bool)
        assert (gdr.persistent is None) == (gdr.driver_version == (2, 4))
        if variant and gdr.persistent is not None:
            assert gdr.persistent is (variant.mode != "revoking")
