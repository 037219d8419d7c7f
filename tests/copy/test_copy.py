"""`copy` between every two kinds of memory, against a plain reference."""

import itertools
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda
from support import command
from support.copies import HOST_KINDS, KINDS, Memory, noise
from support.driver import Gpu, ok
from support.paths import TESTS
from support.waiting import eventually

MIB = 1 << 20


def copy_part(dst, src, to, of, length, **options):
    dst.expected[to : to + length] = src.expected[of : of + length]
    return ucx_md.copy(dst.part(to, length), src.part(of, length), **options)


@pytest.mark.parametrize(("dst_kind", "src_kind"), list(itertools.product(KINDS, KINDS)))
def test_odd_sizes_and_offsets_arrive_and_touch_nothing_else(gpu, dst_kind, src_kind):
    dst, src = Memory(gpu, dst_kind, 5 * MIB, 1), Memory(gpu, src_kind, 5 * MIB, 2)
    stream = gpu.stream()
    for to, of, length in [(13, 7, 5 * MIB - 101), (4097, 3, 1), (MIB - 5, MIB + 9, 70001)]:
        assert copy_part(dst, src, to, of, length).done()
        dst.check()
        copy_part(dst, src, to + 1, of + 30, length, stream=stream).wait()
        dst.check()
    src.check()


@pytest.mark.parametrize(
    ("kind", "size", "path"),
    [
        ("registered", 4 * MIB, "direct"),
        ("pinned", 64, "direct"),
        ("device", 64, "direct"),
        ("pageable", 64, "driver-staged"),
        ("pageable", 16 * MIB, "staged"),
        ("seams", 16 * MIB, "direct+staged"),
    ],
)
def test_the_path_is_reported(gpu, kind, size, path):
    device, other = Memory(gpu, "device", size, 1), Memory(gpu, kind, size, 2)
    assert copy_part(device, other, 0, 0, size).path == path
    assert copy_part(other, device, 0, 0, size).path == path


def test_a_read_only_file_mapping_is_uploaded(gpu, tmp_path):
    device = Memory(gpu, "device", 9 * MIB + 1, 1)
    device.expected = noise(9 * MIB + 1, 2)
    (tmp_path / "data").write_bytes(device.expected)
    with open(tmp_path / "data", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert ucx_md.copy(device.part(), mapping).path == "staged"
    device.check()
    with pytest.raises(ucx_md.InvalidParamError, match="read-only"):
        ucx_md.copy(mapping, device.part())


@pytest.mark.parametrize("size", [1000, 9 * MIB])
@pytest.mark.parametrize("shift", [-777, 0, 777])
def test_overlapping_host_ranges_behave_like_memmove(size, shift):
    data = noise(size + 2000)
    expected = data.copy()
    expected[1000 + shift :][:size] = data[1000:][:size]
    assert ucx_md.copy(data[1000 + shift :][:size], data[1000:][:size]).path == "memmove"
    assert np.array_equal(data, expected)


def test_overlapping_device_ranges_are_refused(gpu):
    device = Memory(gpu, "device", 4096, 1)
    with pytest.raises(ucx_md.InvalidParamError, match="overlaps"):
        ucx_md.copy(device.part(0, 2000), device.part(1000, 2000))
    ucx_md.copy(device.part(), device.part())
    device.check()


@pytest.mark.parametrize(
    "select",
    [
        lambda a: a.T,
        lambda a: a[::-1, ::-1],
        lambda a: a[:, :, ::2],
        lambda a: a[1:, 2:5, 3:],
        lambda a: a[::-2, 1, :],
        lambda a: a[:0],
    ],
)
def test_equal_strided_layouts_copy_their_elements_and_not_their_gaps(select):
    src, dst = (noise(4 * 6 * 7 * 8, seed).view(np.int32).reshape(6, 7, 8) for seed in (1, 2))
    expected = dst.copy()
    select(expected)[...] = select(src)
    ucx_md.copy(select(dst), select(src))
    assert np.array_equal(dst, expected)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda a: (a, np.ones(35, np.int32)), ucx_md.InvalidParamError, "144 bytes .* 140"),
        (lambda a: (a, np.ones((4, 9), np.int32).T), ucx_md.InvalidParamError, "layouts differ"),
        (lambda a: (a[:, :3], np.ones((3, 6), np.int32)), ucx_md.InvalidParamError, "layouts"),
        (lambda a: ([a, bytes(4)], [a + 1, b"abcd"]), ucx_md.InvalidParamError, "read-only"),
        (lambda a: ([a, a[1]], [a + 1, a[1] + 1]), ucx_md.InvalidParamError, "destinations"),
        (lambda a: ([a], [a + 1, a]), ucx_md.InvalidParamError, "1 destinations, but 2"),
        (lambda a: ([a], a + 1), ucx_md.InvalidParamError, "no list"),
        (lambda a: (a, "text"), TypeError, "no buffer"),
        (lambda a: (a, np.empty(18, object)), TypeError, "Python objects"),
    ],
)
def test_a_mismatch_raises_before_a_byte_is_written(make, error, words):
    dst = np.zeros((6, 6), np.int32)
    with pytest.raises(error, match=words):
        ucx_md.copy(*make(dst))
    assert not dst.any()


