"""`alloc`: what it gives, how it pins, and that a failure leaves nothing behind."""

import ctypes
import mmap
import re
import signal
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support import command
from support.pages import MAP_FIXED, Pages, libc
from support.paths import TESTS
from support.processes import in_subprocess
from ucx_md import InvalidParamError, MdAttr, MdFlag, MemoryType, OutOfMemoryError, cuda
from ucx_md._memory import placement
from ucx_md._native.api import lib

KIB, MIB, PAGE = 1 << 10, 1 << 20, mmap.PAGESIZE


def mapped(address):
    """Tell whether an address can be written."""
    ranges = re.findall(r"(?m)^(\w+)-(\w+) rw", Path("/proc/self/maps").read_text())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


class Recorder(ucx_md.MemoryDomain):
    """Records its pins, and raises `error` in place of pin number `fail_at`."""

    name = "recorder"

    def __init__(self, *, fail_at=None, error=None, **attr):
        self.fail_at, self.error, self.given = fail_at, error, attr
        self.asked, self.pins, self.unpinned_while_mapped = [], set(), []

    def describe(self):
        return MdAttr(flags=MdFlag.REG, reg_mem_types={"host", "cuda"}, **self.given)

    def pin(self, span, access):
        self.asked.append(span)
        if self.fail_at is not None and len(self.asked) > self.fail_at:
            raise self.error
        self.pins.add(span)
        return span

    def unpin(self, handle):
        self.pins.remove(handle)
        self.unpinned_while_mapped.append(mapped(handle.address))


def run(code, **environment):
    """Run a script in a new process, and return its output."""
    program = "import ucx_md\n" + textwrap.dedent(code)
    return command.python(program, path=TESTS, **environment).stdout


@pytest.mark.parametrize("mem_type", ["host", "cuda", "cuda-managed"])
@pytest.mark.parametrize("alignment", [None, 8, 64 * KIB, "4M"])
def test_memory_is_aligned_registered_and_usable(mem_type, alignment):
    data = np.random.default_rng(0).integers(256, size=5001, dtype="uint8")
    with ucx_md.alloc(data.size, mem_type=mem_type, alignment=alignment) as buffer:
        assert buffer.address % {None: 256, 8: 256, "4M": 4 * MIB}.get(alignment, alignment) == 0
        assert (buffer.length, buffer.mem_type) == (data.size, mem_type)
        assert (buffer.domains, buffer.seams) == (("cuda_copy",), ())
        assert (buffer.device is None) == (mem_type == "host")
        misses = ucx_md.stats().misses
        ucx_md.register(buffer.view(100, "uint8", 7)).close()
        assert ucx_md.stats().misses == misses
        back = np.zeros_like(data)
        ucx_md.copy(buffer, data)
        ucx_md.copy(back, buffer)
        assert np.array_equal(back, data)


@pytest.mark.parametrize("mem_type", ["host", "cuda"])
def test_the_domains_alignment_counts_and_their_pins_stay_inside(mem_type):
    domain = Recorder(reg_alignment=256 * KIB)
    with ucx_md.alloc(300 * KIB, mem_type=mem_type, alignment=512, domains=[domain]) as buffer:
        assert buffer.address % (256 * KIB) == 0
        assert [(pin.address, pin.length) for pin in domain.pins] == [(buffer.address, 512 * KIB)]
        assert mem_type == "cuda" or mapped(buffer.address + 512 * KIB - 1)
    assert not domain.pins


