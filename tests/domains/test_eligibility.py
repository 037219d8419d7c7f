"""`domains(buffer)` foresees what `register` does, says why, and pins nothing."""

import contextlib
import ctypes
import functools
import gc
import mmap
import random
import resource
import subprocess
import tempfile
import weakref
from collections import Counter

import numpy as np
import pytest
from cuda.bindings import driver as cu

import ucx_md
from doubles import sim_cuda, sim_gdrapi
from support.driver import CHUNK, with_gpu
from support.interrupts import interrupt_at
from support.pages import PAGE, Pages, address_of, anonymous, host
from support.plugins import install
from support.processes import in_subprocess
from ucx_md import Access, Span
from ucx_md._base import procfs, resources
from ucx_md._cache import host_pins
from ucx_md_gdr_copy import _bar1

RIGHTS = [None, None, Access.READ | Access.WRITE, *Access]
MEMLOCK = 64 * PAGE


def answers(buffer, access=None):
    return {each.name: each for each in ucx_md.domains(buffer, access=access)}


def locked_bytes():
    return procfs.table("/proc/self/status")["VmLck"] * 1024


def pins_made():
    counts = [ucx_md.stats().misses]
    if sim_cuda.active():
        counts += [sim_cuda.calls("cuMemHostRegister"), sim_gdrapi.DEFAULT.pins_made()]
    return counts


def limit_locked_memory():
    """Make the limit on locked memory small, and bind this process to it."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (MEMLOCK, MEMLOCK))
    if resources.may_lock_freely():
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert not ctypes.CDLL(None).capget(header, sets)
        sets[0] &= ~(1 << 14)  # CAP_IPC_LOCK
        assert not ctypes.CDLL(None).capset(header, sets)


class Maker:
    """Makes buffers of every kind, at random sizes and offsets. `stack` releases them."""

    def __init__(self, gpu, rng, stack, folder):
        self.gpu, self.rng, self.stack, self.folder = gpu, rng, stack, folder

    def size(self):
        return self.rng.choice([1, 3, 20, 40, 100]) * PAGE

    def part(self, address, length, **fields):
        offset = self.rng.choice([0, self.rng.randrange(length)])
        return Span(address + offset, self.rng.randint(1, length - offset), **fields)

    def array(self):
        array = np.zeros(self.size(), np.uint8)[self.rng.randrange(99) :: self.rng.choice([1, 7])]
        array.flags.writeable = self.rng.random() < 0.7
        return array

    def constant(self):
        return bytes(self.rng.choice([0, self.size()]))

    def pages(self):
        pages = Pages(self.size() // PAGE)
        page, rights = self.rng.randrange(pages.count), self.rng.choice([0, 1, 1, 3, None])
        if rights is None:
            pages.unmap(page, page + 1)
        else:
            pages.protect(page, page + 1, rights)
        return self.part(pages.address, pages.length, owner=pages, mem_type="host")

    def file(self):
        folders = ["/dev/shm", *[self.folder] * 2 * host_pins.refuses_disk_pages()]
        size = self.size()
        with tempfile.TemporaryFile(dir=self.rng.choice(folders)) as file:
            file.truncate(size)
            modes = [mmap.ACCESS_READ, mmap.ACCESS_WRITE, mmap.ACCESS_WRITE, mmap.ACCESS_COPY]
            mapping = mmap.mmap(file.fileno(), size, access=self.rng.choice(modes))
            if self.rng.random() < 0.3:
                file.truncate(size - PAGE)
        raw = self.part(address_of(mapping), size, owner=mapping, mem_type="host")
        return self.rng.choice([mapping, raw])

    def sliver(self):
        return np.frombuffer(mmap.mmap(-1, 2 << 30, flags=mmap.MAP_PRIVATE), np.uint8)[:PAGE]

    def device(self):
        size = self.rng.choice([8, 5000, CHUNK])
        addresses = [self.gpu.alloc(size) for _ in range(3)]
        self.gpu.free(addresses.pop(self.rng.randrange(2)))
        for address in addresses:
            self.stack.callback(self.gpu.free, address)
        return self.part(addresses[1], size)

    def vmm(self):
        address = self.gpu.vmmalloc(2 * CHUNK, rdma=self.rng.random() < 0.5)
        self.stack.callback(self.gpu.free, address)
        return self.part(address, 2 * CHUNK)

    def driver_owned(self):
        if self.rng.random() < 0.5:
            return self.part(self.gpu.pinned(PAGE), PAGE)
        return self.part(int(self.gpu.own(cu.cuMemAllocManaged(PAGE, 1), cu.cuMemFree)), PAGE)

    def any(self):
        kinds = [self.array, self.constant, self.sliver, self.device, self.vmm, self.driver_owned]
        return self.rng.choice([*kinds, self.device, *[self.pages, self.file] * 3])()


@with_gpu
def compare_with_register(gpu, seed, folder):
    rng, reasons, held = random.Random(seed), Counter(), []
    # Closing draws from a generator of its own, so that the buffers do not depend on the outcomes.
    closing = random.Random(seed)
    usable = [each.name for each in ucx_md.domains() if each.available]
    if sim_cuda.active():
        _bar1._LIBRARY = str(sim_gdrapi.build())
        gpu.enter_context(sim_gdrapi.DEFAULT.bar1_room(CHUNK))
    limit_locked_memory()
    for turn in range(150):
        with contextlib.ExitStack() as stack:
            buffer = Maker(gpu, rng, stack, folder).any()
            for access in rng.sample(RIGHTS, 3):
                before = pins_made()
                found = answers(buffer, access)
                assert pins_made() == before
                for answer in map(found.get, usable):
                    try:
                        held.append(ucx_md.register(buffer, domains=answer.name, access=access))
                        failure = None
                    except ucx_md.Error as error:
                        failure = str(error)
                    case = (turn, buffer, access, answer.name, answer.reason, failure)
                    assert answer.available == (failure is None) == (not answer.reason), case
                    reasons[answer.reason or "yes"] += 1
                for registration in held:
                    if closing.random() < 0.5:
                        registration.close()
            while held:
                held.pop().close()
            ucx_md.flush()
    return dict(reasons)


@pytest.mark.parametrize(
    ("seed", "variables"),
    [(0, {}), (3, {"GDRCOPY_USE_DMABUF_MMAP": "1", "UCXMD_HOST_KEEP_IDLE": "yes"})],
)
def test_the_answer_is_what_register_then_does(tmp_path, seed, variables):
    reasons = in_subprocess(compare_with_register, seed, str(tmp_path), **variables).value
    assert reasons["yes"] > 300
    expected = [
        "does not register memory",
        "the memory is cuda, not host",
        "the buffer is read-only",
        "is read-only; pass access",
        "nothing is mapped",
        "inaccessible",
        "past the end",
        "RLIMIT_MEMLOCK",
        "unasked",
        "fewer rights",
    ]
    if sim_cuda.active():
        expected += ["BAR1", "between small allocations" if variables else "gpuDirectRDMACapable"]
    assert [words for words in expected if not any(words in each for each in reasons)] == []


@pytest.mark.skipif(not host_pins.refuses_disk_pages(), reason="needs Linux 6.5")
def test_a_shared_disk_file_is_named(gpu, tmp_path):
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is not on a disk")
    weights = np.memmap(tmp_path / "weights", np.uint8, "w+", shape=PAGE)
    found = answers(weights)
    assert f"disk file {tmp_path / 'weights'}" in found["cuda_copy"].reason
    assert found["cuda_copy"].attr is not None
    assert found["host"].available
    assert answers(weights, Access.READ)["cuda_copy"].available


def ask_at_the_limit():
    limit_locked_memory()
    first, second = anonymous(MEMLOCK), anonymous(MEMLOCK)
    assert answers(first)["host"].available
    assert locked_bytes() == 0
    with ucx_md.register(first, domains="host"):
        assert "RLIMIT_MEMLOCK" in answers(second)["host"].reason
        assert answers(first)["host"].available
    # The first is idle now, and would be evicted.
    assert answers(second)["host"].available
    assert locked_bytes() == MEMLOCK
    ucx_md.register(second, domains="host").close()


def test_open_regions_count_against_the_limit_and_idle_ones_do_not():
    in_subprocess(ask_at_the_limit, UCXMD_HOST_KEEP_IDLE="yes")


def test_pages_that_would_not_fit_in_ram_are_refused(monkeypatch):
    monkeypatch.setattr(resources, "may_lock_freely", lambda: True)
    monkeypatch.setattr(resources, "cgroup_room", lambda: resources.Room(1 << 20, 1 << 30))
    untouched = anonymous(128 << 20)
    assert "cgroup" in answers(untouched)["host"].reason
    with pytest.raises(ucx_md.OutOfMemoryError, match="cgroup"):
        ucx_md.register(untouched, domains="host")


PLUGIN = """
import ucx_md

