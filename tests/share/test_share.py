"""What arrives through export and attach."""

import array
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ucx_md
from doubles import sim_cuda
from support.sharing import CHUNK, KINDS, MIB, Malloc, Shared, read, register, write
from ucx_md import cuda

pytest_plugins = ["support.peer"]


def shared_array(shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    values = np.from_dlpack(ucx_md.alloc(nbytes, shared=True, domains=()).view(shape, dtype))
    values.flat = np.arange(values.size)
    return values


@pytest.mark.parametrize("kind", KINDS)
def test_both_sides_see_each_others_writes_at_the_right_offset(peer, kind):
    memory, data = KINDS[kind](2 * CHUNK), os.urandom(MIB)
    write(memory.address + CHUNK - 1000, data)
    with register(memory, CHUNK - 1000, MIB) as registration:
        peer("view = ucx_md.attach(key)", key=registration.export())
        assert peer("contents(view)") == data
        peer("write(view.address + 7, b'pong')")
        assert read(memory.address + CHUNK - 993, 4) == b"pong"
        expected = ("host", None) if kind == "host" else ("cuda", 0)
        assert peer("view.mem_type, view.device") == expected


@pytest.mark.parametrize("kind", KINDS)
def test_the_exporter_can_attach_its_own_key(kind):
    memory = KINDS[kind]()
    with register(memory, 512, 100) as registration, ucx_md.attach(registration.export()) as view:
        assert (view.address, view.length) == (memory.address + 512, 100)


@pytest.mark.parametrize("kind", KINDS)
def test_an_allocation_is_mapped_once_whatever_the_keys(peer, kind):
    memory = KINDS[kind](3 * CHUNK)
    with register(memory, 0, CHUNK + 9) as low, register(memory, CHUNK) as high:
        keys = [low.export(), low.export(), high.export()]
        found = peer("views = [*map(ucx_md.attach, keys)]; [v.address for v in views]", keys=keys)
    assert [address - found[0] for address in found] == [0, 0, CHUNK]


@pytest.mark.parametrize(
    "cut",
    [
        lambda a: a,
        lambda a: a[1:, ::2, 3],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[::-1, :, ::-2],
        lambda a: np.broadcast_to(a[0, 0], (3, 6)),
        lambda a: a[1, 2, 3, ...],
        lambda a: a[:, :0],
    ],
)
def test_a_view_keeps_its_shape_strides_and_values(peer, cut):
    view = cut(shared_array((4, 5, 6), "float32"))
    with ucx_md.register(view, domains=()) as registration:
        peer("import numpy; got = numpy.from_dlpack(ucx_md.attach(key))", key=registration.export())
        np.testing.assert_array_equal(peer("got"), view, strict=True)
        assert not view.size or peer("got.strides") == view.strides


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "int64", "complex128"])
def test_a_numpy_dtype_arrives(dtype):
    with ucx_md.register(shared_array(8, dtype), domains=()) as registration:
        assert ucx_md.attach(registration.export()).dtype == dtype


def test_other_buffers_say_what_their_elements_are():
    buffer = ucx_md.alloc(64, shared=True, domains=())
    sources = [memoryview(buffer).cast(letter) for letter in "Bcihd?"]
    sources += [buffer.view((2, 4), "bfloat16", offset=8), ucx_md.Span(buffer.address, 3)]
    with ucx_md.register_many(sources, domains=()) as registrations:
        arrived = ucx_md.attach_many(registrations.export())
    names = ["uint8", "uint8", "int32", "int16", "float64", "bool", "bfloat16", "uint8"]
    assert [each.dtype for each in arrived] == names
    assert (arrived[6].shape, arrived[6].address) == ((2, 4), buffer.address + 8)


@pytest.mark.parametrize("dtype", [">f4", [("a", "i4"), ("b", "f4")]])
def test_elements_that_would_arrive_wrong_are_refused(dtype):
    view = shared_array(64, "uint8").view(dtype)
    with (
        ucx_md.register(view, domains=()) as registration,
        pytest.raises(ucx_md.UnsupportedError, match="uint8 view"),
    ):
        registration.export()


def test_a_read_only_export_arrives_read_only():
    values = shared_array(8, "uint8")
    frozen = values[:]
    frozen.flags.writeable = False
    for source, access, readonly in [
        (values, None, False),
        (frozen, None, True),
        (values, ucx_md.Access.READ, True),
    ]:
        with ucx_md.register(source, domains=(), access=access) as registration:
            assert ucx_md.attach(registration.export()).readonly == readonly


