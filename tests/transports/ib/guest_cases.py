"""Real RDMA through the ib domain. test_ib.py runs these in the guest, as root."""

import contextlib
import ctypes
import errno
import mmap
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import traceback

import numpy
import pytest

import ucx_md
from support.paths import ROOT
from ucx_md import Access

sys.path.append(str(ROOT / "examples"))
from queue_pair import QueuePair, WorkError, fields

SIZE = 64 << 10
REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE
NOBODY = 65534


@pytest.fixture
def ib():
    with ucx_md.open_domain("ib") as domain:
        yield domain


def pattern(seed, size=SIZE):
    return numpy.random.default_rng(seed).bytes(size)


def refused():
    return pytest.raises(WorkError, match="remote access error")


def pinned_kib():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmPin:\s*(\d+)", status.read())[1])


def work(domain, operation, buffer, address, rkey, pd=None):
    """Run one request, on new queue pairs, because a refusal breaks them."""
    pd = pd or domain.pd
    with (
        QueuePair(pd) as near,
        QueuePair(pd) as far,
        ucx_md.register(buffer, domains=[domain]) as reg,
    ):
        near.connect(far.address)
        far.connect(near.address)
        operation(near, reg.address, reg.length, reg.regions(domain)[0].lkey, address, rkey)


def read(domain, address, rkey, size=SIZE, pd=None):
    buffer = bytearray(size)
    work(domain, QueuePair.read, buffer, address, rkey, pd)
    return bytes(buffer)


def write(domain, address, rkey, data):
    work(domain, QueuePair.write, data, address, rkey)


def key(reg, domain):
    return reg.address, reg.regions(domain)[0].rkey


@contextlib.contextmanager
def forked(function):
    """Run `function(pipe)` in a child, and give the other end of the pipe."""
    ours, theirs = multiprocessing.Pipe()
    pid = os.fork()
    if not pid:
        try:
            ours.close()
            function(theirs)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        status = os.waitpid(pid, 0)[1]
    assert status == 0


def test_the_guest_has_soft_roce_and_no_network_card(ib):
    assert sorted(os.listdir("/sys/class/net")) == ["dummy0", "lo"]
    assert [each.name for each in ucx_md.domains() if each.name[:2] == "ib"] == ["ib:rxe0"]
    assert ib.name == "ib:rxe0"
    with ucx_md.register(bytearray(8), domains=["ib"]) as reg:
        assert reg.regions("ib") == reg.regions("ib:rxe0")


def test_two_processes_write_and_read_until_the_key_is_closed(ib):
    def initiator(pipe):
        local = bytearray(SIZE)
        with (
            ucx_md.open_domain("ib:rxe0") as own,
            QueuePair(own.pd) as queue,
            ucx_md.register(local, domains=[own]) as reg,
        ):
            address, packed = pipe.recv()
            queue.connect(address)
            pipe.send(queue.address)
            rkey = own.rkey_unpack(packed)
            request = reg.address, SIZE, reg.regions(own)[0].lkey, rkey.address, rkey.handle.rkey
            pipe.recv()
            queue.read(*request)
            assert local == pattern(1)
            local[:] = pattern(2)
            queue.write(*request)
            pipe.send("written")
            pipe.recv()
            local[:] = pattern(3)
            with refused():
                queue.write(*request)
            pipe.send("refused")

    with forked(initiator) as pipe, QueuePair(ib.pd) as queue:
        target = numpy.frombuffer(pattern(1), "uint8").copy()
        memh = ib.mem_reg(target.ctypes.data, SIZE, access=REMOTE)
        pipe.send((queue.address, ib.mkey_pack(memh)))
        queue.connect(pipe.recv())
        pipe.send("connected")
        assert pipe.recv() == "written"
        assert target.tobytes() == pattern(2)
        ib.mem_dereg(memh)
        pipe.send("closed")
        assert pipe.recv() == "refused"
    assert target.tobytes() == pattern(2)


def test_a_closed_key_is_refused_while_its_twin_works(ib):
    target = bytearray(pattern(1))
    with ucx_md.register(target, domains=[ib], access=REMOTE) as twin:
        with ucx_md.register(target, domains=[ib], access=REMOTE) as reg:
            closed = key(reg, ib)
            assert read(ib, *closed) == pattern(1)
        with refused():
            read(ib, *closed)
        assert read(ib, *key(twin, ib)) == pattern(1)


def test_a_region_with_relaxed_ordering_is_accepted_and_read():
    with (
        ucx_md.open_domain("ib", relaxed_ordering=True) as ib,
        ucx_md.register(bytearray(pattern(1)), domains=[ib], access=Access.REMOTE_READ) as reg,
    ):
        assert read(ib, *key(reg, ib)) == pattern(1)


