"""A plugin's own memory type. Types last as long as their process, so each test has its own."""

import json
import pickle
import struct
import textwrap

import pytest

import ucx_md
from support import command, plugins
from support.paths import TESTS
from support.peer import Peer
from ucx_md._share import keys

PRELUDE = """
import copy, pickle, sys, numpy, pytest, ucx_md
from ucx_md import MemoryType
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables of a process in which the npu plugin is installed, but not imported."""
    folder = tmp_path_factory.mktemp("npu")
    plugins.install(folder, "npu", "from support.npu import NpuDomain", "npu = npu:NpuDomain")
    return {"PYTHONPATH": f"{folder}:{command.import_path(TESTS)}", **command.NO_GPU}


@pytest.fixture
def run(installed):
    return lambda code: command.python(PRELUDE + textwrap.dedent(code), **installed).stdout


def test_a_type_is_a_member_like_any_other_up_to_the_limit(run):
    run("""
        first = MemoryType.define("my-chip", dlpack_device=77)
        assert first is MemoryType("my-chip") is MemoryType.MY_CHIP is MemoryType["MY_CHIP"]
        assert first is MemoryType.define("my-chip", dlpack_device=77) is copy.deepcopy(first)
        assert first in MemoryType and list(MemoryType)[11] is first
        assert (str(first), repr(first)) == ("my-chip", "<MemoryType.MY_CHIP: 'my-chip'>")
        for name, device, why in [
            ("NPU", None, "lower-case"), ("", None, "lower-case"), (7, None, "lower-case"),
            ("x" * 33, None, "up to 32"), ("cuda", None, "built in"), ("x", 2, "built-in type"),
            ("my-chip", None, "already defined"), ("x", 77, "already means my-chip"),
            ("x", 0, "no DLDeviceType"), ("x", 2**31, "no DLDeviceType"), ("x", -1, "dlpack"),
        ]:
            with pytest.raises(ucx_md.InvalidParamError, match=why):
                MemoryType.define(name, dlpack_device=device)
        assert len(MemoryType) == 12

        for index in range(19):
            MemoryType.define(f"filler{index}")
        with ucx_md.alloc(512, mem_type="npu", shared=True) as last:
            assert list(MemoryType).index(last.mem_type) == 31
            assert [each.mem_type for each in ucx_md.regions()] == ["npu"]
        with pytest.raises(ucx_md.InvalidParamError, match="room for 21"):
            MemoryType.define("one-more")
    """)


def test_it_goes_through_query_the_cache_alloc_pool_and_copy(run):
    run("""
        from support.npu import NPU, NpuDomain
        domain, pins = NpuDomain(), NpuDomain.driver.pins
        for turn in (1, 2):
            memory = domain.allocate(8192, NPU, 0, 1)
            span = ucx_md.Span(memory.address + 512, 512)
            info = ucx_md.query(span)
            assert info.mem_type is NPU and info.base_address == memory.address
            for _ in range(2):
                with ucx_md.register(span) as registration:
                    assert registration.mem_type is NPU
                    domain.driver.read(registration.regions("npu")[0].handle, span.address, 512)
            assert (ucx_md.stats().misses, ucx_md.stats().hits, len(pins)) == (turn, turn, 1)
            domain.free(memory.handle)
            ucx_md.flush() if turn == 2 else None
        with pytest.raises(ucx_md.UnsupportedError, match="npu"):
            ucx_md.register(ucx_md.alloc(8, mem_type=NPU, shared=True), domains="host")

        data, back = bytes(range(256)), bytearray(256)
        with ucx_md.Pool("1MiB", mem_type="npu") as pool:
            block, other = pool.alloc(256), ucx_md.alloc(256, mem_type="npu")
            assert block.mem_type is other.mem_type is NPU
            for dst, src in ((block, data), (other, block), (back, other)):
                ucx_md.copy(dst, src).wait()
            assert back == data
            with pytest.raises(BufferError):
                memoryview(block)
    """)