@pytest.mark.parametrize(
    ("text", "size"), [("64kb", 64 * KIB), ("1.5 MiB", 3 * MIB // 2), ("1e3", 1000), (1e3, 1000)]
)
def test_sizes_may_be_text_or_numpy_integers(text, size):
    assert ucx_md.alloc(text).length == ucx_md.alloc(np.int64(size)).length == size


@pytest.mark.parametrize("mem_type", ["host", "cuda"])
def test_nothing_can_be_allocated(mem_type):
    domain = Recorder()
    buffer = ucx_md.alloc(0, mem_type=mem_type, domains=[domain])
    assert (buffer.length, domain.asked) == (0, [])
    assert np.from_dlpack(buffer, device="cpu").shape == (0,)


@pytest.mark.parametrize("make", [ucx_md.alloc, ucx_md.Pool])
@pytest.mark.parametrize(
    "options",
    [
        *({"nbytes": size} for size in (-1, 1.5, True, None, "lots", "inf", 2**63, 2**64)),
        *({"alignment": alignment} for alignment in (0, 3, -8, 8.5, 2**63)),
        {"mem_type": "gpu"},
        {"device": -1},
        {"device": 99},
        {"device": 99, "mem_type": "cuda"},
        {"shared": "maybe"},
        {"huge_pages": "some"},
        {"numa_node": 4096},
        {"numa_node": 0, "mem_type": "cuda"},
        {"chunk_size": 0},
        {"progress": 5},
    ],
    ids=repr,
)
def test_bad_arguments_are_refused(make, options):
    with pytest.raises(InvalidParamError):
        make(**{"nbytes": 4096} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"mem_type": "cuda", "domains": ["host"]},
        {"mem_type": "rocm", "domains": ()},
        {"mem_type": "cuda-managed", "shared": True},
    ],
    ids=repr,
)
def test_what_no_domain_can_do_is_refused(options):
    with pytest.raises(ucx_md.UnsupportedError, match=options["mem_type"]):
        ucx_md.alloc(4096, **options)


