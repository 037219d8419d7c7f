"""A reliable queue pair over ctypes: the part of an RDMA program that ucx_md leaves to you.

It uses port 1, and has one work request in flight.
"""

import ctypes
import functools
import os
import struct
import time
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple, Self

_PORT = 1
_WRITE, _READ = 0, 4  # enum ibv_wr_opcode
_POLL_CQ, _POST_SEND = 11, 25  # places in struct ibv_context_ops
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "create_cq": (c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int),
    "create_qp": (c_void_p, c_void_p, c_char_p),
    "dereg_mr": (c_int, c_void_p),
    "destroy_cq": (c_int, c_void_p),
    "destroy_qp": (c_int, c_void_p),
    "modify_qp": (c_int, c_void_p, c_char_p, c_int),
    "query_gid": (c_int, c_void_p, c_int, c_int, c_char_p),
    "query_port": (c_int, c_void_p, c_int, c_char_p),
    "reg_mr": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "wc_status_str": (c_char_p, c_int),
}


@functools.cache
def _function(name: str) -> Any:
    prototype = ctypes.CFUNCTYPE(*_SIGNATURES[name], use_errno=True)
    return prototype((f"ibv_{name}", ctypes.CDLL("libibverbs.so.1")))


def ibv(name: str, *args: object) -> Any:
    """Call `ibv_<name>`, and raise `OSError` if it fails."""
    result = _function(name)(*args)
    if result is None or (_SIGNATURES[name][0] is c_int and result):
        code = result if result and result > 0 else ctypes.get_errno()
        raise OSError(code, f"ibv_{name}: {os.strerror(code)}")
    return result


def fields(address: int, layout: str) -> tuple[Any, ...]:
    """Read the start of a C structure."""
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _structure(layout: str, *values: object) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(struct.pack(layout, *values), 256)


class Address(NamedTuple):
    """What the other end needs in order to connect."""

    number: int
    lid: int
    gid: bytes


class WorkError(Exception):
    """A work request failed. The queue pair is of no further use."""


class QueuePair:
    def __init__(self, pd: int) -> None:
        (context,) = fields(pd, "P")
        operations = fields(context, "P32P")[1:]
        self._post = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 3)(operations[_POST_SEND])
        self._poll = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)(operations[_POLL_CQ])
        self._cq = ibv("create_cq", context, 4, None, None, 0)
        # ibv_qp_init_attr: the queues, their capacities, IBV_QPT_RC, and a completion for each.
        wanted = _structure("4P5I2i", 0, self._cq, self._cq, 0, 1, 1, 1, 1, 0, 2, 1)
        self._qp = ibv("create_qp", pd, wanted)

        answer = _structure("")
        ibv("query_port", context, _PORT, answer)
        _, _, self._mtu, table_length, lid = struct.unpack_from("4i18xH", answer)
        gids = []
        for index in range(table_length):
            ibv("query_gid", context, _PORT, index, answer)
            gids.append(answer.raw[:16])
        # On RoCE, the last entry for an IPv4 address is the routable one.
        ipv4 = [i for i, gid in enumerate(gids) if gid.startswith(bytes(10) + b"\xff\xff")]
        self._gid_index = max(ipv4, default=0)
        self.address = Address(fields(self._qp, "6P2I")[-1], lid, gids[self._gid_index])

    def connect(self, peer: Address) -> None:
        """Go through INIT and RTR to RTS. The queue pair allows all; the regions decide."""
        for state, mask in ((1, 0x39), (2, 0x129181), (3, 0x12E01)):
            attributes = _structure(
                "9I20x" "16sI3BxH5Bx" "32x" "2H9B",  # ibv_qp_attr
                *(state, 0, self._mtu, 0, 0, 0, 0, peer.number, 0xF),
                *(peer.gid, 0, self._gid_index, 64, 0, peer.lid, 0, 0, 0, 1, _PORT),
                *(0, 0, 0, 0, 1, 1, 12, _PORT, 18, 7, 7),
            )  # fmt: skip
            ibv("modify_qp", self._qp, attributes, mask)

    def write(self, address: int, length: int, lkey: int, remote: int, rkey: int) -> None:
        """Copy local bytes to the peer, and wait."""
        self._run(_WRITE, address, length, lkey, remote, rkey)

    def read(self, address: int, length: int, lkey: int, remote: int, rkey: int) -> None:
        """Copy the peer's bytes here, and wait."""
        self._run(_READ, address, length, lkey, remote, rkey)

    def _run(
        self, opcode: int, address: int, length: int, lkey: int, remote: int, rkey: int
    ) -> None:
        piece = _structure("Q2I", address, length, lkey)  # ibv_sge
        request = _structure(
            "Q2P4iQI", 0, 0, ctypes.addressof(piece), 1, opcode, 0, 0, remote, rkey
        )
        if code := self._post(self._qp, request, _structure("")):
            raise OSError(code, f"ibv_post_send: {os.strerror(code)}")
        completion, deadline = _structure(""), time.monotonic() + 30
        while (count := self._poll(self._cq, 1, completion)) == 0 and time.monotonic() < deadline:
            os.sched_yield()
        if count != 1:
            raise WorkError("no completion")
        if status := struct.unpack_from("Qi", completion)[1]:
            raise WorkError(ibv("wc_status_str", status).decode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        ibv("destroy_qp", self._qp)
        ibv("destroy_cq", self._cq)
