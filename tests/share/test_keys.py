"""The key format: pinned keys, damaged keys, and fuzzing."""

import contextlib
import struct
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ucx_md
from support.sharing import Shared
from ucx_md._domains import envelope
from ucx_md._domains.envelope import Kind
from ucx_md._share import keys
from ucx_md._share.keys import Form, Key, Segment
from ucx_md._share.tickets import Ticket
from ucx_md_cuda_ipc import _key as ipc

ORIGIN, GPU, SECRET = b"M" * 16 + b"P" * 16, b"G" * 16, b"S" * 16
TICKET = Ticket(ORIGIN, SECRET, b"/run")
HOST, CUDA = ucx_md.MemoryType.HOST, ucx_md.MemoryType.CUDA
SPAN = ucx_md.Span(0x200100, 0x20)

LEGACY = ipc.Key(ipc.LEGACY, ORIGIN, GPU, (ipc.Chunk(0x200000, 0x1000, 7),), (b"H" * 64,))
CHUNKS = ipc.Chunk(0x200000, 0x200000, 8), ipc.Chunk(0x400000, 0x200000, 9)
VMM = ipc.Key(ipc.VMM, ORIGIN, GPU, CHUNKS, (b"F" * 64,) * 2, (0x200000, 1 << 30), TICKET.pack())
POSIX = struct.pack("<QQ", 0x200000, 0x1000) + TICKET.pack()
MAPPING = Key(
    Form.DICT,
    TICKET,
    [Segment(0x200100, 0x20, None, HOST, "posix", POSIX), Segment(0, 0, 1, CUDA, "", b"")],
    [((2, 3), (-12, 4), (2, 32), True), ((0,), (2,), (4, 16), False)],
    keys.ITEM.pack(0, 0, 12) + keys.ITEM.pack(1, 1, 0),
    ["é", 7],
)
EVENT = Key(Form.EVENT, TICKET, [Segment(0, 0, 0, CUDA, "", GPU + b"E" * 64)], [], b"", [])

# Later releases must go on reading these.
PINNED = {
    "mapping": """
        5543584d010002003a01000003340000007d00000038000000200000000c0000004d4d4d4d4d4d4d4d4d4d4d
        4d4d4d4d4d50505050505050505050505050505050535353535353535353535353535353532f72756e000120
        00000000002000000000000000ffffffff000544000000706f73697800002000000000000010000000000000
        4d4d4d4d4d4d4d4d4d4d4d4d4d4d4d4d50505050505050505050505050505050535353535353535353535353
        535353532f72756e000000000000000000000000000000000100000001000000000002200102020000000000
        00000300000000000000f4ffffffffffffff0400000000000000041000010000000000000000020000000000
        000000000000000000000c00000000000000010000000100000000000000000000005b225c7530306539222c
        375da6cf9ca1
    """,
    "event": """
        5543584d01000200c500000004340000006a0000000000000000000000020000004d4d4d4d4d4d4d4d4d4d4d
        4d4d4d4d4d50505050505050505050505050505050535353535353535353535353535353532f72756e000000
        0000000000000000000000000000000000010050000000474747474747474747474747474747474545454545
        4545454545454545454545454545454545454545454545454545454545454545454545454545454545454545
        4545454545454545454545454545455b5dc6e58f6c
    """,
    "legacy": """
        5543584d01000100b20000000001200000000000200000000000000008637564615f697063014d4d4d4d4d4d
        4d4d4d4d4d4d4d4d4d4d50505050505050505050505050505050474747474747474747474747474747470000
        2000000000000010000000000000070000000000000048484848484848484848484848484848484848484848
        484848484848484848484848484848484848484848484848484848484848484848484848484848484848325c
        d4df
    """,
    "vmm": """
        5543584d010001004b0100000001200000000000200000000000000008637564615f697063024d4d4d4d4d4d
        4d4d4d4d4d4d4d4d4d4d50505050505050505050505050505050474747474747474747474747474747470000
        2000000000000000004000000000000020000000000002000000010000200000000000080000000000000000
        0020000000000009000000000000004646464646464646464646464646464646464646464646464646464646
        4646464646464646464646464646464646464646464646464646464646464646464646464646464646464646
        4646464646464646464646464646464646464646464646464646464646464646464646464646464646464646
        46464646464646464646464d4d4d4d4d4d4d4d4d4d4d4d4d4d4d4d5050505050505050505050505050505053
        5353535353535353535353535353532f72756e3ace8f2a
    """,
    "posix": """
        5543584d010001006a0000000001200000000000200000000000000005706f73697800002000000000000010
        0000000000004d4d4d4d4d4d4d4d4d4d4d4d4d4d4d4d50505050505050505050505050505050535353535353
        535353535353535353532f72756e9069b69b
    """,
}