def resident_pages(buffer):
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(buffer.address // PAGE * 8)
        entries = np.frombuffer(pagemap.read(-(-buffer.length // PAGE) * 8), "uint64")
    return int((entries >> 63).sum())


@pytest.mark.parametrize("options", [{}, {"huge_pages": False}, {"shared": True}], ids=repr)
def test_host_memory_is_resident_and_taken_to_the_page(options):
    with ucx_md.alloc(41 * MIB + 1, domains=(), **options) as buffer:
        assert resident_pages(buffer) == 41 * MIB // PAGE + 1
        assert "shared" in options or not mapped(buffer.address + 41 * MIB + PAGE)
        assert not np.from_dlpack(buffer).any()
    assert not mapped(buffer.address)


def test_huge_pages_are_used_unless_switched_off(monkeypatch):
    size = placement.huge_page_size()
    if not 0 < size <= 2 * MIB:
        pytest.skip("transparent huge pages are off")
    assert ucx_md.alloc("8M", domains=(), huge_pages=False).huge_page_bytes == 0
    with ucx_md.alloc("33M", domains=()) as buffer:
        assert buffer.address % size == 0
        if not buffer.huge_page_bytes:
            pytest.skip("the kernel has no huge page to give")
        assert buffer.huge_page_bytes <= 32 * MIB
    monkeypatch.setenv("UCXMD_HUGE_PAGES", "Off")
    assert ucx_md.alloc("8M", domains=()).huge_page_bytes == 0


def test_a_chosen_numa_node_is_reported():
    node = next(node for node in sorted(placement.nodes()) if placement.node_cpus(node) or not node)
    assert ucx_md.alloc("1M", numa_node=node).numa_node == node
    assert ucx_md.alloc("1M", mem_type="cuda").numa_node is None


def test_only_exclusive_domains_are_pinned_in_chunks():
    chunked, whole, calls = Recorder(exclusive=True), Recorder(), []
    size = 2 * MIB + 5
    buffer = ucx_md.alloc(
        size, domains=[whole, chunked], chunk_size="1M", progress=lambda *call: calls.append(call)
    )
    assert calls == [(MIB, size), (2 * MIB, size), (size, size)]
    assert [span.length for span in chunked.asked] == [MIB, MIB, PAGE]
    assert [span.length for span in whole.asked] == [2 * MIB + PAGE]
    assert buffer.seams == (MIB, 2 * MIB)
    assert buffer.view(MIB, "uint8", 16).seams == (MIB - 16,)
    assert buffer.view(MIB, "uint8", MIB).seams == ()
    buffer.close()
    assert chunked.unpinned_while_mapped + whole.unpinned_while_mapped == [True] * 4


@pytest.mark.parametrize("mem_type", ["host", "cuda"])
def test_nothing_stays_in_the_cache_once_the_memory_is_freed(mem_type):
    asked, later = (Recorder(cache_mem_types={"host", "cuda"}) for _ in range(2))
    with ucx_md.alloc("1M", mem_type=mem_type, domains=[asked]) as buffer:
        ucx_md.register(buffer.view(8, "uint8", 5000), domains=[later]).close()
    assert not asked.pins | later.pins
    if mem_type == "host":
        assert asked.unpinned_while_mapped + later.unpinned_while_mapped == [True, True]


def test_a_domains_largest_pin_makes_seams_too():
    assert ucx_md.alloc("2M", domains=[Recorder(max_reg=MIB)]).seams == (MIB,)


def test_our_copies_cross_seams():
    data = np.random.default_rng(1).integers(256, size=MIB, dtype="uint8")
    with ucx_md.alloc(MIB, chunk_size="256K") as host, ucx_md.alloc(MIB, mem_type="cuda") as device:
        assert len(host.seams) == 3
        array = np.from_dlpack(host)
        array[:] = data
        ucx_md.copy(device, host)
        array[:] = 0
        ucx_md.copy(host, device)
        assert np.array_equal(array, data)


@pytest.mark.parametrize("make", [ucx_md.alloc, ucx_md.Pool])
@pytest.mark.parametrize("error", [ucx_md.DriverError, OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("step", range(5))
def test_a_failure_at_any_step_of_a_chunked_pin_is_rolled_back(make, error, step):
    chunked = Recorder(exclusive=True, fail_at=step, error=error("injected"))
    whole = Recorder(fail_at=0, error=error("injected"))
    with pytest.raises(error, match="injected") as caught:
        make("1M", domains=[chunked, whole], chunk_size="256K")
    assert caught.traceback  # its frames are still alive, and must not hold the memory
    assert chunked.unpinned_while_mapped == [True] * step
    assert not chunked.pins
    assert not mapped(chunked.asked[0].address)
    chunked.fail_at = whole.fail_at = None
    with make("1M", domains=[chunked, whole], chunk_size="256K"):
        assert (len(chunked.pins), len(whole.pins)) == (4, 1)


@pytest.mark.sim_gpu
@pytest.mark.parametrize("step", range(4))
def test_the_drivers_refusal_of_any_chunk_is_rolled_back(step):
    before = sim_cuda.host_pins()
    sim_cuda.fail("cuMemHostRegister", 2, after=step, times=-1)
    with pytest.raises(OutOfMemoryError) as caught:
        ucx_md.alloc("1M", chunk_size="256K")
    assert caught.value.limit in ("ram", "memlock")
    assert set(sim_cuda.host_pins()) <= set(before)


def test_ctrl_c_stops_between_chunks():
    domain = Recorder(exclusive=True)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ucx_md.alloc(
                "1M",
                domains=[domain],
                chunk_size="256K",
                progress=lambda done, total: (
                    done == total // 2 and signal.raise_signal(signal.SIGINT)
                ),
            )
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (len(domain.asked), domain.pins) == (2, set())
    assert not mapped(domain.asked[0].address)


def test_a_failed_pin_of_gpu_memory_frees_it():
    domain = Recorder(fail_at=0, error=ucx_md.DriverError("injected"))
    with pytest.raises(ucx_md.DriverError):
        ucx_md.alloc("4M", mem_type="cuda", domains=[domain])
    assert cuda.identify(domain.asked[0].address, 1) is None


def test_views_stay_pinned_after_the_context_closes():
    domain = Recorder()
    with ucx_md.Context(domains=[domain]) as context, context.alloc(4096) as buffer:
        array = np.from_dlpack(buffer)
    for make in (context.alloc, context.Pool):
        with pytest.raises(InvalidParamError, match="closed"):
            make(4096)
    array[:] = 1
    assert len(domain.pins) == 1
    del array
    assert not domain.pins


@pytest.mark.parametrize("size", [2**46, 2**63 - 1])
def test_more_than_the_machine_has_is_refused_untouched(size):
    with pytest.raises(OutOfMemoryError, match="alloc of") as caught:
        ucx_md.alloc(size)
    assert caught.value.limit in ("ram", "cgroup")
    assert caught.value.available < size <= caught.value.requested


def test_an_alignment_beyond_the_address_space_is_out_of_memory():
    with pytest.raises(OutOfMemoryError, match="mmap"):
        ucx_md.alloc(1, alignment=2**62)


@pytest.mark.parametrize("make", [ucx_md.alloc, ucx_md.Pool])
def test_a_full_gpu_is_named_and_the_next_allocation_works(make):
    with cuda.context():
        total = cuda.call("cuMemGetInfo")[1]
    with pytest.raises(OutOfMemoryError, match="GPU memory") as caught:
        make(2 * total, mem_type="cuda")
    error = caught.value
    assert (error.limit, error.total) == ("gpu", total)
    assert error.available <= total < 2 * total <= error.requested
    assert ucx_md.query(ucx_md.alloc("1M", mem_type="cuda")).mem_type is MemoryType.CUDA


def test_without_a_gpu_the_locked_memory_limit_is_named():
    output = run(
        """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 16))
        # Drop this thread's capabilities: with IPC_LOCK there is no limit.
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        try:
            ucx_md.alloc("16M")
        except ucx_md.OutOfMemoryError as error:
            print(error.limit, error.total, error)
        assert ucx_md.alloc("16M", domains=()).domains == ()
        assert ucx_md.alloc("16M", shared=True).domains == ()
        assert ucx_md.alloc("4K").domains == ("host",)
        assert ucx_md.Context(domains=["host"]).alloc("4K", shared=True).domains == ("host",)
        try:
            ucx_md.alloc(1, mem_type="cuda")
        except ucx_md.NoDeviceError:
            print("no device")
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert re.fullmatch(r"memlock 65536 .*16 MiB.*ulimit -l.*domains=\(\).*\nno device\n", output)


def test_views_hit_the_registration_without_the_unmap_watcher():
    code = """
        import numpy
        buffer = ucx_md.alloc("64K", domains=["host"])
        for view in buffer.view(8, "uint8", 5000), numpy.from_dlpack(buffer)[5:9]:
            ucx_md.register(view, domains=["host"]).close()
        print(ucx_md.stats().hits, ucx_md.stats().misses)
    """
    assert run(code, UCXMD_WATCHER="no") == "2 1\n"


def test_a_forked_child_gets_the_data_or_an_error_but_never_zeros():
    run("""
        import ctypes, mmap, os, resource, signal
        from support.processes import in_fork
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def exits_with(status, work):
            def child():
                try:
                    os._exit(work() or 0)
                except ucx_md.StaleError:
                    os._exit(100)
            in_fork(child, status=status)

        kept, left = ucx_md.alloc("1M"), ucx_md.alloc("1M", inherit=False)
        shared = ucx_md.alloc("1M", shared=True, inherit=False)
        device = ucx_md.alloc(64, mem_type="cuda")
        pool, private_pool = ucx_md.Pool("1M"), ucx_md.Pool("1M", inherit=False)
        block, private_block = pool.alloc(64), private_pool.alloc(64)
        for buffer in (kept, left, shared, block, private_block):
            memoryview(buffer)[0] = 7
        for buffer in (kept, block, left, shared, private_block):
            status = 7 if buffer in (kept, block) else 100
            exits_with(status, lambda: memoryview(buffer)[0])
        for buffer in (left, device):
            exits_with(100, lambda: buffer.__dlpack__() and 0)
        exits_with(100, lambda: pool.alloc(64) and 0)
        exits_with(1, lambda: memoryview(ucx_md.Pool(64, domains=()).alloc(1))[0] + 1)

        def read_after_new_mappings(view=memoryview(left)):
            others = [mmap.mmap(-1, 1 << 20) for _ in range(200)]
            return view[0]

        exits_with(-signal.SIGSEGV, read_after_new_mappings)
        exits_with(0, lambda: [each.close() for each in (kept, shared, block, pool)] and 0)
        assert memoryview(left)[0] == memoryview(shared)[0] == 7 and pool.stats().blocks == 1
    """)


def alloc_with_no_mapping_left(shared):
    ucx_md.alloc(1, shared=shared, domains=()).close()
    libc, count = ctypes.CDLL(None), int(Path("/proc/sys/vm/max_map_count").read_text())
    libc.mmap.restype = ctypes.c_size_t
    size = ctypes.c_size_t(2 * count * mmap.PAGESIZE)
    start = libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, ctypes.c_long(0))
    for page in range(start + mmap.PAGESIZE, start + size.value, 2 * mmap.PAGESIZE):
        if libc.mprotect(ctypes.c_size_t(page), mmap.PAGESIZE, mmap.PROT_READ):
            break
    kept = []
    try:
        for _ in range(20):
            kept.append(ucx_md.alloc(1, shared=shared, domains=()))
    except OutOfMemoryError as error:
        return error.limit, error.total == count, "vm.max_map_count" in str(error)
    finally:
        libc.munmap(ctypes.c_size_t(start), size)
    return None


@pytest.mark.parametrize("shared", [False, True])
def test_running_out_of_mappings_is_named(shared):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 1 << 20:
        pytest.skip("this machine allows too many mappings to use them up")
    found = in_subprocess(alloc_with_no_mapping_left, shared).value
    if found is None:
        pytest.skip("this kernel does not enforce vm.max_map_count")
    assert found == ("mappings", True, True)


@pytest.mark.parametrize("shared", [False, True])
def test_huge_pages_that_were_asked_for_and_not_given_are_warned_of(monkeypatch, recwarn, shared):
    monkeypatch.setattr(placement, "huge_page_size", lambda shared: 2 * MIB)
    for given, asked, warnings in (8 * MIB, True, 0), (0, None, 0), (0, True, 1):
        monkeypatch.setattr(placement, "huge_page_bytes", lambda *_, given=given: given)
        ucx_md.alloc("8M", shared=shared, domains=(), huge_pages=asked)
        assert sum("no huge page free" in str(each.message) for each in recwarn) == warnings


def _can_collapse_shared_memory():
    pages, shared = Pages(2 * MIB // PAGE, 2 * MIB), mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    libc("mmap", pages.address, 2 * MIB, 3, shared | MAP_FIXED, -1, 0)
    ctypes.memset(pages.address, 1, 1)
    try:
        libc("madvise", pages.address, 2 * MIB, 25)  # MADV_COLLAPSE
    except OSError:
        return False
    return placement.huge_page_size(shared=True) == 2 * MIB


@pytest.mark.parametrize("chunk_size", [None, "4M"])
def test_shared_memory_gets_huge_pages_whatever_shmem_enabled_says(chunk_size):
    if not _can_collapse_shared_memory():
        pytest.skip("the kernel cannot collapse shared memory into huge pages")
    assert ucx_md.alloc("8M", shared=True, domains=(), huge_pages=False).huge_page_bytes == 0
    options = {"shared": True, "domains": Recorder(exclusive=True), "chunk_size": chunk_size}
    with ucx_md.alloc(33 * MIB + 5, **options) as buffer:
        assert buffer.huge_page_bytes == 32 * MIB
        assert not np.asarray(buffer).any()


def _share_without_huge_pages():
    assert not ctypes.CDLL(None).prctl(41, *map(ctypes.c_long, (1, 0, 0, 0)))  # PR_SET_THP_DISABLE
    with ucx_md.alloc("33M", shared=True, domains=()) as buffer:
        absent = lib.md_maps_absent(buffer.address, buffer.address + buffer.length)
        return buffer.huge_page_bytes, absent


def test_shared_memory_falls_back_quietly_on_small_pages():
    finished = in_subprocess(_share_without_huge_pages)
    assert (finished.value, finished.stderr) == ((0, 0), "")