def test_dlpack_goes_both_ways(run):
    run("""
        class Foreign:
            def __init__(self, buffer):
                self.__dlpack__ = buffer.__dlpack__

        buffer = ucx_md.alloc(1024, mem_type="npu").view((4, 64), "float32")
        assert buffer.__dlpack_device__() == (12, 0)
        with ucx_md.register(Foreign(buffer)) as registration:
            assert (registration.mem_type, registration.address) == ("npu", buffer.address)
        values = numpy.arange(256, dtype="float32").reshape(4, 64)
        ucx_md.copy(Foreign(buffer), values).wait()
        on_host = Foreign(buffer)
        on_host.__dlpack__ = lambda **_: buffer.__dlpack__(dl_device=(1, 0))
        on_host.__dlpack_device__ = lambda: (1, 0)
        assert (numpy.from_dlpack(on_host) == values).all()
    """)


def test_a_dlpack_device_loads_the_plugin_that_defines_it(run):
    run("""
        class Tensor:
            def __init__(self, device_type):
                self.__dlpack__ = lambda **_: memory._capsule(device_type, 3, True, False)

        memory = ucx_md.alloc(64, domains=())
        assert "support.npu" not in sys.modules
        info = ucx_md.query(Tensor(12))
        assert (info.mem_type, info.device) == ("npu", 3)
        assert ucx_md.query(Tensor(99)).mem_type is MemoryType.UNKNOWN
    """)


def test_keys_and_pickles_cross_processes_that_number_the_types_differently(installed):
    exporter, importer = Peer(**installed), Peer(**installed)
    try:
        exporter("ucx_md.MemoryType('npu'); ucx_md.MemoryType.define('tpu'); None")
        importer("ucx_md.MemoryType.define('tpu'); None")
        key, host_key, info = exporter("""
            import pickle
            buffer = ucx_md.alloc(512, mem_type="npu", shared=True)
            ucx_md.copy(buffer, b"ab" * 256).wait()
            host = ucx_md.alloc(8, shared=True)
            buffer.export(), host.export(), pickle.dumps(ucx_md.query(buffer))
        """)
        seen = importer(
            """
            import pickle
            attached, data = ucx_md.attach(key), bytearray(512)
            ucx_md.copy(data, attached).wait()
            ucx_md.copy(attached, b"cd" * 256).wait()
            assert attached.mem_type is pickle.loads(info).mem_type is ucx_md.MemoryType.NPU
            data
            """,
            key=key,
            info=info,
        )
        assert seen == b"ab" * 256
        assert exporter("ucx_md.copy(data := bytearray(512), buffer).wait(); data") == b"cd" * 256
        order = "list(map(str, ucx_md.MemoryType))[11:]"
        assert (exporter(order), importer(order)) == (["npu", "tpu"], ["tpu", "npu"])

        assert [struct.unpack_from("<H", each, 4)[0] for each in (key, host_key)] == [2, 1]
        assert b"\x03npu" in key
        # This process lacks the plugin, and a key must not define a type.
        with pytest.raises(ucx_md.UnreachableError, match="'npu' memory; install the plugin"):
            keys.decode(key)
        assert "npu" not in list(ucx_md.MemoryType)
    finally:
        exporter.kill()
        importer.kill()
    loaded = command.python(f"import pickle; print(pickle.loads({info!r}).mem_type)")
    assert loaded.stdout == "npu\n"
    assert pickle.loads(pickle.dumps(ucx_md.MemoryType.CUDA)) is ucx_md.MemoryType.CUDA


def test_the_command_line_lists_it_and_tries_it(installed):
    listed = json.loads(command.ucx_md("info", "--json", **installed).stdout)
    (npu,) = (each for each in listed["domains"] if each["name"] == "npu")
    assert npu["attr"]["access_mem_types"] == ["host", "npu"]
    tried = command.ucx_md("doctor", "--require", "npu", **installed).stdout
    assert "of npu memory" in tried and "read it from another process" in tried
