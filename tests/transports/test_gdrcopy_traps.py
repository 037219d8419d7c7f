"""The faults of the real libgdrapi and gdrdrv, which pygdrcopy and gdr_copy must hide."""

import contextlib
import ctypes
import errno
import mmap
import os
import threading
from pathlib import Path

import pytest

import pygdrcopy
import ucx_md
from doubles import sim_gdrapi
from doubles.sim_gdrapi import DEFAULT, DMABUF, OLDEST, Variant
from pygdrcopy import _dmabuf, _errors
from support.driver import CHUNK, read, with_gpu, write
from support.gdr import PAGE
from support.processes import in_fork, in_subprocess
from ucx_md import Span

pytestmark = pytest.mark.sim_gpu

HUGE = 8 << 30
PINS_TO_WRAP = 2**32 * mmap.PAGESIZE // HUGE


def descriptors(target):
    links = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(entry))
    return sum(target in link for link in links)


@pytest.fixture
def huge(gpu):
    """An allocation of `HUGE` bytes, which is never touched beyond its first page."""
    with DEFAULT.bar1_room(4 * HUGE):
        yield gpu.alloc(HUGE)


@pytest.fixture
def no_module(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_GDRAPI_MODULE", "0")
    for name in ("_NODE", "_MODULE"):
        monkeypatch.setattr(_errors, name, str(tmp_path / "absent"))


def test_a_context_refuses_before_its_handles_wrap(gpu, huge):
    oldest, other = gpu.alloc(CHUNK), gpu.alloc(CHUNK)
    write(oldest, b"mine")
    with pygdrcopy.Gdr() as gdr, gdr.pin(oldest, PAGE) as kept:
        for _ in range(PINS_TO_WRAP):
            gdr.pin(huge, HUGE).close()
        with pytest.raises(pygdrcopy.Error, match="open a new Gdr") as caught:
            wrapped = gdr.pin(other, PAGE)
            wrapped.map()
            wrapped.write(0, b"lost")
            assert read(oldest, 4) == b"mine"
        assert caught.value.errno == errno.EOVERFLOW
        kept.map()
        assert kept.read(0, 4) == b"mine"


def test_the_domain_outlasts_a_contexts_handles(gpu, huge):
    oldest, other, before = gpu.alloc(CHUNK), gpu.alloc(CHUNK), descriptors("/dev/null")
    with (
        ucx_md.open_domain("gdr_copy") as domain,
        ucx_md.Context(domains=[domain], cache=False) as context,
    ):
        with context.register(Span(oldest, 8)) as early:
            for _ in range(PINS_TO_WRAP):
                context.register(Span(huge, HUGE)).close()
            with context.register(Span(other, 8)) as late:
                early.write(0, b"early")
                late.write(0, b"later")
            assert (read(oldest, 5), read(other, 5)) == (b"early", b"later")
            assert descriptors("/dev/null") == before + 2
        assert descriptors("/dev/null") == before + 1
    assert descriptors("/dev/null") == before


@pytest.mark.parametrize("variant", [OLDEST, Variant(6, "revoking", module=3)], ids=str)
def test_short_pins_do_not_share_a_handle(gpu, monkeypatch, variant):
    one, two = gpu.alloc(CHUNK), gpu.alloc(CHUNK)
    with pygdrcopy.Gdr(variant.select(monkeypatch)) as gdr:
        for pin, data in zip([gdr.pin(one, 8), gdr.pin(two, 8)], [b"one", b"two"], strict=True):
            assert (pin.info().address, pin.info().length) == (pin.address, PAGE)
            pin.map()
            pin.write(0, data)
            with pytest.raises(ValueError, match="out of bounds"):
                pin.write(8, b"x")
    assert (read(one, 3), read(two, 3)) == (b"one", b"two")


def test_a_failed_remap_is_an_error_and_try_falls_back(gpu, monkeypatch):
    monkeypatch.setenv("SIM_GDRAPI_COHERENT", "1")
    address = gpu.alloc(CHUNK)
    with pygdrcopy.Gdr() as gdr, gdr.pin(address, PAGE) as pin:
        DEFAULT.fail("map", errno.EAGAIN)
        with pytest.raises(pygdrcopy.Error) as caught:
            pin.map()
        assert caught.value.errno == errno.EAGAIN
    with ucx_md.open_domain("gdr_copy", use_pcie="try") as domain:
        DEFAULT.fail("map", errno.EAGAIN)
        with ucx_md.register(Span(address, 8), domains=domain) as registration:
            ((pin,),) = (region.handle for region in registration.regions(domain))
            assert pin.info().mapping_type is pygdrcopy.MappingType.CACHING


def open_without_standard_input():
    os.close(0)
    with pygdrcopy.Gdr() as gdr:
        return gdr.driver_version, os.open(os.devnull, os.O_RDONLY)


def test_opening_with_standard_input_closed_leaves_it_closed():
    assert in_subprocess(open_without_standard_input).value == ((2, 6), 0)


@pytest.mark.parametrize(
    ("variant", "persistent"),
    [
        (Variant(6, "persistent", module=4), None),
        (Variant(6, "revoking", module=4), None),
        (Variant(4, "persistent", module=6), None),
        (Variant(6, "revoking", module=3), False),
        (Variant(5, "revoking", module=6), False),
        (Variant(6, "persistent", module=5), True),
        (DMABUF, True),
    ],
    ids=str,
)
def test_persistence_is_none_where_it_cannot_be_known(monkeypatch, variant, persistent):
    with pygdrcopy.Gdr(variant.select(monkeypatch)) as gdr:
        assert gdr.persistent is persistent


@pytest.mark.parametrize(
    ("variant", "built_in"),
    [(DEFAULT, "0"), (Variant(6, "revoking"), "1"), (Variant(6, "persistent", module=4), "1")],
    ids=str,
)
def test_pcie_is_refused_at_open_where_the_module_lacks_it(gpu, monkeypatch, variant, built_in):
    library, before = variant.select(monkeypatch), descriptors("/dev/null")
    monkeypatch.setenv("SIM_GDRAPI_FORCE_PCIE", built_in)
    monkeypatch.setenv("SIM_GDRAPI_COHERENT", "1")
    with pytest.raises(ucx_md.InvalidParamError, match=r"use_pcie=yes needs gdrdrv 2\.5"):
        ucx_md.open_domain("gdr_copy", use_pcie="yes", library=library)
    assert descriptors("/dev/null") == before
    with (
        ucx_md.open_domain("gdr_copy", use_pcie="try", library=library) as domain,
        ucx_md.register(Span(gpu.alloc(CHUNK), 8), domains=domain) as registration,
    ):
        registration.write(0, b"works")
        assert read(registration.address, 5) == b"works"


class TestDmaBuf:
    def test_it_stands_in_for_a_missing_module(self, no_module):
        with pygdrcopy.Gdr() as gdr:
            assert (gdr.driver_version, gdr.page_size) == (None, mmap.PAGESIZE)

    def test_a_freed_neighbour_in_another_host_page_fails_nothing(self, gpu, no_module):
        addresses = [gpu.alloc(8) for _ in range(2 * PAGE // 256)]
        neighbour = next(address for address in addresses if not address % PAGE)
        ours = neighbour + mmap.PAGESIZE
        assert ours in addresses
        gpu.free(neighbour)
        with ucx_md.open_domain("gdr_copy") as domain:
            with ucx_md.register(Span(ours, 8), domains=domain) as registration:
                registration.write(0, b"survivor")
            assert domain.attr.reg_alignment == mmap.PAGESIZE
        assert read(ours, 8) == b"survivor"

    def test_a_forked_child_drops_the_descriptors(self, gpu, no_module):
        def child():
            assert descriptors("sim-dmabuf") == before
            in_fork(lambda: None)

        def churn():
            while not done.is_set():
                with gdr.pin(address, PAGE) as own:
                    own.map()
                    mapped.read(0, 7)

        address, before, done = gpu.alloc(CHUNK), descriptors("sim-dmabuf"), threading.Event()
        with pygdrcopy.Gdr() as gdr, gdr.pin(address, PAGE), gdr.pin(address, PAGE) as mapped:
            mapped.map()
            thread = threading.Thread(target=churn)
            thread.start()
            try:
                for _ in range(5):
                    in_fork(child)
            finally:
                done.set()
                thread.join()
            mapped.write(0, b"parent")
            assert (read(address, 6), descriptors("sim-dmabuf")) == (b"parent", before + 2)

    @pytest.mark.parametrize(("forced", "code"), [("1", errno.ENOTSUP), ("0", errno.ENODEV)])
    def test_a_gpu_that_cannot_map_is_refused_at_open(self, no_module, monkeypatch, forced, code):
        monkeypatch.setenv("GDRCOPY_USE_DMABUF_MMAP", forced)
        monkeypatch.setenv("SIM_CUDA_DMABUF_MMAP", "0")
        with pytest.raises(pygdrcopy.UnavailableError, match="no GPU here can map") as caught:
            pygdrcopy.Gdr()
        assert caught.value.errno == code
        with pytest.raises(ucx_md.NoDeviceError, match="DMA_BUF_MMAP_SUPPORTED"):
            ucx_md.open_domain("gdr_copy")

    @pytest.mark.parametrize("forced", ["1", "0"])
    def test_a_missing_libcuda_so_is_named(self, no_module, monkeypatch, tmp_path, forced):
        monkeypatch.setenv("GDRCOPY_USE_DMABUF_MMAP", forced)
        monkeypatch.setenv("SIM_GDRAPI_LIBCUDA_SO", "0")
        monkeypatch.setattr(_dmabuf, "_UNVERSIONED", str(tmp_path / "libcuda.so"))
        with pytest.raises(ucx_md.NoDeviceError, match=r"link libcuda\.so to libcuda\.so\.1"):
            ucx_md.open_domain("gdr_copy")
        monkeypatch.setattr(_dmabuf, "_UNVERSIONED", "libcuda.so.1")
        with pytest.raises(ucx_md.NoDeviceError, match=r"CUDA 13\.3") as caught:
            ucx_md.open_domain("gdr_copy")
        assert "link libcuda.so" not in str(caught.value)


@with_gpu
def write_through_the_bare_double(gpu, minor, length, huge_pins):
    """Pin two allocations, write for one of them, and return the first bytes of both."""
    gdr, word = ctypes.CDLL(str(sim_gdrapi.build(minor))), ctypes.c_uint64
    gdr.gdr_open.restype = word
    gdr.sim_gdr_resize_bar1(word(2 * HUGE))
    context, mapping = word(gdr.gdr_open()), word()

    def pin(address, size):
        handle = word()
        assert not gdr.gdr_pin_buffer(
            context, *map(word, (address, size, 0, 0)), ctypes.byref(handle)
        )
        return handle

    addresses, huge = [gpu.alloc(CHUNK), gpu.alloc(CHUNK)], gpu.alloc(HUGE)
    for address in addresses:
        write(address, b"--")
    handles = [pin(addresses[0], length)]
    for _ in range(huge_pins):
        assert not gdr.gdr_unpin_buffer(context, pin(huge, HUGE))
    handles.append(pin(addresses[1], length))
    handle = handles[1 if huge_pins else 0]
    assert not gdr.gdr_map(context, handle, ctypes.byref(mapping), word(length))
    ctypes.memmove(mapping.value, b"me", 2)
    return [read(address, 2) for address in addresses]


def test_the_double_confuses_handles_as_gdrdrv_does():
    def landing(*arguments):
        return in_subprocess(write_through_the_bare_double, *arguments).value

    # A write for the first of two short pins lands in the second, but only on gdrdrv 2.3.
    assert landing(3, 8, 0) == [b"--", b"me"]
    assert landing(4, 8, 0) == [b"me", b"--"]
    # After the wrap, a write for the second lands in the oldest pin.
    assert landing(6, PAGE, PINS_TO_WRAP) == [b"me", b"--"]
