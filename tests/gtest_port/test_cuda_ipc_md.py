"""UCX's test_cuda_ipc_md.cc. The cache cases drive the cache that `attach` uses.

`mnnvl_disabled` is left out: it states a property of UCX's own test machines.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ucx_md
from support.sharing import CHUNK, MIB, Malloc, Vmm, read, write
from support.waiting import eventually
from ucx_md import cuda, peers
from ucx_md._domains import discovery, envelope
from ucx_md._share import mappings
from ucx_md_cuda_ipc import _key

pytest_plugins = ["support.peer"]


@pytest.fixture
def md():
    with ucx_md.open_domain("cuda_ipc") as domain:
        yield domain


def on_a_new_thread(work, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *args).result()


def packed(md, memh):
    return _key.unpack(md.pack(memh.handle, memh._span), memh._span)


def with_fields(md, memh, **fields):
    """Return a well-formed key that differs from the true one in some fields."""
    payload = envelope.unseal(envelope.Kind.RKEY, md.mkey_pack(memh))
    true = packed(md, memh)
    payload = payload.replace(_key.pack(true), _key.pack(true._replace(**fields)))
    return envelope.seal(envelope.Kind.RKEY, payload)


class TestCudaIpcMd:
    def test_mpack_legacy(self, md):
        memory = Malloc(4096)
        assert packed(md, md.mem_reg(memory.address, 4096)).kind == _key.LEGACY

    @pytest.mark.parametrize("device", [None, 0])
    def test_mkey_pack_legacy(self, md, device):
        memory = Malloc(4 * MIB)

        def round_trip():
            key = md.mkey_pack(md.mem_reg(memory.address, memory.size))
            address = md.rkey_ptr(md.rkey_unpack(key, device=device))
            return address, int(cuda.call("cuCtxGetCurrent"))

        assert on_a_new_thread(round_trip) == (memory.address, 0)

    def test_mkey_pack_mempool(self, md):
        # UCX packs a key that cannot be opened; here the refusal comes at once.
        memory = Malloc(4 * MIB, call=("cuMemAllocAsync", 0))
        with pytest.raises(ucx_md.UnsupportedError, match="stream-ordered pool"):
            on_a_new_thread(md.mkey_pack, md.mem_reg(memory.address, memory.size))

    def test_mkey_pack_posix_fd(self, md):
        memory = Vmm()
        key = packed(md, md.mem_reg(memory.address, CHUNK))
        assert (key.kind, key.handles) == (_key.VMM, ())
        assert key.ticket
        assert peers.is_local(key.origin)

    def test_posix_fd_system_id_mismatch(self, md):
        memory = Vmm()
        key = with_fields(md, md.mem_reg(memory.address, CHUNK), origin=bytes(32), gpu=bytes(16))
        with pytest.raises(ucx_md.UnreachableError, match="another machine"):
            md.rkey_unpack(key)

    def test_posix_fd_same_node_ipc(self, md):
        memory = Vmm()
        write(memory.address, b"\xab" * CHUNK)
        memh = md.mem_reg(memory.address, CHUNK)
        key = with_fields(md, memh, gpu=bytes(16))

        def read_back():
            rkey = md.rkey_unpack(key, device=0)
            return md.rkey_ptr(rkey), read(md.rkey_ptr(rkey), CHUNK)

        address, data = on_a_new_thread(read_back)
        assert address != memory.address
        assert data == b"\xab" * CHUNK


class MadeUp(ucx_md.MemoryDomain):
    """Shares regions that do not exist, and lists which of them are mapped."""

    name = "made_up"

    def __init__(self):
        self.mapped = set()

    def describe(self):
        flags = ucx_md.MdFlag.REG | ucx_md.MdFlag.RKEY_PTR
        return ucx_md.MdAttr(flags=flags, reg_mem_types={ucx_md.MemoryType.ROCM})

    def pin(self, span, access):
        return None

    def unpin(self, handle):
        pass

    def pack(self, handle, span):
        return b""

    def unpack(self, data, span):
        self.mapped.add(span.address // CHUNK - 1)
        return span.address // CHUNK - 1

    def pointer(self, handle, address):
        return address

    def release(self, handle):
        self.mapped.remove(handle)


class Regions:
    def __init__(self, domain):
        self.domain, self.registrations = domain, {}

    def limit(self, max_regions="inf", max_bytes="inf"):
        self.context = ucx_md.Context(cache=True, max_regions=max_regions, max_bytes=max_bytes)

    def hold(self, index):
        if index not in self.registrations:
            span = ucx_md.Span((index + 1) * CHUNK, CHUNK, mem_type="rocm", device=0)
            self.registrations[index] = ucx_md.register(span, domains=[self.domain])
        return self.context.attach(self.registrations[index].export())

    def use(self, indices):
        for index in indices:
            self.hold(index).close()

    def remain(self, *ranges):
        expected = set().union(*ranges)
        eventually(lambda: self.domain.mapped == expected and mappings.current().jobs.empty())
        return self.domain.mapped == expected


@pytest.fixture
def regions(monkeypatch):
    # Whatever other tests left mapped would count against the limits.
    monkeypatch.setattr(mappings.current, "existing", mappings.Cache())
    monkeypatch.setitem(discovery.opened(), MadeUp.name, MadeUp())
    made = Regions(discovery.opened()[MadeUp.name])
    yield made
    for registration in made.registrations.values():
        registration.close()
    assert eventually(lambda: ucx_md.flush() or not made.domain.mapped)


class TestCudaIpcCacheLru:
    def test_evict_by_count(self, regions):
        regions.limit(max_regions=128)
        regions.use(range(192))
        assert regions.remain(range(64, 192))

    def test_evict_by_size(self, regions):
        regions.limit(max_bytes=128 * MIB)
        regions.use(range(100))
        assert regions.remain(range(36, 100))

    def test_no_evict_in_use(self, regions):
        regions.limit(max_regions=64)
        regions.use(range(64))
        held = [regions.hold(index) for index in range(64, 128)]
        assert regions.remain(range(64, 128))
        held.append(regions.hold(128))
        assert regions.remain(range(64, 129))

    def test_lru_order(self, regions):
        regions.limit()
        regions.use(range(256))
        regions.use(range(64))
        regions.limit(max_regions=128)
        regions.use([63])
        assert regions.remain(range(64), range(192, 256))

    def test_unlimited(self, regions):
        regions.limit()
        regions.use(range(512))
        assert regions.remain(range(512))

    def test_stale_destroy_while_in_use(self, regions):
        # UCX closes a stale mapping under its user; here it goes with its last view.
        regions.limit(max_regions=0)
        held = regions.hold(0)
        regions.use([1])
        regions.registrations[0].close()
        assert regions.remain([0])
        held.close()
        assert regions.remain()
        cache = mappings.current()
        assert (cache.mappings, cache.nbytes, cache.idle) == ({}, 0, {})


class TestCudaCopyMd:
    def test_vmm_multi_handle_range(self):
        memory = Vmm(3)
        with ucx_md.open_domain("cuda_copy") as md:
            info = md.mem_query(memory.address, 3 * CHUNK)
        assert info.mem_type == "cuda"
        assert info.alloc_length >= 3 * CHUNK
