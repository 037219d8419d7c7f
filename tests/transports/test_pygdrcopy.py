"""pygdrcopy's own promises: bounds, threads, lifetimes and reasons. And its double's strictness."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pygdrcopy
from pygdrcopy import MappingType, _errors
from support.driver import write
from support.gdr import PAGE, EveryLibrary
from support.processes import in_fork


class Mapped(EveryLibrary):
    @pytest.fixture
    def pin(self, gdr, gpu):
        address = gpu.cumemalloc(PAGE)
        write(address, bytes(PAGE))
        with gdr.pin(address, PAGE) as pin:
            pin.map()
            yield pin


class TestEveryLibrary(Mapped):
    def test_bounds_are_checked_before_a_byte_moves(self, pin):
        for offset, size in ((PAGE, 1), (PAGE - 7, 8), (-1, 1), (0, PAGE + 1), (2**64 - 1, 2)):
            with pytest.raises(ValueError, match="out of bounds"):
                pin.write(offset, b"x" * size)
            with pytest.raises(ValueError, match="out of bounds"):
                pin.read(offset, size)
        for offset, size in ((0, -1), (0, 2**62), (2**70, 0)):
            with pytest.raises(ValueError, match="out of bounds"):
                pin.read(offset, size)
        assert pin.read(PAGE, 0) == b""
        assert pin.read(0, PAGE) == bytes(PAGE)

    def test_any_contiguous_buffer_is_counted_in_bytes(self, pin):
        words, back = np.arange(6, dtype=np.int32).reshape(2, 3), np.zeros(6, np.int32)
        pin.write(np.int64(12), words)
        pin.read_into(12, back)
        assert back.tolist() == list(range(6))
        for bad in (lambda: pin.write(0, words[:, ::2]), lambda: pin.read_into(0, b"fixed")):
            with pytest.raises((BufferError, ValueError)):
                bad()
        with pytest.raises(TypeError):
            pin.write(0, "text")

    def test_a_pin_can_be_mapped_once_at_a_time(self, pin):
        with pytest.raises(ValueError, match="mapped already"):
            pin.map()
        pin.write(0, b"kept")
        pin.unmap()
        pin.unmap()
        with pytest.raises(ValueError, match="not mapped"):
            pin.read(0, 4)
        pin.map()
        assert pin.read(0, 4) == b"kept"

    def test_closed_objects_refuse_calls_and_close_again(self, gdr, pin):
        for each in (pin, pin, gdr, gdr):
            each.close()
        for call in (pin.map, pin.info, lambda: pin.write(0, b"x"), lambda: gdr.pin(PAGE, PAGE)):
            with pytest.raises(ValueError, match="closed"):
                call()

    def test_what_is_no_gpu_memory_is_refused(self, gdr):
        for address, length in ((0, PAGE), (PAGE, 0), (-PAGE, PAGE), (PAGE, -1), (2**63, 2**63)):
            with pytest.raises(ValueError, match="no range"):
                gdr.pin(address, length)
        host = np.zeros(PAGE, np.uint8)
        with pytest.raises(pygdrcopy.Error, match=f"cannot pin 8 bytes at {host.ctypes.data:#x}"):
            gdr.pin(host.ctypes.data, 8)

    @pytest.mark.parametrize("size", [4, 8])
    def test_an_aligned_word_is_never_torn(self, pin, size):
        words = [b"\0" * size, b"\xff" * size]

        def flip():
            for turn in range(1000):
                pin.write(size, words[turn % 2])

        seen = set()
        with ThreadPoolExecutor(1) as thread:
            writer = thread.submit(flip)
            while not writer.done():
                seen.add(pin.read(size, size))
            writer.result()
        assert seen <= set(words)
        assert pin.read(0, 3 * size) == words[0] + words[1] + words[0]

    def test_threads_pin_and_copy_at_once(self, gdr, pin):
        def churn(index):
            for turn in range(20):
                with gdr.pin(pin.address, PAGE) as own:
                    own.map()
                    own.write(3 * index, bytes([turn]) * 3)
                assert pin.read(3 * index, 3) == bytes([turn]) * 3

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4)))

    def test_closing_waits_for_copies(self, gdr, pin):
        started = threading.Barrier(4)

        def poll():
            started.wait()
            while True:
                pin.read(1, 7)

        with ThreadPoolExecutor(3) as threads:
            pollers = [threads.submit(poll) for _ in range(3)]
            started.wait()
            pin.read(0, PAGE)
            gdr.close()
        assert all("closed" in str(poller.exception()) for poller in pollers)


@pytest.mark.sim_gpu
class TestOnTheDouble(Mapped):
    def test_features_follow_the_release(self, gdr, pin, variant):
        dmabuf = variant.mode == "dmabuf"
        assert gdr.version == (2, variant.minor)
        assert gdr.driver_version == (None if dmabuf else (2, variant.module_minor))
        assert gdr.page_size == pin.info().page_size == (resource.getpagesize() if dmabuf else PAGE)
        assert pin.info().mapping_type is MappingType.WRITE_COMBINING
        pin.unmap()
        refusal = r"libgdrapi 2\.5" if variant.minor < 5 else "error (22|95)"
        with pytest.raises(pygdrcopy.Error, match=refusal):
            pin.map(MappingType.CACHING)
        if not dmabuf:
            with pytest.raises(pygdrcopy.Error, match=refusal):
                gdr.pin(pin.address, PAGE, force_pcie=True)
        assert pin.info().mapping_type is None

    def test_collection_releases_everything(self, gpu, library, variant):
        address, before = gpu.cumemalloc(PAGE), variant.pinned_bytes()
        pin = pygdrcopy.Gdr(library).pin(address, PAGE)
        pin.map()
        pin.write(0, b"the context lives")
        assert variant.pinned_bytes() == before + PAGE
        del pin
        assert variant.pinned_bytes() == before

    @pytest.mark.parametrize("call", ["unmap", "unpin"])
    def test_a_failed_close_is_reported_and_never_repeated(self, pin, variant, call):
        before = variant.pinned_bytes()
        variant.fail(call, errno.EIO)
        with pytest.raises(pygdrcopy.Error) as caught:
            pin.close()
        pin.close()
        assert (caught.value.errno, variant.pinned_bytes()) == (errno.EIO, before - PAGE)


def test_a_missing_library_is_named(tmp_path):
    with pytest.raises(pygdrcopy.UnavailableError, match=r"absent\.so.*LD_LIBRARY_PATH") as caught:
        pygdrcopy.Gdr(tmp_path / "absent.so")
    assert caught.value.errno == errno.ELIBACC
    with pytest.raises(pygdrcopy.UnavailableError, match="undefined symbol: gdr_open"):
        pygdrcopy.Gdr("libm.so.6")


@pytest.mark.sim_gpu
@pytest.mark.parametrize(
    ("module", "mode", "code", "reason"),
    [
        (False, None, errno.ENODEV, "kernel module is not loaded"),
        (True, None, errno.ENOENT, "device node .* is missing"),
        (True, 0o000, errno.EACCES, "no permission"),
        (True, 0o666, errno.EPROTO, "from one release"),
    ],
)
def test_each_obstacle_has_its_reason(tmp_path, monkeypatch, module, mode, code, reason):
    monkeypatch.setenv("SIM_GDRAPI_MODULE", "0")
    monkeypatch.setenv("SIM_GDRAPI_LIBCUDA_SO", "0")
    monkeypatch.setattr(_errors, "_MODULE", str(tmp_path if module else tmp_path / "module"))
    monkeypatch.setattr(_errors, "_NODE", str(tmp_path / "node"))
    if mode is not None:
        (tmp_path / "node").touch(mode)

    def child():
        if mode == 0 and not os.geteuid():
            os.seteuid(65534)
        with pytest.raises(pygdrcopy.UnavailableError, match=reason) as caught:
            pygdrcopy.Gdr()
        assert caught.value.errno == code

    in_fork(child)


def test_it_stands_alone():
    code = "import sys, pygdrcopy; sys.exit(bool({'ucx_md', 'cuda'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.sim_gpu
@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        ("gdr_unpin_buffer(g, h)", "still mapped"),
        ("gdr_close(g)", "still live"),
        ("gdr_unmap(g, h, m, 4096)", "not what was mapped"),
        ("gdr_copy_to_mapping(h, m, bytes(65537), 65537)", "outside the mapping"),
        ("gdr_unmap(pointer(gdr.gdr_open()), h, m, 65536)", "another context's"),
    ],
)
def test_the_double_aborts_on_misuse(misuse, complaint):
    code = f"""
import ctypes, resource
from ctypes import byref, c_void_p as pointer
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cuda, gdr = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libgdrapi.so.2")
gdr.gdr_open.restype = pointer
g, context, address, h, m = pointer(gdr.gdr_open()), pointer(), pointer(), pointer(), pointer()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(byref(address), 65536)
assert not gdr.gdr_pin_buffer(g, address, 65536, 0, 0, byref(h))
assert not gdr.gdr_map(g, h, byref(m), 65536)
gdr.{misuse}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == -signal.SIGABRT
    assert complaint in result.stderr
