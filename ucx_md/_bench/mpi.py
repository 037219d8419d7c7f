"""Measure how fast each rank reads each other rank's shared buffer, for `bench --mpi`."""

import functools
import json
import random
from typing import Any

import ucx_md
from ucx_md import _share, cuda
from ucx_md._bench import peers
from ucx_md._bench.measure import check, compare, gb_per_s
from ucx_md._cache import context
from ucx_md._share.groups import Group
from ucx_md.limits import format_size


def sample_pairs(ranks: int, most: int | None) -> list[tuple[int, int]]:
    """Choose (reader, owner) pairs, spread evenly over both roles and over the distances."""
    if ranks == 1:
        return [(0, 0)]
    count = min(most or ranks**2, ranks * (ranks - 1))
    rings = -(-count // ranks)
    pairs = []
    for ring in range(rings):
        distance, size = 1 + ring * (ranks - 1) // rings, min(ranks, count - ring * ranks)
        for reader in (index * ranks // size for index in range(size)):
            pairs.append((reader, (reader + distance) % ranks))
    return sorted(pairs)


def _pattern(rank: int, nbytes: int) -> bytes:
    # The pattern's period is a prime, so that a block read from a wrong offset has other bytes.
    period = random.Random(rank).randbytes(65521)
    return (period * (nbytes // len(period) + 1))[:nbytes]


class _Rank:
    def __init__(self, rank: int, device: int | None, nbytes: int) -> None:
        self._rank, self._nbytes = rank, nbytes
        self._place: dict[str, Any] = {"domains": ()}
        if device is not None:
            self._place = {"mem_type": "cuda", "device": device}

    def allocate(self) -> None:
        self.source = ucx_md.alloc(self._nbytes, shared=True, **self._place)
        self._sink = ucx_md.alloc(self._nbytes, **self._place)
        ucx_md.copy(self.source, _pattern(self._rank, self._nbytes))

    def read(self, view: ucx_md.Buffer, reader: int, owner: int, rounds: int) -> float | None:
        if reader != self._rank:
            return None
        arrived = bytearray(self._nbytes)
        ucx_md.copy(self._sink, arrived)
        (seconds,) = compare(lambda: ucx_md.copy(self._sink, view), rounds=rounds)
        ucx_md.copy(arrived, self._sink)
        check(arrived == _pattern(owner, self._nbytes), f"rank {reader} read rank {owner}")
        return gb_per_s(self._nbytes, seconds)


def _table(matrix: list[list[float | None]]) -> str:
    lines = [["", *map(str, range(len(matrix)))]]
    for reader, row in enumerate(matrix):
        lines.append([str(reader), *("-" if rate is None else f"{rate:.1f}" for rate in row)])
    return "\n".join("".join(f"{cell:>9}" for cell in line) for line in lines)


def run(pairs: int | None, quick: bool, as_json: bool) -> int:
    """Measure one pair at a time, and print the matrix on rank 0."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    group, machine = Group(world), world.Split_type(MPI.COMM_TYPE_SHARED)
    gpus = group.step(lambda: 0 if peers.no_gpu() else cuda.device_count())
    device = machine.Get_rank() % gpus[group.rank] if all(gpus) else None
    machine.Free()
    mem_type = "host" if device is None else "cuda"
    nbytes, rounds = (4 << 20, 3) if quick else ((64 if device is None else 256) << 20, 7)
    me = _Rank(group.rank, device, nbytes)
    group.step(me.allocate)
    matrix: list[list[float | None]] = [[None] * group.size for _ in range(group.size)]
    with _share.share(context.default(), me.source, world) as views:
        for reader, owner in sample_pairs(group.size, pairs):
            read = functools.partial(me.read, views[owner], reader, owner, rounds)
            matrix[reader][owner] = group.step(read)[reader]
    if group.rank == 0 and as_json:
        print(json.dumps({"mem_type": mem_type, "bytes": nbytes, "unit": "GB/s", "matrix": matrix}))
    elif group.rank == 0:
        print(f"GB/s at which a row's rank reads {format_size(nbytes)} of a column's", end=" ")
        print(f"{mem_type} memory (bytes checked)\n{_table(matrix)}")
    return 0
