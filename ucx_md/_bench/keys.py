"""The keys by which `scripts/figures` finds the rows that the manual shows.

A row's name may be reworded, and may contain a size that depends on the machine. Its key stays,
so that a stored run can still be read. Each key begins with its row's group.
"""

from enum import StrEnum


class Key(StrEnum):
    """One row. The rows of one copy share a key, and differ in direction and in peer."""

    FIRST_USE = "startup.first_use"

    HIT = "registration.hit"
    IDLE_HIT = "registration.idle_hit"

    ON_HOST = "copies.on_host"
    REGISTERED = "copies.registered"
    PAGEABLE_LARGE = "copies.pageable_large"
    PAGEABLE_SMALL = "copies.pageable_small"
    BLOCKS_SMALL = "copies.blocks_small"
    BLOCKS_MEDIUM = "copies.blocks_medium"
    BLOCKS_LARGE = "copies.blocks_large"
    SIZES = "copies.sizes"

    MANY_PINNED = "layouts.many_pinned"
    MANY_PAGEABLE = "layouts.many_pageable"
    WITHIN_GPU = "layouts.within_gpu"
    COLUMN_SHARD = "layouts.column_shard"
    TRANSPOSE = "layouts.transpose"
    NEW_ARRAY = "layouts.new_array"
    SNAPSHOT = "layouts.snapshot"

    IDLE_RATE = "serving.idle_rate"
    DECODE_RATE = "serving.decode_rate"
    DECODE_STEP = "serving.decode_step"
    PREFILL_RATE = "serving.prefill_rate"
    PREFILL_STEP = "serving.prefill_step"

    QUEUE_ONE = "queueing.one"
    QUEUE_PLAN = "queueing.plan"
    QUEUE_BEHIND_KERNELS = "queueing.behind_kernels"
    BESIDE_LARGE_COPY = "queueing.beside_large_copy"

    ALLOC = "allocation.against_driver"
    ALLOC_TORCH = "allocation.against_torch"
    RESIDENT = "allocation.resident"
    POOL = "allocation.pool"

    GDR_WRITE = "gdr.write"
    GDR_READ = "gdr.read"

    SHARE_WARM = "sharing.warm"
    SHARE_FIRST = "sharing.first"
    SHARE_VERY_FIRST = "sharing.very_first"
    SHARE_EXPANDABLE = "sharing.expandable"

    MISS = "first.miss"
    UNTOUCHED = "first.untouched"

    NIXL_VIEWS = "nixl.views"
    NIXL_READY = "nixl.ready"
    NIXL_POOL = "nixl.pool"
    NIXL_MISS = "nixl.miss"
    NIXL_HIT = "nixl.hit"

    MOONCAKE_VIEWS = "mooncake.views"
    MOONCAKE_POOL = "mooncake.pool"

    @property
    def group(self) -> str:
        return self.partition(".")[0]