def test_keep_idle_keeps_a_key_working_until_the_flush():
    target = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    with ucx_md.open_domain("ib", keep_idle=True) as ib:
        with ucx_md.register(target, domains=[ib], access=REMOTE) as reg:
            kept = key(reg, ib)
        write(ib, *kept, pattern(1))
        with ucx_md.register(target, domains=[ib], access=REMOTE) as reg:
            assert key(reg, ib) == kept
        ucx_md.flush()
        with refused():
            write(ib, *kept, pattern(2))
    assert target[:] == pattern(1)


@pytest.mark.parametrize("access", [None, Access.REMOTE_READ, Access.REMOTE_WRITE], ids=str)
def test_a_peer_has_only_the_rights_asked_for(ib, access):
    target = bytearray(pattern(1))
    with (
        ucx_md.register(target, domains=[ib], access=REMOTE),
        ucx_md.register(target, domains=[ib], access=access) as reg,
    ):
        with contextlib.nullcontext() if access is Access.REMOTE_READ else refused():
            assert read(ib, *key(reg, ib)) == pattern(1)
        with contextlib.nullcontext() if access is Access.REMOTE_WRITE else refused():
            write(ib, *key(reg, ib), pattern(2))
    assert target == pattern(2 if access is Access.REMOTE_WRITE else 1)


def test_a_key_reaches_no_byte_beside_its_view(ib):
    whole = memoryview(bytearray(pattern(1)))
    with (
        ucx_md.register(whole, domains=[ib], access=REMOTE),
        ucx_md.register(whole[101:203], domains=[ib], access=REMOTE) as reg,
    ):
        address, rkey = key(reg, ib)
        assert read(ib, address, rkey, 102) == whole[101:203]
        for outside in (address - 1, address + 102):
            with refused():
                read(ib, outside, rkey, 1)


@pytest.mark.parametrize("change", ["remap", "discard"])
@pytest.mark.parametrize("role", ["source", "target"])
def test_a_reused_address_gives_fresh_bytes(role, change):
    libc = ctypes.CDLL(None)
    memory = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    span = ucx_md.Span(ucx_md.query(memory).address, SIZE)
    with ucx_md.open_domain("ib", keep_idle=role == "target") as ib:

        def seen_by_the_device():
            if role == "target":
                with ucx_md.register(span, domains=[ib], access=REMOTE) as reg:
                    return read(ib, *key(reg, ib))
            sink = bytearray(SIZE)
            with ucx_md.register(sink, domains=[ib], access=REMOTE) as reg:
                write(ib, *key(reg, ib), span)
            return bytes(sink)

        for seed in range(3):
            memory[:] = pattern(seed)
            assert seen_by_the_device() == pattern(seed)
            assert any(each.idle and each.address == span.address for each in ucx_md.regions())
            if change == "discard":
                memory.madvise(mmap.MADV_DONTNEED)
            else:
                where, size = ctypes.c_void_p(span.address), ctypes.c_size_t(SIZE)
                fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
                assert libc.munmap(where, size) == 0
                assert libc.mmap(where, size, 3, fixed, -1, ctypes.c_long(0)) != -1


def test_memory_that_cannot_be_pinned_is_refused(ib):
    unmapped = ucx_md.Span(mmap.PAGESIZE, SIZE)
    with pytest.raises(ucx_md.Error, match="mapped"):
        ucx_md.register(unmapped, domains=[ib])


def test_soft_roce_refuses_gpu_memory_and_names_both_ways(ib):
    with (
        ucx_md.alloc(SIZE, mem_type="cuda") as memory,
        pytest.raises(ucx_md.UnsupportedError, match=r"dma-buf.*nvidia-peermem"),
    ):
        ucx_md.register(memory, domains=[ib])


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_the_locked_memory_limit_is_explained(limit):
    def unprivileged(_):
        ucx_md.open_domain("ib").close()  # imports first: the files may be closed to that user
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        os.setuid(NOBODY)
        with ucx_md.open_domain("ib") as ib:
            with pytest.raises(ucx_md.OutOfMemoryError, match="ulimit -l") as caught:
                ucx_md.register(bytearray(2 << 20), domains=[ib])
            error = caught.value
            assert (error.limit, error.total, pinned_kib()) == ("memlock", limit, 0)
            # Idle regions make way.
            for buffer in [bytearray(limit * 3 // 4) for _ in range(3)]:
                ucx_md.register(buffer, domains=[ib]).close()

    with forked(unprivileged):
        pass


def test_domains_foresees_what_the_kernel_refuses(tmp_path):
    def unprivileged(_):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (2 * SIZE, 2 * SIZE))
        os.setuid(NOBODY)
        outcomes = []
        for buffer in buffers:
            for access in (Access.READ, Access.REMOTE_WRITE):
                listed = ucx_md.domains(buffer, access=access)
                (answer,) = (each for each in listed if each.name == "ib:rxe0")
                try:
                    ucx_md.register(buffer, domains=answer.name, access=access).close()
                    outcomes.append(True)
                except ucx_md.Error:
                    outcomes.append(False)
                assert answer.available == outcomes[-1], (buffer, access, answer.reason)
        assert outcomes[:4] == [True, True, False, False]

    buffers = [bytearray(SIZE), bytearray(3 * SIZE), bytearray(SIZE)]
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(SIZE)
        for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE):
            for rights in (mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE):
                mapping = mmap.mmap(file.fileno(), SIZE, flags, rights)
                buffers.append(ucx_md.Span(ucx_md.query(mapping).address, SIZE, owner=mapping))
    ucx_md.domains(buffers[0])  # imports first: the files may be closed to that user
    with forked(unprivileged):
        pass


