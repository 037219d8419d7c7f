"""What the unmap watcher sees, what it leaves alone, and what happens without it."""

import ctypes
import errno
import mmap
import os
import platform
import resource
import struct
import tempfile
from pathlib import Path

import pytest

import ucx_md
from support.fake_domain import Fake, Rig
from support.pages import PAGE, Pages, address_of, anonymous, host, libc, mappings
from support.processes import in_subprocess
from support.waiting import eventually
from support.watcher import meddler, meddling, need_watcher
from ucx_md._cache import watcher

MREMAP_MAYMOVE, MREMAP_FIXED = 1, 2
IPC_PRIVATE, IPC_RMID, SHM_REMAP = 0, 0, 0o40000
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
glibc_only = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs glibc's malloc",
)


@pytest.fixture
def rig():
    need_watcher()
    with Rig() as rig:
        yield rig


def move(source: Pages, target: Pages):
    flags = MREMAP_MAYMOVE | MREMAP_FIXED
    libc("mremap", source.address, source.length, target.length, flags, target.address)
    source.disown()


def shrink(pages):
    libc("mremap", pages.address, pages.length, 3 * PAGE, 0)
    pages.disown(3)


LOSSES = {
    "munmap": Pages.unmap,
    "partial munmap": lambda pages: pages.unmap(2, 3),
    "mremap away": lambda pages: move(pages, Pages(4)),
    "mremap onto": lambda pages: move(Pages(4), pages),
    "mremap smaller": shrink,
    "MAP_FIXED": lambda pages: pages.replace(1, 2),
    "MADV_DONTNEED": lambda pages: libc("madvise", pages.at(3), PAGE, mmap.MADV_DONTNEED),
    "MADV_FREE": lambda pages: libc("madvise", pages.address, PAGE, 8),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_an_idle_region_goes_with_its_pages(rig, lose):
    pages = Pages(4)
    assert rig.touch(pages.span()) == rig.touch(pages.span())
    lose(pages)
    assert eventually(lambda: not rig.domain.live)  # with no further call of ours
    assert (rig.stats().invalidations, rig.stats().regions) == (1, 0)


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_an_open_registration_turns_stale_and_is_unpinned(rig, lose):
    pages = Pages(4)
    with rig.register(pages.span()) as registration:
        lose(pages)
        assert eventually(lambda: not rig.domain.live)
        assert not registration.valid
        with pytest.raises(ucx_md.StaleError):
            registration.read(0, 1)
        with pytest.raises(ucx_md.StaleError):
            registration.regions(rig.domain)


def attach_segment(address, length):
    """Put a new System V segment in place of some pages. The kernel sends no event for them."""
    segment = libc("shmget", IPC_PRIVATE, length, 0o600)
    try:
        assert libc("shmat", segment, address, SHM_REMAP) == address
    finally:
        libc("shmctl", segment, IPC_RMID, 0)


@pytest.mark.parametrize("exclusive", [False, True], ids=["shared", "exclusive"])
@pytest.mark.parametrize("replaced", [(0, 8), (0, 1), (3, 4), (7, 8)])
def test_an_idle_region_misses_once_a_segment_has_replaced_its_pages(replaced, exclusive):
    need_watcher()
    pages, (first, end) = Pages(9), replaced
    with Rig(Fake(exclusive=exclusive)) as rig:
        pin = rig.touch(pages.span(0, 8))
        attach_segment(pages.at(first), (end - first) * PAGE)
        # The wider request is served piece by piece in an exclusive domain.
        with rig.register(pages.span(0, 8 + exclusive)):
            assert pin.number not in rig.domain.live
        assert (rig.stats().hits, rig.stats().invalidations) == (0, 1)


def test_a_region_in_several_mappings_hits_until_the_largest_is_replaced(rig):
    pages = Pages(64)
    pages.protect(0, 1, mmap.PROT_READ)
    pin = rig.touch(pages.span())
    assert rig.touch(pages.span()) == rig.touch(pages.span()) == pin
    attach_segment(pages.at(63), PAGE)
    assert rig.touch(pages.span()) != pin


def test_watching_new_pages_does_not_revive_a_region_that_a_segment_replaced(rig):
    pages = Pages(4)
    pin = rig.touch(pages.span(0, 2))
    attach_segment(pages.address, pages.length)
    pages.replace()
    rig.touch(pages.span(3, 4))
    assert rig.touch(pages.span(0, 2)) != pin


def test_the_loss_of_a_neighbour_changes_nothing(rig):
    pages = Pages(4)
    pin = rig.touch(pages.span(1, 3))
    pages.unmap(0, 1)
    pages.replace(3, 4)
    pages.protect(1, 2, mmap.PROT_READ)
    assert rig.touch(pages.span(1, 3)) == pin


def test_only_the_holders_of_lost_pages_turn_stale(rig):
    pages = Pages(4)
    with rig.register(pages.span()) as whole, rig.register(pages.span(0, 2)) as part:
        pages.replace(3, 4)
        assert part.valid and not whole.valid
        assert rig.touch(pages.span(0, 2)) != rig.pin_of(part)


def test_a_stale_exclusive_pin_takes_all_of_its_holders_with_it():
    need_watcher()
    pages = Pages(4)
    with Rig(Fake(exclusive=True)) as rig:
        held = [rig.register(pages.span()), rig.register(pages.span(0, 2))]
        pages.replace(3, 4)
        assert not any(each.valid for each in held)
        rig.touch(pages.span())


def test_pages_that_were_moved_are_watched_at_their_new_address(rig):
    old, new = Pages(4), Pages(4)
    rig.touch(old.span())
    move(old, new)
    pin = rig.touch(new.span())
    new.replace()
    assert rig.touch(new.span()) != pin


def test_pages_lost_during_the_pin_are_noticed(rig):
    pages = Pages(1)
    rig.domain.on_pin = lambda _: pages.replace()
    with rig.register(pages.span()) as registration:
        assert not registration.valid
    assert rig.stats().regions == 0


def test_a_wide_alignment_proves_only_the_pages_that_were_asked_for():
    # MADV_DONTNEED is reported first and done later, so the others may be about to go.
    need_watcher()
    pages = Pages(8, alignment=8 * PAGE)
    with Rig(Fake(reg_alignment=8 * PAGE)) as rig:
        assert rig.touch(pages.span(0, 1)) != rig.touch(pages.span(5, 6))


def trim_heap():
    libc("mallopt", M_MMAP_THRESHOLD, 32 << 20)
    libc("mallopt", M_TRIM_THRESHOLD, 64 << 20)
    with Rig() as rig:
        rig.touch(bytearray(PAGE))
        rig.context.flush()
        block = libc("malloc", 16 << 20)
        assert block < libc("sbrk", 0)
        span = host(block + (8 << 20), PAGE)
        pin = rig.touch(span)
        libc("free", block)
        assert pin.number in rig.domain.live
        libc("malloc_trim", 0)
        assert rig.stats().invalidations == 1 and rig.stats().regions == 0


@glibc_only
def test_trimming_the_heap_is_seen():
    need_watcher()
    in_subprocess(trim_heap)


def test_the_programs_mremap_still_grows_a_mapping_that_is_registered_in_part(rig):
    memory = anonymous(64 * PAGE)
    memory[5 * PAGE] = 7
    rig.touch(host(address_of(memory) + 4 * PAGE, 2 * PAGE))
    memory.resize(4096 * PAGE)
    assert memory[5 * PAGE] == 7


def test_the_programs_realloc_keeps_its_bytes(rig):
    block = libc("malloc", 1 << 20)
    ctypes.memset(block, 9, 1 << 20)
    rig.touch(host(block + PAGE, PAGE))
    block = libc("realloc", block, 64 << 20)
    assert ctypes.string_at(block, 1 << 20) == b"\x09" * (1 << 20)
    libc("free", block)


def test_the_kernel_still_writes_to_untouched_pages(rig):
    pages = Pages(4)
    rig.touch(pages.span())
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"x" * 2 * PAGE)
        file.seek(0)
        assert libc("read", file.fileno(), pages.at(1), 2 * PAGE) == 2 * PAGE
    assert ctypes.string_at(pages.address, 4 * PAGE) == bytes(PAGE) + b"x" * 2 * PAGE + bytes(PAGE)


