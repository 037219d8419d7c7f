"""`share`, and the collective steps that it and multicast are made of."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

from ucx_md._base import errors
from ucx_md._base.errors import Error, InvalidParamError, UnreachableError
from ucx_md._cache.context import ContextBase
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share import attaching, exporting, keys, tickets
from ucx_md._share.barrier import ExitBarrier

T = TypeVar("T")


class Group:
    """An mpi4py communicator or a torch.distributed group."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._barrier: ExitBarrier | None = None
        self._torch: Any = sys.modules.get("torch.distributed")
        if hasattr(group, "allgather") and hasattr(group, "Get_rank"):
            if not group or group.Is_inter():
                raise InvalidParamError("a group cannot be COMM_NULL or an intercommunicator")
            self._torch = None
            self.rank, self.size = int(group.Get_rank()), int(group.Get_size())
        elif isinstance(group, getattr(self._torch, "ProcessGroup", ())):
            self.rank, self.size = int(self._group.rank()), int(self._group.size())
        else:
            raise TypeError(
                "a group is an mpi4py communicator, or a torch.distributed group that this rank "
                f"is in (such as torch.distributed.group.WORLD), not {group!r}"
            )

    def _gather(self, value: object) -> list[Any]:
        if self._torch is None:
            return list(self._group.allgather(value))
        values: list[Any] = [None] * self.size
        self._torch.all_gather_object(values, value, group=self._group)
        return values

    def step(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, wait for every rank, and return each one's result.

        If it raises on any rank, this raises on all, so none is left waiting in a later step.
        """
        try:
            result = work()
        except BaseException as error:
            self._gather((type(error).__name__, str(error)))
            raise
        outcomes = self._gather((None, result))
        for rank, (failure, detail) in enumerate(outcomes):
            if failure is not None:
                kind = getattr(errors, failure, Error)
                raise kind(f"rank {rank} failed with {failure}: {detail}")
        return [result for _, result in outcomes]

    def enter_block(self, one_machine: bool) -> None:
        """Prepare for `leave_block` and `abandon_block`. Every rank calls this."""
        if one_machine:
            barrier = ExitBarrier()
            try:
                offered = self.step(barrier.offer)
                self.step(lambda: barrier.watch(offered, self.rank))
            except BaseException:
                barrier.close()
                raise
            self._barrier = barrier

    def leave_block(self, *steps: Callable[[], object]) -> None:
        """Run the last steps, and wait for every rank. Raise if any rank has failed."""
        if self._barrier is None:
            for step in steps:
                self.step(step)
            return
        try:
            for step in steps:
                step()
        except BaseException:
            self.abandon_block()
            raise
        # Some MPI libraries send a peer's pending messages only during a call.
        self._barrier.wait(getattr(self._group, "Iprobe", lambda: None))

    def abandon_block(self) -> bool:
        """Leave without waiting. Tell whether the other ranks will learn of it.

        Across machines they cannot, because the only way to reach them is a collective.
        """
        if self._barrier is not None:
            self._barrier.fail()
        return self._barrier is not None


class GroupViews(list[Buffer]):
    """What `share` returns: a list of each rank's `Buffer`, by rank.

    A rank that leaves the `with` block by an exception waits for nobody. On one machine, the others
    then raise `Error` as they leave, or `UnreachableError` if it died. Across machines they cannot
    be told, so, as with any collective, that rank must end the job (`python -m mpi4py` and
    `torchrun` do).
    """

    _group: Group | None = None
    _export: exporting.Export | None = None

    def close(self) -> None:
        """Close the views, and wait for every rank. Every rank must call this, or none.

        On one machine it is enough to drop them. Across machines a rank cannot see its peers
        detach, so it keeps its buffer until this is called, and no view may be used afterwards.
        """
        group, self._group = self._group, None
        if group is not None:
            try:
                group.leave_block(self._finish_work, self._close_views)
            finally:
                self._release()

    def _finish_work(self) -> None:
        for view in self:
            if view.length and not view._closed:
                mapping = view._allocation.mapping
                mapping.domain.synchronize(mapping.span())

    def _close_views(self) -> None:
        for view in reversed(self):
            view.close()

    def _release(self) -> None:
        self._close_views()
        if self._export is not None:
            self._export.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
            return
        if self._group is not None and self._group.abandon_block():
            self._group = None
        self._close_views()


def share(context: ContextBase, buffer: object, group: object) -> GroupViews:
    """Implement `ucx_md.share` and `Context.share`."""
    ranks, views = Group(group), GroupViews()

    def offer() -> bytes:
        context._check_open()
        views._export = exporting.Export(core.inspect(buffer))
        views._export.synchronize()
        return views._export.key

    def attach() -> None:
        parsed = [keys.decode(key) for key in offered]
        device = parsed[ranks.rank].segments[0].device
        for key in parsed:
            views.append(_attach(context, key, device))

    try:
        offered = ranks.step(offer)
        ranks.step(attach)
        one_machine = all(tickets.is_local(keys.decode(key).ticket.origin) for key in offered)
        ranks.enter_block(one_machine)
    except BaseException:
        views._release()
        raise
    views._group = ranks
    if one_machine:
        assert views._export is not None
        views._export.close()  # every rank's lease now keeps the buffer
    return views


def _attach(context: ContextBase, key: keys.Key, device: int | None) -> Buffer:
    """Map memory for this rank's GPU, or if that GPU cannot reach it, for the GPU it is on."""
    if device is not None and tickets.is_local(key.ticket.origin):
        with contextlib.suppress(UnreachableError):
            return attaching.open_key(context, key, device, ())[0]
        device = None
    return attaching.open_key(context, key, device, ())[0]