FUZZ = settings(
    max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def pinned(name):
    return bytes.fromhex(PINNED[name])


@pytest.mark.parametrize(("name", "meaning"), [("mapping", MAPPING), ("event", EVENT)])
def test_a_pinned_export_key_keeps_its_meaning(name, meaning):
    assert keys.decode(pinned(name)) == meaning
    assert keys.encode(meaning) == pinned(name)


@pytest.mark.parametrize(("name", "meaning"), [("legacy", LEGACY), ("vmm", VMM)])
def test_a_pinned_cuda_ipc_key_keeps_its_meaning(name, meaning):
    head = struct.pack("<QQB", SPAN.address, SPAN.length, 8) + b"cuda_ipc"
    assert envelope.unseal(Kind.RKEY, pinned(name)) == head + ipc.pack(meaning)
    assert ipc.unpack(ipc.pack(meaning), SPAN) == meaning


def test_a_key_from_another_machine_says_so():
    for read, name in [
        (ucx_md.attach_many, "mapping"),
        (ucx_md.SharedEvent.attach, "event"),
        (ucx_md.open_domain("cuda_ipc").rkey_unpack, "legacy"),
        (ucx_md.open_domain("posix").rkey_unpack, "posix"),
    ]:
        with pytest.raises(ucx_md.UnreachableError, match="another machine"):
            read(pinned(name))


def test_every_truncation_and_every_flipped_bit_is_found():
    key = pinned("mapping")
    for size in range(len(key)):
        with pytest.raises(ucx_md.InvalidParamError, match="truncated"):
            ucx_md.attach_many(key[:size])
    for bit in range(8 * len(key)):
        damaged = bytearray(key)
        damaged[bit // 8] ^= 1 << bit % 8
        said = "truncated|oversized" if 8 <= bit // 8 < 12 else "altered"
        with pytest.raises(ucx_md.InvalidParamError, match=said):
            ucx_md.attach_many(damaged)


def test_an_oversized_key_says_so():
    for key in pinned("mapping") + b"\0", bytes(envelope.MAX_BYTES + 1):
        with pytest.raises(ucx_md.InvalidParamError, match="oversized"):
            ucx_md.attach(key)


def test_a_later_format_asks_for_an_upgrade():
    body = bytearray(pinned("mapping")[:-4])
    body[4] = envelope.VERSION + 1
    later = [
        bytes(body) + struct.pack("<I", zlib.crc32(body)),
        keys.encode(MAPPING._replace(form=9)),
        keys.encode(MAPPING._replace(layouts=[((), (), (99, 8), False)])),
    ]
    for key in later:
        with pytest.raises(ucx_md.UnsupportedError, match=r"later format.*upgrade"):
            ucx_md.attach_many(key)


def test_what_is_no_export_key_is_named():
    with pytest.raises(TypeError, match="bytes"):
        ucx_md.attach("text")
    with pytest.raises(ucx_md.InvalidParamError, match="rkey_unpack"):
        ucx_md.attach(pinned("legacy"))


@pytest.mark.parametrize("names", [b"[" * 100_000, b'["a","a"]', b"[[],1]", b"{}", b"\xff", b"[1]"])
def test_malformed_names_are_refused(names):
    with pytest.raises(ucx_md.InvalidParamError, match="names"):
        keys._names(names, 2)


@st.composite
def mutations(draw, data, start=0):
    """Overwrite, insert and delete runs of bytes, from `start` on."""
    data = bytearray(data)
    runs = st.binary(max_size=9) | st.sampled_from([b"\xff" * 8, bytes(8), b"\xff" * 7 + b"\x7f"])
    for _ in range(draw(st.integers(1, 3))):
        at, run = draw(st.integers(min(start, len(data)), len(data))), draw(runs)
        data[at : at + draw(st.sampled_from([len(run)] * 3 + [0, 5]))] = run
    return bytes(data)


@FUZZ
@given(mutations(envelope.unseal(Kind.EXPORT, pinned("mapping"))) | st.binary())
def test_fuzzed_export_payloads_parse_or_raise_our_errors(payload):
    with contextlib.suppress(ucx_md.InvalidParamError, ucx_md.UnsupportedError):
        key = keys.decode(envelope.seal(Kind.EXPORT, payload))
        assert keys.decode(keys.encode(key)).items == key.items


@FUZZ
@given(mutations(ipc.pack(LEGACY)) | mutations(ipc.pack(VMM)))
def test_fuzzed_cuda_ipc_data_parse_or_raise_our_errors(data):
    with contextlib.suppress(ucx_md.InvalidParamError, ucx_md.UnsupportedError):
        key = ipc.unpack(data, SPAN)
        assert key.chunks[0].address <= SPAN.address <= key.chunks[-1].end - SPAN.length


@pytest.fixture(scope="module")
def live():
    memory = Shared(4096)
    views = {"a": memory.buffer.view((4, 8), "int32", 64), "b": memory.span(1000, 10)}
    with ucx_md.register_many(views, domains=()) as registrations:
        yield memory, keys.decode(registrations.export())


@FUZZ
@given(st.data())
def test_no_fuzzed_layout_or_range_reaches_outside_the_memory(live, data):
    memory, key = live
    (segment,), near = key.segments, st.integers(-5000, 5000) | st.just(0)
    moved = segment._replace(
        address=segment.address + data.draw(near), length=abs(segment.length + data.draw(near))
    )
    payload = envelope.unseal(Kind.EXPORT, keys.encode(key._replace(segments=[moved])))
    # The tickets stay as they are, so that only this process is ever asked.
    payload = data.draw(mutations(payload, payload.index(segment.data) + len(segment.data)))
    with contextlib.suppress(ucx_md.InvalidParamError, ucx_md.UnsupportedError):
        for view in ucx_md.attach_many(envelope.seal(Kind.EXPORT, payload)).values():
            inside = memory.address <= view.address <= memory.address + 4096 - view.length
            assert inside or not view.length
