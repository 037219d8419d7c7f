"""What one thread does by itself. Every step checks every byte that it moves."""

import mmap
import random

import numpy as np

import ucx_md
from stress.soak import faults
from stress.soak.faults import persist

PINNED = 256 << 10  # sixteen threads' worth fits in an ordinary user's locked memory
PAGEABLE = 12 << 20  # enough to start the staging pipeline


def pattern(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).bit_generator.random_raw(size // 8 + 1).view("u1")[:size]


def load(buffer, size: int) -> np.ndarray:
    data = np.empty(size, "u1")
    persist(ucx_md.copy, data, buffer)
    return data


def expect(buffer, data: np.ndarray, what: str) -> None:
    wrong = np.flatnonzero(load(buffer, data.size) != data)
    assert not wrong.size, f"{what}: {wrong.size} of {data.size} bytes differ, from {wrong[0]}"


class Shared:
    """What a process's threads contend for."""

    def __init__(self) -> None:
        self.table = pattern(0, PINNED).copy()
        self.pools = [ucx_md.Pool(16 * PINNED, mem_type=each) for each in ("host", "cuda")]
        self.flaky = faults.FlakyHost()

    def close(self) -> None:
        for each in (*self.pools, self.flaky):
            each.close()


class Steps:
    def __init__(self, rng: random.Random, shared: Shared) -> None:
        self.rng, self.shared = rng, shared

    def all(self):
        return [
            self.register_and_copy,
            self.overlap,
            self.reuse_an_address,
            self.copy_pageable,
            self.copy_blocks,
            self.run_a_plan,
            self.use_the_pools,
        ]

    def data(self, most: int = PINNED) -> np.ndarray:
        """Sizes are spread over the powers of two."""
        size = self.rng.randint(1, most >> self.rng.choice((0, 0, 3, 6, 12)))
        return pattern(self.rng.getrandbits(32), size)

    def through_the_gpu(self, source, data: np.ndarray, what: str) -> None:
        with persist(ucx_md.alloc, data.size, mem_type="cuda") as gpu:
            persist(ucx_md.copy, gpu, source)
            expect(gpu, data, what)

    def register_and_copy(self) -> None:
        data = self.data()
        array = data.copy()
        domains = self.rng.choice((None, "host", ["cuda_copy", self.shared.flaky]))
        with persist(ucx_md.register, array, domains=domains) as registration:
            assert registration.read(0, data.size) == data.tobytes()
            self.through_the_gpu(array, data, "a registered array")

    def overlap(self) -> None:
        """Pin parts of the array that the other threads are pinning and copying too."""
        ends = [sorted(self.rng.sample(range(PINNED), 2)) for _ in range(3)]
        views = [self.shared.table[start:end] for start, end in ends]
        domains = self.rng.choice(("cuda_copy", "host"))
        extent = self.rng.choice(("auto", "exact"))
        with persist(ucx_md.register_many, views, domains=domains, extent=extent) as held:
            self.through_the_gpu(views[0], views[0].copy(), "a view of the shared array")
            assert held.valid

    def reuse_an_address(self) -> None:
        for _ in range(2):
            data = self.data()
            with mmap.mmap(-1, data.size, flags=mmap.MAP_PRIVATE) as memory:
                memory[:] = data.tobytes()
                with persist(ucx_md.register, memory):
                    self.through_the_gpu(memory, data, "a new mapping")

    def copy_pageable(self) -> None:
        data = self.data(self.rng.choice((PINNED, PINNED, PINNED, PAGEABLE)))
        self.through_the_gpu(data, data, "pageable memory")

    def copy_blocks(self) -> None:
        size, count = self.rng.choice((1, 100, 4096)), self.rng.randint(1, 64)
        data = pattern(self.rng.getrandbits(32), size * count)
        order = self.rng.sample(range(count), count)
        host = persist(ucx_md.alloc, data.size)
        gpu = persist(ucx_md.alloc, data.size, mem_type="cuda")
        persist(ucx_md.copy, host, data)
        blocks = {"dst_blocks": range(count), "src_blocks": order, "block_bytes": size}
        persist(ucx_md.copy_blocks, gpu, host, **blocks)
        expect(gpu, data.reshape(count, size)[order].ravel(), "scattered blocks")
        # Neither buffer is closed, so that the garbage collector has to release them.

    def run_a_plan(self) -> None:
        size, count = self.rng.choice((1, 100, 2048)), self.rng.randint(1, 64)
        pages = pattern(self.rng.getrandbits(32), count * 2 * size).reshape(count, 2, size).copy()
        gpu = persist(ucx_md.alloc, pages.size, mem_type="cuda").view((2, count, size), "uint8")
        with persist(ucx_md.register, pages):
            plan = persist(ucx_md.CopyPlan, gpu, pages, dim=(1, 0))
            order = self.rng.sample(range(count), count)
            transfer = persist(plan.run, src_blocks=order, stream=0)
        transfer.wait()
        expect(gpu, pages[order].swapaxes(0, 1).ravel(), "a plan's blocks")
        persist(plan.run)  # the pages are no longer pinned
        expect(gpu, pages.swapaxes(0, 1).ravel(), "a plan's blocks after an unpin")

    def use_the_pools(self) -> None:
        data = self.data(PINNED // 2)
        host, gpu = (pool.alloc(data.size) for pool in self.shared.pools)
        with gpu:
            persist(ucx_md.copy, host, data)
            transfer = persist(ucx_md.copy, gpu, host, stream=0)
            host.close()  # its block must not be handed out before the copy has run
            transfer.wait()
            expect(gpu, data, "a block of a pool")