@pytest.mark.parametrize("stream", ["default", 1.5, -1, 4096, np.int64(4096), True])
def test_a_bad_stream_is_refused(stream):
    with pytest.raises((TypeError, ucx_md.InvalidParamError), match="stream"):
        ucx_md.copy(bytearray(4), b"abcd", stream=stream)


def test_lists_of_mixed_kinds_go_in_one_call(gpu):
    kinds = list(itertools.product(("pageable", "registered", "device"), repeat=2))
    dsts = [Memory(gpu, kind, 1000 + n, n) for n, (kind, _) in enumerate(kinds)]
    srcs = [Memory(gpu, kind, 1000 + n, 50 + n) for n, (_, kind) in enumerate(kinds)]
    transfer = ucx_md.copy([each.part() for each in dsts], [each.part() for each in srcs])
    assert transfer.path == "memmove+direct+driver-staged"
    for dst, src in zip(dsts, srcs, strict=True):
        dst.expected = src.expected
        dst.check()


def test_lists_that_swap_host_buffers_read_before_they_write():
    first, second = bytearray(b"abc"), bytearray(b"xyz")
    ucx_md.copy([first, second], [second, first])
    assert (first, second) == (b"xyz", b"abc")


@pytest.mark.sim_gpu
def test_two_gpus(gpu):
    here = Memory(gpu, "device", 3 * MIB, 1)
    with Gpu(1) as other:
        there, host = Memory(other, "device", 3 * MIB, 2), Memory(other, "pageable", 3 * MIB, 3)
        assert ucx_md.query(there.part()).device == 1
        copy_part(there, here, 5, 9, MIB)
        copy_part(here, there, MIB, 0, 2 * MIB, stream=other.stream()).wait()
        copy_part(host, here, 0, 0, 3 * MIB)
        there.check()
        host.check()
    here.check()


@pytest.mark.sim_gpu
@pytest.mark.parametrize("queued", [False, True])
def test_another_gpus_vmm_memory_is_reached_by_the_peer_call(gpu, queued):
    here, stream = Memory(gpu, "vmm", MIB, 1), gpu.stream() if queued else None
    with Gpu(1) as other:
        there, before = Memory(other, "vmm", MIB, 2), sim_cuda.calls("cuMemcpyPeerAsync")
        copy_part(there, here, 5, 9, 70001, stream=stream).wait()
        assert sim_cuda.calls("cuMemcpyPeerAsync") == before + 1
        there.check()


@pytest.mark.sim_gpu
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_default_stream_of_torchs_means_the_gpu_that_it_names(gpu, kind):
    src, dst = Memory(gpu, kind, 4096, 1), Memory(gpu, "device", 4096, 2)
    stream = SimpleNamespace(cuda_stream=0, device=SimpleNamespace(index=1))
    with Gpu(1):
        sim_cuda.stall(0, 0.1)
        ok(cu.cuMemsetD8Async(src.address, 7, 4096, 0))
    src.expected[:] = 7
    copy_part(dst, src, 0, 0, 4096, stream=stream).wait()
    dst.check()


def test_a_long_download_to_an_odd_address_arrives(gpu):
    host, device = Memory(gpu, "pinned", 17 * MIB, 1), Memory(gpu, "device", 17 * MIB, 2)
    assert copy_part(host, device, 17, 3, 16 * MIB + 5).path == "direct"
    host.check()


@pytest.mark.parametrize("size", [100, 3 * MIB])
@pytest.mark.parametrize("kind", KINDS[:5])
def test_stream_order_holds_on_every_path(gpu, kind, size):
    stream = gpu.stream()
    device, middle = Memory(gpu, "device", size, 1), Memory(gpu, kind, size, 2)
    last = Memory(gpu, "pinned", size, 3)
    sim_cuda.stall(stream, 0.05)
    ok(cu.cuMemsetD8Async(device.address, 77, size, stream))
    device.expected[:] = 77
    copy_part(middle, device, 0, 0, size, stream=stream)
    copy_part(last, middle, 0, 0, size, stream=stream)
    ok(cu.cuMemsetD8Async(device.address, 78, size, stream))
    ok(cu.cuStreamSynchronize(stream))
    last.check()