def test_a_set_may_mix_host_gpu_and_empty_buffers_and_keeps_names_and_order(peer):
    host, gpu = Shared(), Malloc()
    write(host.address, b"host")
    write(gpu.address + 8, b"gpu")
    given = {"z": gpu.span(8, 3), 7: host.span(0, 4), "é": b"", "tied": gpu.span(8, 3)}
    with ucx_md.register_many(given, domains=()) as registrations:
        peer("got = ucx_md.attach_many(key)", key=registrations.export())
    arrived = peer("[(name, each.length and contents(each)) for name, each in got.items()]")
    assert arrived == [("z", b"gpu"), (7, b"host"), ("é", 0), ("tied", b"gpu")]
    assert peer("got['z'].address == got['tied'].address")


@pytest.mark.parametrize("nothing", [[], {}])
def test_an_empty_set_arrives_empty(nothing):
    with ucx_md.register_many(nothing) as registrations:
        assert ucx_md.attach_many(registrations.export()) == nothing


def test_a_name_that_cannot_travel_is_refused_and_keeps_nothing():
    memory = Shared()
    alive = weakref.ref(memory)
    with (
        ucx_md.register_many({("a", 1): memory.span()}, domains=()) as registrations,
        pytest.raises(ucx_md.InvalidParamError, match="str or int"),
    ):
        registrations.export()
    del memory
    gc.collect()
    assert alive() is None


def test_each_key_names_the_call_that_reads_it():
    memory = Shared()
    with register(memory) as one, ucx_md.register_many([memory.span()], domains=()) as many:
        with pytest.raises(ucx_md.InvalidParamError, match=r"is for attach\(\)"):
            ucx_md.attach_many(one.export())
        with pytest.raises(ucx_md.InvalidParamError, match=r"is for attach_many\(\)"):
            ucx_md.attach(many.export())


def test_blocks_of_a_shared_pool_travel_and_share_one_mapping(peer):
    pool = ucx_md.Pool(MIB, shared=True, domains=())
    with pool, pool.alloc(100) as first, pool.alloc(5000) as second:
        write(second.address, b"block")
        peer("a, b = map(ucx_md.attach, keys)", keys=[first.export(), second.export()])
        assert peer("b.length, read(b.address, 5)") == (5000, b"block")
        assert peer("b.address - a.address") == second.address - first.address


def test_export_adds_the_domain_that_it_needs():
    with ucx_md.register(Malloc().span()) as registration:
        assert "cuda_ipc" not in registration.domains
        registration.export()
        assert "cuda_ipc" in registration.domains


