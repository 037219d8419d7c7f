"""The ib domain on doubles/verbs.c. test_ib.py runs these, with that on the library path."""

import ctypes
import errno
import faulthandler
import gc
import mmap
import os
import signal
import types

import numpy
import pytest

import ucx_md
import ucx_md_ib
from doubles import sim_cuda
from support.interrupts import interrupt_at
from support.processes import in_fork
from ucx_md import Access, MdFlag, MemoryType

FIELDS = """devices active max_mr_size dmabuf imports reg_errno reg_failures dmabuf_errno fork_safe
    contexts pds mrs address length access pd_handle dmabuf_size dmabuf_offset"""


class Books(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in FIELDS.split()]


@pytest.fixture(autouse=True)
def verbs(monkeypatch):
    """Two active devices with dma-buf and no peermem. Everything must be closed afterwards."""
    books = Books.in_dll(ctypes.CDLL("libibverbs.so.1"), "sim_verbs")
    ctypes.memset(ctypes.addressof(books), 0, ctypes.sizeof(books))
    books.devices, books.active, books.max_mr_size, books.dmabuf = 2, 3, 1 << 40, 1
    monkeypatch.setattr(ucx_md_ib, "_PEERMEM", ())
    yield books
    gc.collect()
    books.devices = 0
    assert (books.contexts, books.pds, books.mrs) == (0, 0, 0)


@pytest.fixture
def peermem(monkeypatch):
    monkeypatch.setattr(ucx_md_ib, "_PEERMEM", (__file__,))


@pytest.fixture
def vram():
    """GPU memory that starts and ends inside a page."""
    with ucx_md.open_domain("cuda_copy") as cuda:
        memory = cuda.mem_alloc(2 << 20, mem_type="cuda")
        yield ucx_md.Span(memory.address + 70_000, 100_000, owner=memory)
        cuda.mem_free(memory)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_each_device_is_an_instance(verbs):
    assert ucx_md_ib.IbDomain.instances() == ["sim0", "sim1"]
    with ucx_md.open_domain("ib:sim1") as ib:
        assert ib.name == "ib:sim1"
    with pytest.raises(ucx_md.NoDeviceError, match=r"'mlx5_9'.*sim0, sim1"):
        ucx_md.open_domain("ib:mlx5_9")


def test_the_plain_name_is_the_first_active_device(verbs):
    for verbs.active, name in ((3, "ib:sim0"), (2, "ib:sim1")):
        with ucx_md.open_domain("ib") as ib:
            assert (ib.name, verbs.contexts) == (name, 1)
    verbs.active = 0
    with pytest.raises(ucx_md.NoDeviceError, match="sim0 has no active port; sim1 has no"):
        ucx_md.open_domain("ib")
    ucx_md.open_domain("ib:sim0").close()
    verbs.devices = 0
    with pytest.raises(ucx_md.NoDeviceError, match="no RDMA device"):
        ucx_md.open_domain("ib")


def test_options_come_from_variables(monkeypatch):
    monkeypatch.setenv("UCXMD_IB_DEVICE", " sim1 ")
    monkeypatch.setenv("UCXMD_IB_KEEP_IDLE", "Yes")
    with ucx_md.open_domain("ib") as ib:
        assert (ib.name, ib.cache_remote) == ("ib:sim1", True)


@pytest.mark.parametrize(
    ("access", "flags"),
    [
        (None, 1),
        (Access.READ, 0),
        (Access.REMOTE_READ, 4),
        (Access.REMOTE_WRITE, 3),
        (Access.REMOTE_ATOMIC, 9),
        (Access.REMOTE_READ | Access.REMOTE_WRITE, 7),
    ],
)
def test_the_device_gets_the_bytes_and_rights_asked_for(verbs, access, flags):
    view = numpy.zeros(10_000, "uint8")[13:5000]
    with ucx_md.open_domain("ib") as ib, ucx_md.register(view, domains=[ib], access=access) as reg:
        assert (verbs.address, verbs.length, verbs.access) == (view.ctypes.data, 4987, flags)
        (region,) = reg.regions(ib)
        assert region.lkey == region.handle.lkey == ~region.rkey & 0xFFFFFFFF


@pytest.mark.parametrize("path", ["host", "dmabuf", "peermem"])
def test_relaxed_ordering_reaches_every_region_but_those_for_atomics(
    verbs, peermem, vram, monkeypatch, path
):
    monkeypatch.setenv("UCXMD_IB_RELAXED_ORDERING", "yes")
    verbs.dmabuf = path == "dmabuf"
    buffer = bytearray(100) if path == "host" else vram
    with ucx_md.open_domain("ib") as ib:
        for access, flags in (Access.REMOTE_WRITE, 3 | 1 << 20), (Access.REMOTE_ATOMIC, 9):
            with ucx_md.register(buffer, domains=[ib], access=access) as reg:
                assert (verbs.address, verbs.access) == (reg.address, flags)