def test_without_a_stream_it_follows_the_legacy_stream(gpu):
    device, host = Memory(gpu, "device", 3 * MIB, 1), Memory(gpu, "pageable", 3 * MIB, 2)
    sim_cuda.stall(0, 0.05)
    ok(cu.cuMemsetD8Async(device.address, 5, 3 * MIB, 0))
    ucx_md.copy(host.part(), device.part())
    assert (host.array == 5).all()


def test_without_a_stream_it_follows_the_producers(gpu):
    device, stream = Memory(gpu, "device", 4096, 1), gpu.stream()

    class Producer:
        __cuda_array_interface__ = property(
            lambda _: {
                "shape": (4096,),
                "typestr": "|u1",
                "data": (device.address, False),
                "version": 3,
                "stream": int(stream),
            }
        )

    sim_cuda.stall(stream, 0.05)
    ok(cu.cuMemsetD8Async(device.address, 6, 4096, stream))
    ucx_md.copy(host := bytearray(4096), Producer())
    assert host == bytes([6]) * 4096


def test_a_queued_copy_keeps_its_source_and_its_pin_until_it_has_run(gpu):
    stream, device = gpu.stream(), Memory(gpu, "device", MIB, 1)
    device.expected, source = noise(MIB, 2), noise(MIB, 2)
    alive, address = weakref.ref(source), source.ctypes.data
    with ucx_md.register(source):
        sim_cuda.stall(stream, 0.5)
        transfer = ucx_md.copy(device.part(), source, stream=stream)
    del source
    assert not transfer.done()
    assert alive() is not None
    assert ucx_md.cuda.pinned_range(address)
    del transfer
    assert eventually(lambda: alive() is None)
    assert not ucx_md.cuda.pinned_range(address)
    device.check()


def test_a_capturing_stream_is_refused_and_its_capture_survives(gpu):
    stream, device = gpu.stream(), Memory(gpu, "device", 64, 1)
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        with pytest.raises(ucx_md.UnsupportedError, match="capturing"):
            ucx_md.copy(device.part(), bytes(64), stream=stream)
    finally:
        ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(stream))))
    device.check()


def test_an_open_pin_of_replaced_pages_never_supplies_old_bytes(gpu):
    mapping, device = mmap.mmap(-1, MIB, mmap.MAP_PRIVATE), Memory(gpu, "device", MIB, 1)
    for value in range(1, 21):
        with ucx_md.register(mapping) as registration:
            mapping.madvise(mmap.MADV_DONTNEED)
            mapping[:] = bytes([value]) * MIB
            ucx_md.copy(device.part(), mapping)
            assert registration.valid != ucx_md._cache.watcher.mode()[0]
        if not ucx_md._cache.watcher.mode()[0]:
            pytest.skip("without the watcher nothing reports MADV_DONTNEED")
        device.expected[:] = value
        device.check()


def test_threads_copy_at_once_without_a_context_of_their_own(gpu):
    size = 3 * MIB
    jobs = [
        (Memory(gpu, "device", size, n), Memory(gpu, HOST_KINDS[n % 4], size, 10 + n))
        for n in range(8)
    ]

    def bounce(job):
        device, host = job
        for shift in range(1, 5):
            copy_part(device, host, shift, 0, size - shift)
            copy_part(host, device, 0, 0, size)
        return int(ok(cu.cuCtxGetCurrent()))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(bounce, jobs)) == {0}
    for memory in itertools.chain(*jobs):
        memory.check()


@pytest.mark.sim_gpu
@pytest.mark.parametrize("after", [0, 1, 5])
@pytest.mark.parametrize("upload", [True, False])
def test_an_error_in_mid_copy_leaves_nothing_in_flight(gpu, after, upload):
    device, host = Memory(gpu, "device", 16 * MIB, 1), Memory(gpu, "pageable", 16 * MIB, 2)
    dst, src = (device, host) if upload else (host, device)
    sim_cuda.fail("cuMemcpyAsync", 999, after=after)
    with pytest.raises(ucx_md.DriverError, match="copy failed"):
        ucx_md.copy(dst.part(), src.part())
    ucx_md.copy(seen := np.empty(16 * MIB, np.uint8), dst.part())
    ok(cu.cuCtxSynchronize())
    dst.expected = seen
    dst.check()
    copy_part(dst, src, 0, 0, 16 * MIB)
    dst.check()