@pytest.mark.parametrize("private", [bytearray(64), array.array("i", range(9)), np.ones(MIB // 8)])
def test_private_host_memory_is_refused_with_the_remedy(private):
    with (
        ucx_md.register(private, domains=()) as registration,
        pytest.raises(ucx_md.UnsupportedError, match=r"private host memory.*shared=True"),
    ):
        registration.export()


def test_a_closed_source_cannot_be_exported():
    memory = Shared()
    for source in register(memory), memory.buffer:
        source.close()
        with pytest.raises(ucx_md.InvalidParamError, match="closed"):
            source.export()


@pytest.mark.parametrize("kind", ["malloc", "vmm"])
def test_the_importer_sees_writes_that_were_only_queued_before_export(peer, kind):
    memory = KINDS[kind]()
    with register(memory, 0, 4) as registration, cuda.context(0):
        stream = cuda.call("cuStreamCreate", 1)
        peer("view = ucx_md.attach(key)", key=registration.export())
        sim_cuda.stall(stream, 0.2)
        cuda.call("cuMemsetD8Async", memory.address, 7, 4, stream)
        assert peer("contents(ucx_md.attach(key))", key=registration.export()) == b"\7" * 4
        cuda.call("cuStreamDestroy", stream)


@pytest.mark.parametrize("kind", KINDS)
def test_threads_export_and_attach_at_once_and_keep_their_contexts(peer, kind):
    memory = KINDS[kind]()
    write(memory.address, b"same")

    def export(_):
        return registration.export(), int(cuda.call("cuCtxGetCurrent"))

    with register(memory, 0, 4) as registration, ThreadPoolExecutor(4) as pool:
        ((key, context),) = set(pool.map(export, range(8)))
        code = """
            from concurrent.futures import ThreadPoolExecutor
            with ThreadPoolExecutor(4) as pool:
                work = lambda _: (ucx_md.attach(key), int(cuda.call("cuCtxGetCurrent")))
                results = list(pool.map(work, range(16)))
            [(view.address, contents(view), context) for view, context in results]
        """
        ((_, data, theirs),) = set(peer(code, key=key))
    assert (context, theirs, data) == (0, 0, b"same")


def test_a_third_partys_domain_is_chosen_by_its_attributes(monkeypatch):
    events = []

    class Foreign(ucx_md.MemoryDomain):
        name = "foreign"

        def describe(self):
            flags = ucx_md.MdFlag.REG | ucx_md.MdFlag.RKEY_PTR
            return ucx_md.MdAttr(flags=flags, reg_mem_types={ucx_md.MemoryType.ROCM})

        def pin(self, span, access):
            return b"handle"

        def unpin(self, handle):
            pass

        def pack(self, handle, span):
            return handle

        def unpack(self, data, span):
            events.append((data, span.address, span.length, span.device))
            return 0x1000

        def pointer(self, handle, address):
            return address + handle

    domain, shared = Foreign(), ucx_md._domains.discovery.shared
    monkeypatch.setattr(
        ucx_md._domains.discovery,
        "shared",
        lambda name: domain if name == "foreign" else shared(name),
    )
    span = ucx_md.Span(0x7000, 64, mem_type="rocm", device=1)
    with ucx_md.register(span, domains=[domain]) as registration:
        view = ucx_md.attach(registration.export(), device=3)
    assert (view.address, view.mem_type, view.device) == (0x8000, "rocm", 3)
    assert events == [(b"handle", 0x7000, 64, 3)]


def test_a_state_dict_arrives_with_names_order_dtypes_and_tied_weights(peer):
    torch = pytest.importorskip("torch")

    def place(values):
        if torch.cuda.is_available():
            return values.cuda()
        memory = ucx_md.alloc(values.nbytes, shared=True, domains=())
        return torch.from_dlpack(memory.view(values.shape, values.dtype)).copy_(values)

    embedding = torch.nn.Parameter(place(torch.randn(50, 8).bfloat16()))
    state = {
        "head": embedding,
        "scale": place(torch.randn(16).to(torch.float8_e4m3fn)),
        "steps": place(torch.tensor(3)),
        "strided": place(torch.randn(6, 7))[1:, 2:].t(),
        "none": place(torch.empty(0, 4)),
        "embedding": embedding,
    }
    with ucx_md.register_many(state, domains=()) as registrations:
        code = """
            import torch
            got = {name: torch.from_dlpack(b) for name, b in ucx_md.attach_many(key).items()}
            [(n, t.shape, t.dtype, t.device, t.float().tolist()) for n, t in got.items()]
        """
        arrived = peer(code, key=registrations.export())
    assert arrived == [
        (n, t.shape, t.dtype, t.device, t.float().tolist()) for n, t in state.items()
    ]
    assert peer("got['head'].data_ptr() == got['embedding'].data_ptr()")
    assert peer("got['strided'].stride()") == (1, 7)


@pytest.mark.real_gpu
def test_a_tensor_over_several_expandable_segments_arrives_whole(spawn):
    torch = pytest.importorskip("torch")
    setting = "expandable_segments:True"
    exporter = spawn(PYTORCH_CUDA_ALLOC_CONF=setting, PYTORCH_ALLOC_CONF=setting)
    code = """
        import torch
        before = torch.empty(13 * MIB, dtype=torch.uint8, device="cuda")
        tensor = torch.arange(70 * MIB // 4, dtype=torch.int32, device="cuda")
        registration = ucx_md.register(tensor)
        registration.export(), torch.cuda.memory_snapshot()[0]["is_expandable"]
    """
    key, expandable = exporter(code)
    view = torch.from_dlpack(ucx_md.attach(key))
    assert expandable
    assert torch.equal(view, torch.arange(70 * MIB // 4, dtype=torch.int32, device="cuda"))
    view[-1] = -5
    torch.cuda.synchronize()
    assert exporter("int(tensor[-1])") == -5


@pytest.mark.real_gpu
def test_a_cupy_array_arrives(peer):
    cupy = pytest.importorskip("cupy")
    values = np.arange(24, dtype="float32").reshape(4, 6)
    with ucx_md.register(cupy.asarray(values)[1:3]) as registration:
        peer("view = ucx_md.attach(key)", key=registration.export())
    assert peer("view.shape, view.dtype") == ((2, 6), "float32")
    assert peer("contents(view)") == values[1:3].tobytes()


def test_listing_the_domains_starts_no_thread_and_no_socket(spawn):
    code = """
        import threading
        def sockets():
            paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
            return [path for path in paths if path.is_socket()]
        cuda.driver()
        before = sockets()
        ucx_md.open_domain("posix").attr, ucx_md.open_domain("cuda_ipc").attr
        threading.active_count(), sockets() == before
    """
    assert spawn()(code) == (1, True)