def test_relaxed_ordering_is_refused_by_a_library_without_it(monkeypatch):
    old = types.SimpleNamespace(md_verbs_has_optional_access=lambda: False)
    monkeypatch.setattr(ucx_md_ib, "lib", old)
    with pytest.raises(ucx_md.UnsupportedError, match=r"relaxed_ordering needs.*rdma-core"):
        ucx_md.open_domain("ib", relaxed_ordering=True)


def test_a_key_is_the_rkey_in_four_bytes():
    span = ucx_md.query(memory := bytearray(100))
    with ucx_md.open_domain("ib:sim0") as ib, ucx_md.open_domain("ib:sim1") as peer:
        memh = ib.mem_reg(span.address, len(memory), access=Access.REMOTE_READ)
        assert ib.pack(memh.handle, span) == memh.handle.rkey.to_bytes(4, "little")
        rkey = peer.rkey_unpack(ib.mkey_pack(memh, span.address + 10, 20))
        assert (rkey.address, rkey.length) == (span.address + 10, 20)
        assert rkey.handle.rkey == memh.handle.rkey
        with pytest.raises(ucx_md.InvalidParamError, match="4 bytes, not 3"):
            peer.unpack(bytes(3), span)


def test_a_buffer_over_max_mr_size_is_split_and_not_shortened(verbs):
    verbs.max_mr_size = 40_000
    array = numpy.zeros(100_001, "uint8")
    with ucx_md.open_domain("ib") as ib:
        assert ib.attr.max_reg == 40_000
        with ucx_md.register(array, domains=[ib], access=Access.REMOTE_READ) as reg:
            end = array.ctypes.data
            for region in reg.regions(ib):
                assert region.address == end
                end += region.length
            assert (end, verbs.mrs) == (array.ctypes.data + array.nbytes, 3)
        with pytest.raises(ucx_md.InvalidParamError, match="max_reg"):
            ib.mem_reg(array.ctypes.data, array.nbytes)


@pytest.mark.parametrize(
    ("code", "kind", "text"),
    [
        (errno.ENOMEM, ucx_md.OutOfMemoryError, "no room for another region"),
        (errno.EFAULT, ucx_md.UnsupportedError, "unmapped"),
        (errno.EAGAIN, ucx_md.DriverError, "temporarily unavailable"),
    ],
)
def test_a_failure_is_explained(verbs, code, kind, text):
    with ucx_md.open_domain("ib") as ib:
        verbs.reg_errno, verbs.reg_failures = code, 1000
        with pytest.raises(kind, match=f"100 bytes at 0x.* with ib:sim0.*{text}"):
            ucx_md.register(bytearray(100), domains=[ib])


def test_a_busy_kernel_is_asked_again(verbs):
    with ucx_md.open_domain("ib") as ib:
        verbs.reg_errno, verbs.reg_failures = errno.EAGAIN, 3
        with ucx_md.register(bytearray(100), domains=[ib]):
            assert verbs.mrs == 1


@pytest.mark.parametrize(("release", "purges"), [("5.4.0-42-generic", 1), ("5.12.0", 0)])
def test_a_fork_on_an_old_kernel_finds_no_idle_region(verbs, monkeypatch, release, purges):
    before_fork = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: types.SimpleNamespace(release=release))
        patch.setattr(os, "register_at_fork", lambda before: before_fork.append(before))
        ucx_md_ib._devices._load.__wrapped__()
    assert len(before_fork) == purges
    memory = mmap.mmap(-1, 100, flags=mmap.MAP_PRIVATE)
    with ucx_md.open_domain("ib") as ib:
        for purge in before_fork:
            ucx_md.register(memory, domains=[ib]).close()
            purge()
            assert verbs.mrs == 0


def test_deregistering_on_an_old_kernel_does_not_undo_inherit_false(verbs):
    def read():
        faulthandler.disable()
        ctypes.string_at(address, 1)

    with ucx_md.open_domain("ib") as ib, ucx_md.alloc(1 << 16, inherit=False) as buffer:
        verbs.fork_safe, address = 1, buffer.address
        ucx_md.register(buffer, domains=[ib], access=Access.REMOTE_READ).close()
        assert verbs.mrs == 0
        in_fork(read, status=-signal.SIGSEGV)


def test_an_open_region_outlives_its_domain(verbs):
    with ucx_md.open_domain("ib") as ib:
        reg = ucx_md.register(bytearray(100), domains=[ib])
    assert (verbs.pds, verbs.mrs) == (1, 1)
    with pytest.raises(ucx_md.InvalidParamError, match="closed"):
        _ = ib.pd
    reg.close()
    assert verbs.contexts == 0