@pytest.mark.sim_gpu
def test_no_memory_for_staging_is_an_out_of_memory_error():
    command.python(
        """
import pytest, ucx_md
from doubles import sim_cuda
device, data = ucx_md.alloc("8M", mem_type="cuda"), bytes(range(256)) * 32768
sim_cuda.fail("cuMemHostAlloc", 2, times=-1)
with pytest.raises(ucx_md.OutOfMemoryError, match="staging") as caught:
    ucx_md.copy(device, data)
assert caught.value.requested
sim_cuda.clear_failures()
ucx_md.copy(device, data)
ucx_md.copy(back := bytearray(len(data)), device)
assert back == data
""",
        path=TESTS,
    )


@pytest.mark.parametrize("stream", [None, 0])
def test_staging_is_checked_against_the_cgroup_limit_first(stream):
    command.python(f"""
import pytest, ucx_md
from ucx_md._base import resources
device, data = ucx_md.alloc("8M", mem_type="cuda"), bytes(range(256)) * 32768
resources.cgroup_room = lambda: resources.Room(1 << 20, 1 << 30)
with pytest.raises(ucx_md.OutOfMemoryError, match="staging.*cgroup"):
    ucx_md.copy(device, data, stream={stream})
resources.cgroup_room = lambda: None
assert ucx_md.copy(device, data, stream={stream}).path == "staged"
ucx_md.copy(back := bytearray(len(data)), device)
assert back == data
""")


def test_a_fork_beside_host_copies_leaves_the_child_able_to_copy():
    command.python("""
import os, signal, sys, threading, ucx_md
sys.setswitchinterval(1e-4)
ucx_md.copy(bytearray(1), b"a")
def copy_on():
    while going:
        ucx_md.copy(bytearray(1), b"a")
going, failed = True, False
for _ in range(3):
    threading.Thread(target=copy_on).start()
for _ in range(200):
    if not os.fork():
        signal.alarm(20)
        ucx_md.copy(bytearray(1), b"a")
        os._exit(0)
    if failed := os.wait()[1]:
        break
going = False
assert not failed
""")


def test_host_copies_need_no_cuda_and_their_threads_sleep_and_survive_fork():
    command.python(
        """
import glob, os, time, warnings, ucx_md
warnings.simplefilter("ignore", DeprecationWarning)
def copy():
    data = os.urandom(1 << 20) * 40
    ucx_md.copy(into := bytearray(len(data)), data)
    assert into == data
    names = {path: open(path).read() for path in glob.glob("/proc/self/task/*/comm")}
    return [os.path.dirname(path) for path, name in names.items() if name == "ucx_md copy\\n"]
def ran(tasks):
    time.sleep(0.3)
    return [line for task in tasks for line in open(task + "/status") if "ctxt" in line]
tasks = copy()
assert len(tasks) == min(len(os.sched_getaffinity(0)), 3) - 1
assert ran(tasks) == ran(tasks)
assert "libcuda" not in open("/proc/self/maps").read()
if not os.fork():
    os._exit(len(copy()) != len(tasks))
assert os.wait()[1] == 0
""",
        UCXMD_COPY_THREADS="3",
    )


def test_exit_with_a_copy_still_queued_is_clean():
    command.python(
        """
import ucx_md
from doubles import sim_cuda
first, second = ucx_md.alloc("4M"), ucx_md.alloc("4M")
with ucx_md.cuda.context():
    stream = ucx_md.cuda.call("cuStreamCreate", 1)
    sim_cuda.stall(stream, 0.3)
    assert not ucx_md.copy(first, second, stream=stream).done()
""",
        path=TESTS,
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("registered", [False, True])
def test_over_4_gib(registered):
    size = (4 << 30) + 3 * MIB + 5
    source = np.arange(size // 8 + 1, dtype=np.uint64).view(np.uint8)[:size]
    back = np.zeros(size + 2, np.uint8)
    with (
        ucx_md.alloc(size, mem_type="cuda") as device,
        ucx_md.register_many([source, back] if registered else []),
    ):
        assert ucx_md.copy(device, source).path == ("direct" if registered else "staged")
        ucx_md.copy(back[1:-1], device)
        assert back[0] == back[-1] == 0
        assert np.array_equal(back[1:-1], source)
        # Blocks whose offsets need more than 32 bits.
        last, blocks = size // 4096 - 1, {"block_bytes": 4096, "dst_blocks": [5, 0, 2]}
        ucx_md.copy_blocks(back, device, src_blocks=[last, 7, last - 9], **blocks)
        assert np.array_equal(back[5 * 4096 :][:4096], source[last * 4096 :][:4096])