def test_many_regions_do_not_split_their_mapping(rig):
    pages = Pages(2000)
    for index in range(0, 2000, 2):
        rig.touch(pages.span(index, index + 1))
    assert rig.stats().regions == 1000
    inside = [each for each in mappings() if pages.address <= each[0] < pages.at(2000)]
    assert len(inside) == 1


def crowd(limit):
    # Each is written before it is watched, after which the kernel cannot join it to the last.
    with Rig(max_regions=16) as rig:
        kept = []
        for _ in range(limit * 3 // 4):
            kept.append(memory := anonymous(PAGE))
            memory[0] = 1
            rig.touch(memory)
        assert len(mappings()) < limit * 5 // 8
        kept.clear()
        for _ in range(limit // 8):
            rig.context.flush()
            pin = rig.touch(memory)
        assert rig.touch(memory) == pin


def test_watching_stops_well_short_of_the_limit_on_mappings_and_resumes():
    need_watcher()
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 100_000:
        pytest.skip(f"vm.max_map_count is {limit}, which takes too long to approach")
    in_subprocess(crowd, limit)


def other_memory():
    yield mmap.mmap(-1, PAGE)
    name = ctypes.create_string_buffer(b"test")
    in_memory = libc("memfd_create", ctypes.addressof(name), 0)  # not every Python has it
    with tempfile.TemporaryFile() as file, open(in_memory, "r+b") as shared:
        for each in (file, shared):
            each.truncate(PAGE)
            yield mmap.mmap(each.fileno(), PAGE)
            yield mmap.mmap(each.fileno(), PAGE, flags=mmap.MAP_PRIVATE)


def check_that_only_private_memory_is_kept(rig):
    for memory in other_memory():
        with rig.register(memory) as held:
            assert rig.touch(memory) == rig.pin_of(held)
        assert not rig.domain.live
    pages = Pages(4)
    pages.protect(1, 2, mmap.PROT_READ)  # three mappings
    pin = rig.touch(pages.span())
    assert rig.touch(pages.span()) == pin
    pages.unmap(3, 4)
    rig.register(pages.span()).close()  # with a hole
    assert rig.stats().regions == 0


def test_shared_and_file_memory_is_not_kept_idle(rig):
    check_that_only_private_memory_is_kept(rig)


def read_maps_as_text():
    meddling("old_kernel").value = 1
    with Rig() as rig:
        check_that_only_private_memory_is_kept(rig)
    assert meddling("count").value


def test_a_kernel_without_procmap_query_gives_the_same_answers():
    need_watcher()
    in_subprocess(read_maps_as_text, **meddler())


def go_without(reason):
    running, why = watcher.mode()
    assert not running and reason in why, why
    memory, pages = anonymous(4 * PAGE), Pages(1)
    with Rig() as rig:
        assert rig.touch(memory) != rig.touch(memory) and not rig.domain.live
        with rig.register(memory) as held:  # its owner is proof enough
            part = host(held.address, PAGE)
            assert rig.touch(memoryview(memory)[PAGE:]) == rig.touch(part) == rig.pin_of(held)
        with rig.register(pages.span()) as held:  # but this has none
            assert rig.touch(pages.span()) != rig.pin_of(held)
            pages.unmap()
            assert not held.valid
    tasks = Path("/proc/self/task").iterdir()
    assert not any("watcher" in (task / "comm").read_text() for task in tasks)


def test_the_watcher_can_be_switched_off():
    in_subprocess(go_without, "UCXMD_WATCHER", UCXMD_WATCHER="no")


def check_that_the_next_miss_starts_the_watcher():
    with Rig() as rig:
        pages = Pages(1)
        pin = rig.touch(pages.span())
        assert rig.touch(pages.span()) == pin
        pages.replace()
        assert rig.touch(pages.span()) != pin


def lack_a_thread(which):
    meddling("refuse_thread").value = which
    assert watcher.mode() == (False, "no thread can be started (for now)")
    assert not any("userfaultfd" in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())
    check_that_the_next_miss_starts_the_watcher()


@pytest.mark.parametrize("which", [1, 2, 3], ids=["first test", "second test", "reader"])
def test_a_thread_that_fails_to_start_does_not_leave_the_watcher_off(which):
    need_watcher()
    in_subprocess(lack_a_thread, which, **meddler())


def lack_a_descriptor():
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limit[1]))
    running, why = watcher.mode()
    resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    assert not running and os.strerror(errno.EMFILE) in why
    check_that_the_next_miss_starts_the_watcher()