@pytest.mark.parametrize("imports", [0, 1])
def test_a_protection_domain_is_adopted_by_descriptor_and_handle(verbs, imports):
    verbs.imports = imports
    with ucx_md.open_domain("ib:sim1") as owner:
        before = descriptors()
        with pytest.raises(ucx_md.InvalidParamError, match="is no protection domain"):
            ucx_md.open_domain("ib", cmd_fd=owner.cmd_fd, pd_handle=2**31)
        with ucx_md.open_domain("ib", cmd_fd=owner.cmd_fd, pd_handle=owner.pd_handle) as ib:
            memory = bytearray(100)
            ib.mem_dereg(ib.mem_reg(ucx_md.query(memory).address, 100))
            assert (ib.name, verbs.pd_handle) == ("ib:sim1", owner.pd_handle)
        assert (verbs.contexts, verbs.pds) == (1, 1)
        assert descriptors() == before


@pytest.mark.parametrize(
    "options",
    [
        {"pd": 0},
        {"pd": 8},
        {"pd": -1},
        {"pd": id(None)},
        {"pd": "0x10"},
        {"cmd_fd": 0},
        {"pd_handle": 0},
        {"pd": 8, "cmd_fd": 0, "pd_handle": 0},
        {"cmd_fd": 999_999, "pd_handle": 0},
        {"pd_handle": 2**32, "cmd_fd": 0},
        {"device": 0},
        {"keep_idle": "maybe"},
        {"relaxed_ordering": "auto"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(ucx_md.InvalidParamError, match=next(iter(options))):
        ucx_md.open_domain("ib", **options)


def test_an_adopted_protection_domain_must_be_on_the_device_named():
    with ucx_md.open_domain("ib:sim1") as owner:
        with pytest.raises(ucx_md.InvalidParamError, match="on sim1, not on sim0"):
            ucx_md.open_domain("ib:sim0", pd=owner.pd)
        with ucx_md.open_domain("ib", pd=owner.pd) as ib:
            assert (ib.name, ib.pd) == (owner.name, owner.pd)


def test_gpu_memory_goes_through_dma_buf_first(verbs, peermem, vram):
    with ucx_md.open_domain("ib") as ib:
        assert MdFlag.REG_DMABUF in ib.attr.flags
        ucx_md.register(vram, domains=[ib]).close()
        before = descriptors()
        with ucx_md.register(vram, domains=[ib], access=Access.REMOTE_WRITE):
            assert (verbs.address, verbs.length, verbs.access) == (vram.address, vram.length, 3)
            start, pages = ucx_md.align_ptr_range(vram.address, vram.length, mmap.PAGESIZE)
            assert (verbs.dmabuf_offset, verbs.dmabuf_size) == (vram.address - start, pages)
            assert descriptors() == before
        assert verbs.mrs == 0


def in_ib_package(frame, event):
    """Accept the calls that the ib package makes, but not the entry to one of its hooks."""
    # The core repeats a hook that a signal stopped before its first line.
    caller = frame.f_back if event == "call" else frame
    return "ucx_md_ib" in caller.f_code.co_filename


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_no_interrupt_is_lost_or_leaves_a_key_working(verbs, peermem, vram, on_gpu, kind):
    def cycle():
        with ucx_md.register(vram if on_gpu else bytearray(100), domains=[ib], access=remote):
            pass

    remote = Access.REMOTE_WRITE
    with ucx_md.open_domain("ib") as ib:
        cycle()
        at = 0
        while (outcome := interrupt_at(at, cycle, in_ib_package, kind)).reached:
            assert outcome.raised and verbs.mrs == 0
            at += 1
        assert at


@pytest.mark.parametrize(
    "obstacle", ["device", "refusal", pytest.param("driver", marks=pytest.mark.sim_gpu)]
)
def test_gpu_memory_falls_back_to_peermem(verbs, peermem, vram, obstacle):
    verbs.dmabuf = obstacle != "device"
    verbs.dmabuf_errno = errno.EINVAL if obstacle == "refusal" else 0
    if obstacle == "driver":
        sim_cuda.fail("cuMemGetHandleForAddressRange", 801)
    with ucx_md.open_domain("ib") as ib, ucx_md.register(vram, domains=[ib]):
        assert (verbs.address, verbs.length, verbs.dmabuf_size) == (vram.address, vram.length, 0)


@pytest.mark.parametrize("dmabuf", [0, 1])
def test_with_neither_the_error_names_both(verbs, vram, dmabuf):
    verbs.dmabuf, verbs.dmabuf_errno = dmabuf, errno.EINVAL
    with ucx_md.open_domain("ib") as ib:
        assert (MemoryType.CUDA in ib.attr.reg_mem_types) == bool(dmabuf)
        with pytest.raises(ucx_md.UnsupportedError, match=r"dma-buf \(.*or nvidia-peermem \("):
            ucx_md.register(vram, domains=[ib])


@pytest.mark.parametrize("keep_idle", [False, True])
def test_idle_gpu_memory_is_kept_only_on_request(verbs, vram, keep_idle):
    with ucx_md.open_domain("ib", keep_idle=keep_idle) as ib:
        ucx_md.register(vram, domains=[ib]).close()
        assert verbs.mrs == keep_idle
