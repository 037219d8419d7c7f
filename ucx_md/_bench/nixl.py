"""Measure registering through the nixl domain, beside NIXL's own calls on the same agent."""

import functools
import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ucx_md
from ucx_md._bench.keys import Key
from ucx_md._bench.measure import Row, check, compare, medians, time_row, timed

_VIEWS, _VIEW_BYTES = 10_000, 4096
_NAME = f"nixl: register + close {_VIEWS:,} {{}} views of one pool"
_numbers = itertools.count()


def agent() -> Any:
    """Return a new agent, or raise `ImportError`. With no RDMA device it uses only loopback."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if not os.path.exists("/dev/infiniband"):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # UCX's ib module loads the wheel's own libnl, which can crash when the process exits.
        os.environ.setdefault("UCX_MODULES", "^ib")
    nixl = importlib.import_module("nixl")
    # A progress thread spins, and would slow down whatever is measured.
    config = nixl.nixl_agent_config(enable_prog_thread=False)
    return nixl.nixl_agent(f"ucx-md-{os.getpid()}-{next(_numbers)}", config)


def transfer(initiator: Any, operation: str, local: Any, target: Any, remote: Any) -> None:
    """READ or WRITE between two agents of this process, given each one's descriptors."""
    name = initiator.add_remote_agent(target.get_agent_metadata())
    try:
        request = initiator.initialize_xfer(operation, local, remote, name)
        state, deadline = initiator.transfer(request), time.monotonic() + 30
        while state == "PROC" and time.monotonic() < deadline:
            # The target has no progress thread, so it makes progress only inside a call.
            target.get_new_notifs()
            state = initiator.check_xfer_state(request)
        request.release()
    finally:
        initiator.remove_remote_agent(name)
    if state != "DONE":
        raise RuntimeError(f"a NIXL {operation} ended as {state}")


def rows(quick: bool) -> Iterator[Row]:
    try:
        owner = agent()
    except ImportError as error:
        yield Row(_NAME.format("NumPy"), skipped=f"{error}; install ucx_md[nixl]")
        return
    numpy = importlib.import_module("numpy")
    pool = numpy.random.default_rng(0).integers(256, size=(_VIEWS, _VIEW_BYTES), dtype="uint8")
    reader, fetched = agent(), numpy.zeros_like(pool[::101])
    reader.register_memory([(fetched.ctypes.data, fetched.nbytes, 0, "")], "DRAM")
    domain = ucx_md.open_domain("nixl", agent=owner)

    def blocks(user: Any, array: Any) -> Any:
        return user.get_xfer_descs([(row.ctypes.data, row.nbytes, 0) for row in array], "DRAM")

    def views_rows(
        kind: str, views: Sequence[Any], describe: Callable[[], Any], keys: Sequence[Key | None]
    ) -> Iterator[Row]:
        with ucx_md.Context(domains=[domain]) as context:
            with context.register_many(views):
                fetched[:] = 0
                transfer(reader, "READ", blocks(reader, fetched), owner, blocks(owner, pool[::101]))
                check(numpy.array_equal(fetched, pool[::101]), "a NIXL read")

            def ours() -> None:
                context.register_many(views).close()
                context.flush()

            described = describe()
            whole = owner.get_reg_descs([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
            value, batch, ready, once = compare(
                ours,
                lambda: owner.deregister_memory(owner.register_memory(describe())),
                lambda: owner.deregister_memory(owner.register_memory(described)),
                lambda: owner.deregister_memory(owner.register_memory(whole)),
                rounds=5 if quick else 15,
            )
        row = functools.partial(time_row, _NAME.format(kind), "ms", value)
        note = "nothing cached; the gain is from merging the views into one registration"
        yield row("NIXL's batch calls", batch, target_ratio=5, note=note, key=keys[0])
        yield row("NIXL, descriptors ready", ready, key=keys[1])
        yield row("NIXL, given the pool once", once, key=keys[2])

    # NIXL takes no NumPy array as a buffer, so its caller has to read the addresses.
    arrays = list(pool)
    yield from views_rows(
        "NumPy",
        arrays,
        lambda: owner.get_reg_descs([(a.ctypes.data, a.nbytes, 0, "") for a in arrays], "DRAM"),
        (None, None, None),
    )
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        yield Row(_NAME.format("torch"), skipped=str(error))
        return
    tensors, keys = list(torch.from_numpy(pool)), (Key.NIXL_VIEWS, Key.NIXL_READY, Key.NIXL_POOL)
    yield from views_rows("torch", tensors, lambda: owner.get_reg_descs(tensors), keys)
    on_gpu = torch.cuda.is_available() and ucx_md.MemoryType.CUDA in domain.attr.reg_mem_types
    tensor = torch.ones(1 << 20, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    # This agent starts after CUDA has, as it does in a program that registers GPU memory.
    owner = agent()
    domain = ucx_md.open_domain("nixl", agent=owner)
    yield from _one_tensor(owner, domain, tensor, 30 if quick else 300)


def _one_tensor(owner: Any, domain: ucx_md.MemoryDomain, tensor: Any, calls: int) -> Iterator[Row]:
    """Yield a miss and a hit, both beside NIXL's own pair of calls."""
    with (
        ucx_md.Context(domains=[domain], cache=False) as uncached,
        ucx_md.Context(domains=[domain]) as cached,
    ):

        def hits() -> float:
            with cached.register(tensor):
                seconds = timed(lambda: cached.register(tensor).close(), calls)
            # Leave nothing registered, or the other trials would find UCX's own cache filled.
            cached.flush()
            return seconds

        rounds = 7
        miss, hit, theirs = medians(
            lambda: timed(lambda: uncached.register(tensor).close(), calls),
            hits,
            lambda: timed(lambda: owner.deregister_memory(owner.register_memory(tensor)), calls),
            rounds=rounds,
        )
        counted = uncached.stats().misses, cached.stats().hits
        check(counted == (calls * (rounds + 1),) * 2, "misses and hits in nixl")
    name, peer = f"nixl: register + close a {'CUDA' if tensor.is_cuda else 'host'} tensor", "NIXL"
    yield time_row(f"{name}: a miss", "µs", miss, peer, theirs, key=Key.NIXL_MISS)
    yield time_row(f"{name}: a hit", "µs", hit, peer, theirs, target_ratio=10, key=Key.NIXL_HIT)