def test_a_fork_disturbs_neither_process(ib):
    target = bytearray(pattern(1))

    def child(pipe):
        assert target == pattern(1)
        assert not reg.valid
        reg.close()
        target[:] = pattern(2)
        with ucx_md.register(target, domains=[ib], access=REMOTE) as own:
            assert read(ib, *key(own, ib)) == pattern(2)
            with refused():
                read(ib, *parents)
        ib.close()
        pipe.send("closed")
        pipe.recv()

    with ucx_md.register(target, domains=[ib], access=REMOTE) as reg:
        parents = key(reg, ib)
        with forked(child) as pipe:
            target[:] = pattern(3)
            pipe.recv()
            assert read(ib, *parents) == pattern(3)
            pipe.send("done")
        write(ib, *parents, pattern(4))
        assert target == pattern(4)


@pytest.mark.parametrize("by", ["address", "handle"])
def test_regions_of_an_adopted_protection_domain_work_on_its_queue_pairs(ib, by):
    options = {"pd": ib.pd} if by == "address" else {"cmd_fd": ib.cmd_fd, "pd_handle": ib.pd_handle}
    target = bytearray(pattern(1))

    def child(_):
        with pytest.raises(ucx_md.UnsupportedError, match="parent process"):
            ucx_md.register(target, domains=[adopter])

    with ucx_md.open_domain("ib", **options) as adopter:
        with ucx_md.register(target, domains=[adopter], access=REMOTE) as reg:
            closed = key(reg, adopter)
            assert read(adopter, *closed, pd=ib.pd) == pattern(1)
        with forked(child):
            pass
    with refused():
        read(ib, *closed)
    with ucx_md.register(target, domains=[ib], access=REMOTE) as reg:
        assert read(ib, *key(reg, ib)) == pattern(1)


def test_a_key_is_of_no_use_in_another_protection_domain(ib):
    with (
        ucx_md.open_domain("ib") as other,
        ucx_md.register(bytearray(SIZE), domains=[other], access=REMOTE) as reg,
        refused(),
    ):
        read(ib, *key(reg, other))


def test_a_false_handle_is_refused(ib):
    with pytest.raises(ucx_md.InvalidParamError, match="no protection domain"):
        ucx_md.open_domain("ib", cmd_fd=ib.cmd_fd, pd_handle=12345)
    (context,) = fields(ib.pd, "P")
    forged = (ctypes.c_uint64 * 32)(context, 12345)
    with pytest.raises(ucx_md.InvalidParamError, match="no live ibv_pd"):
        ucx_md.open_domain("ib", pd=ctypes.addressof(forged))


def test_pyverbs_protection_domain_is_adopted(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "/usr/lib/python3/dist-packages"])
    device = pytest.importorskip("pyverbs.device")
    from pyverbs.pd import PD
    from pyverbs.pyverbs_error import PyverbsRDMAError

    with device.Context(name="rxe0") as context, PD(context) as pd:
        with (
            ucx_md.open_domain("ib", cmd_fd=context.cmd_fd, pd_handle=pd.handle) as ib,
            ucx_md.register(bytearray(SIZE), domains=[ib]),
            pytest.raises(PyverbsRDMAError) as caught,
        ):
            pd.close()
        assert caught.value.error_code == errno.EBUSY


def test_closing_leaves_nothing_behind():
    ucx_md.flush()
    before = pinned_kib(), os.listdir("/proc/self/fd")
    with ucx_md.open_domain("ib") as ib:
        ucx_md.register(bytearray(SIZE), domains=[ib]).close()
        with ucx_md.register(bytearray(SIZE), domains=[ib], access=REMOTE):
            assert pinned_kib() >= before[0] + SIZE // 1024
    assert (pinned_kib(), os.listdir("/proc/self/fd")) == before


def test_the_example():
    example = [sys.executable, ROOT / "examples" / "rdma_write.py", "--small"]
    output = subprocess.run(example, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert len(re.findall(r": [\d.]+ ms", output)) == 2