class Plugin(ucx_md.MemoryDomain):
    def describe(self):
        return ucx_md.MdAttr(flags=ucx_md.MdFlag.REG, reg_mem_types={"host"}, reg_alignment=4096)

    def explain(self, mem_type):
        return "buy the larger model"

    def pin(self, span, access):
        raise SystemExit("pinned")
"""


def ask_a_third_party():
    buffers = [host(PAGE, PAGE), Span(PAGE, 8, mem_type="rocm"), host(2**64 - 9, 8)]
    return [answers(each)["mine"].reason for each in buffers]


def test_a_third_partys_domain_is_judged_by_its_attributes(tmp_path):
    install(tmp_path, "mine", PLUGIN, "mine = mine:Plugin")
    unmapped, foreign, last = in_subprocess(ask_a_third_party, path=tmp_path).value
    assert unmapped is None
    assert "the memory is rocm, not host; buy the larger model" in foreign
    assert "overflow" in last


def test_an_unavailable_domain_keeps_its_own_reason():
    (nixl,) = (each for each in ucx_md.domains() if each.name == "nixl")
    assert answers(bytearray(8))["nixl"] == nixl


def test_the_buffer_is_not_kept():
    array = np.zeros(8)
    alive = weakref.ref(array)
    gc.disable()
    try:
        answers(array)
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.sim_gpu
def test_an_interrupt_is_never_taken_for_an_answer(gpu, monkeypatch):
    def in_the_checks(frame, event):
        caller = frame.f_back if event == "call" else frame
        return caller.f_globals["__name__"].endswith(("_cache.eligibility", "_bar1"))

    monkeypatch.setattr(_bar1, "_LIBRARY", str(sim_gdrapi.build()))
    ask, at = functools.partial(ucx_md.domains, Span(gpu.alloc(CHUNK), PAGE)), 0
    while (outcome := interrupt_at(at, ask, in_the_checks, TimeoutError)).reached:
        assert outcome.raised, at
        at += 1
    assert at > 20


def test_bad_arguments_raise():
    with pytest.raises(TypeError, match="no buffer"):
        ucx_md.domains("host")
    for access in ("read", 1, Access(0)):
        with pytest.raises(ucx_md.InvalidParamError, match="Access flags"):
            ucx_md.domains(b"x", access=access)
    with pytest.raises(ucx_md.InvalidParamError, match="pass one"):
        ucx_md.domains(access=Access.READ)