def test_a_lack_of_descriptors_does_not_leave_the_watcher_off():
    need_watcher()
    in_subprocess(lack_a_descriptor)


def deny_userfaultfd(number):
    load, jump_if_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (answer, 0, 0, refuse | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    libc("prctl", no_new_privileges, 1, 0, 0, 0)
    libc("prctl", set_seccomp, by_filter, ctypes.addressof(program), 0, 0)
    go_without(os.strerror(errno.EPERM))


def test_a_seccomp_filter_that_denies_userfaultfd_leaves_nothing_idle():
    number = {"x86_64": 323, "aarch64": 282}.get(platform.machine())
    if number is None:
        pytest.skip("the system call's number is not known here")
    in_subprocess(deny_userfaultfd, number)


def take_the_descriptor():
    with Rig() as rig:
        pages = Pages(1)
        pin = rig.touch(pages.span())
        links = {each: os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}
        (ours,) = (int(each.name) for each, target in links.items() if "userfaultfd" in target)
        source, sink = os.pipe()
        os.dup2(source, ours)
        os.write(sink, bytes(64))
        assert rig.touch(pages.span()) != pin
        pages.replace()
        assert rig.stats().regions == 0
        os.set_blocking(ours, False)
        assert os.read(ours, 100) == bytes(64)


def test_a_program_that_reuses_our_descriptor_keeps_its_data_and_gets_no_stale_hit():
    need_watcher()
    in_subprocess(take_the_descriptor)
