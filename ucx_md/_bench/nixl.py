"""Measure registering many views of one pool, by the nixl domain and by NIXL's batch calls."""

import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ucx_md
from ucx_md._bench.measure import Row, check, compare, time_row

_VIEWS, _VIEW_BYTES = 10_000, 4096
_NAME = f"NIXL: register + release {_VIEWS:,} {{}} views of one pool"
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

    def row(kind: str, views: Sequence[Any], describe: Callable[[], Any]) -> Row:
        with ucx_md.Context(domains=[domain]) as context:
            with context.register_many(views):
                fetched[:] = 0
                transfer(reader, "READ", blocks(reader, fetched), owner, blocks(owner, pool[::101]))
                check(numpy.array_equal(fetched, pool[::101]), "a NIXL read")

            def ours() -> None:
                context.register_many(views).close()
                context.flush()

            described = describe()
            value, peer, bare = compare(
                ours,
                lambda: owner.deregister_memory(owner.register_memory(describe())),
                lambda: owner.deregister_memory(owner.register_memory(described)),
                rounds=5 if quick else 15,
            )
        name = _NAME.format(kind)
        note = f"nothing cached; NIXL takes {bare * 1e3:.1f} ms once it has the descriptors"
        return time_row(name, "ms", value, "NIXL's batch calls", peer, target_ratio=5, note=note)

    # NIXL takes no NumPy array as a buffer, so its caller has to read the addresses.
    arrays = list(pool)
    yield row(
        "NumPy",
        arrays,
        lambda: owner.get_reg_descs([(a.ctypes.data, a.nbytes, 0, "") for a in arrays], "DRAM"),
    )
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        yield Row(_NAME.format("torch"), skipped=str(error))
        return
    tensors = list(torch.from_numpy(pool))
    yield row("torch", tensors, lambda: owner.get_reg_descs(tensors))
