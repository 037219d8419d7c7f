"""Set up NVLink multicast: one address whose writes reach a copy on every rank's GPU."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import ucx_md
from ucx_md import peers
from ucx_md._base.errors import DriverError, InvalidParamError, UnsupportedError
from ucx_md._base.types import MemoryType
from ucx_md._cuda import cuda
from ucx_md._cuda.constants import HANDLE_BYTES, HANDLE_FABRIC, HANDLE_FD
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share.groups import Group
from ucx_md.options import parse_size

_NEEDS = "multicast needs GPUs from Hopper on, joined by NVSwitch, with the fabric manager running"
_NEEDS_IMEX = "; across machines it also needs fabric handles, and so an IMEX channel"


class Multicast:
    """This rank's `buffer`, and the multicast `address` of the `group`. It unpacks as that pair.

    A kernel's `multimem` store to the address lands in every rank's buffer. The address is valid
    while the buffer, or any view of it, lives.
    """

    def __init__(self, buffer: Buffer, address: int, group: Group) -> None:
        self.buffer = buffer
        self.address = address
        self._group: Group | None = group

    def __iter__(self) -> Iterator[Any]:
        return iter((self.buffer, self.address))

    def close(self) -> None:
        """Wait until no rank is writing, then close the buffer. Every rank must call this."""
        group, self._group = self._group, None
        if group is not None:
            with contextlib.closing(self.buffer):
                group.leave_block(self._finish_work)

    def _finish_work(self) -> None:
        with cuda.context(self.buffer.device):
            cuda.call("cuCtxSynchronize")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
            return
        if self._group is not None and self._group.abandon_block():
            self._group = None
        self.buffer.close()


class _Member:
    """One rank's part of the multicast object.

    Its public methods are the steps of the set-up, and all ranks meet at a barrier after each.
    Closing or collecting `undo` releases what the steps made.
    """

    def __init__(self) -> None:
        self.undo = core.UndoStack()
        self.offer: peers.Offer | None = None

    def introduce(self, nbytes: int | str, device: int | None) -> tuple[int, bytes, bytes]:
        self.nbytes = parse_size("nbytes", nbytes)
        if not 0 < self.nbytes < 2**63:
            raise InvalidParamError(f"multicast cannot allocate {self.nbytes} bytes")
        with cuda.context(device) as self.device:
            if not cuda.attribute("MULTICAST_SUPPORTED", self.device):
                raise UnsupportedError(f"GPU {self.device} does not support multicast; {_NEEDS}")
        self._made = cuda.undo_stack(self.undo, self.device)
        return self.nbytes, cuda.uuid(self.device), peers.origin()

    def create(self, ranks: int, kind: int, leads: bool) -> bytes:
        """Settle the size. The leader also makes the object, and returns its shareable handle."""
        driver = cuda.driver()
        self._kind = driver.CUmemAllocationHandleType(kind)
        properties = driver.CUmulticastObjectProp()
        properties.numDevices, properties.handleTypes = ranks, kind
        properties.size = self.nbytes
        best = driver.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_RECOMMENDED
        with self._explained():
            self._granularity = cuda.call("cuMulticastGetGranularity", properties, best)
            self._size = properties.size = self.nbytes + -self.nbytes % self._granularity
            if not leads:
                return b""
            self._take("cuMulticastCreate", properties)
            if kind == HANDLE_FD:
                self.offer = peers.Offer(lambda _: int(self._export()))
                return self.offer.ticket
            return cuda.to_bytes(self._export(), HANDLE_BYTES)

    def _export(self) -> Any:
        with cuda.context(self.device):
            return cuda.call("cuMemExportToShareableHandle", self._object, self._kind, 0)

    def _take(self, function: str, *args: object) -> None:
        self._object = cuda.create(
            self._made, function, *args, undo=cuda.driver().cuMemRelease, vmm=True
        )

    def join(self, shareable: bytes, leads: bool) -> None:
        with self._explained(), contextlib.ExitStack() as stack:
            if not leads:
                if self._kind == HANDLE_FD:
                    source = peers.fetch(shareable)
                    stack.callback(os.close, source)
                else:
                    data = ctypes.create_string_buffer(shareable, HANDLE_BYTES)
                    source = ctypes.addressof(data)
                self._take("cuMemImportFromShareableHandle", source, self._kind)
            cuda.call("cuMulticastAddDevice", self._object, self.device)

    def bind(self) -> None:
        """Allocate this rank's memory, bind it to the object, and map the multicast address.

        This is a step of its own because binding waits for every rank's GPU, and so would hang if
        any rank had failed to join.
        """
        size, driver = self._size, cuda.driver()
        memory = ucx_md.alloc(
            size,
            mem_type=MemoryType.CUDA,
            device=self.device,
            alignment=self._granularity,
            shared=True,
            domains=(),
        )
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.device
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.local, made, team = memory.address, self._made, self._object
        made.push(memory.close)
        with self._explained():
            # Record the undo before any call that returns only a status, because an interrupt can
            # be raised inside the bindings after the call has worked. Undoing a call that never
            # happened only returns an error.
            made.push(partial(driver.cuMulticastUnbind, team, self.device, 0, size))
            cuda.call("cuMulticastBindAddr", team, 0, self.local, size, 0)
            request, free = (size, self._granularity, 0, 0), driver.cuMemAddressFree
            address = cuda.create(
                made, "cuMemAddressReserve", *request, undo=lambda at: free(at, size), vmm=True
            )
            self.address = int(address)
            made.push(partial(driver.cuMemUnmap, address, size))
            cuda.call("cuMemMap", address, size, 0, team, 0)
            cuda.call("cuMemSetAccess", address, size, [access], 1)
            # This byte is allocated last, so it is freed first. cuMemFree then waits for the
            # kernels that may still be writing, before anything is unmapped.
            cuda.create(made, "cuMemAlloc", 1, undo=driver.cuMemFree)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with cuda.context(self.device):
                yield
        except (DriverError, UnsupportedError) as error:
            raise UnsupportedError(
                f"{error}; {_NEEDS}{_NEEDS_IMEX * (self._kind == HANDLE_FABRIC)}"
            ) from error


def multicast(nbytes: int | str, group: object, *, device: int | None = None) -> Multicast:
    """Allocate `nbytes` on each rank's GPU, behind one multicast address. It needs NVSwitch.

    `group` is an mpi4py communicator or a torch.distributed group with one GPU a rank. `device`
    defaults to the thread's current GPU. Every rank makes the call, and if any fails, all raise.
    Returns a `Multicast`.
    """
    ranks, member = Group(group), _Member()
    leads = ranks.rank == 0
    try:
        introductions = ranks.step(lambda: member.introduce(nbytes, device))
        sizes, gpus, origins = zip(*introductions, strict=True)
        if len(set(sizes)) > 1:
            raise InvalidParamError(f"multicast needs one size on every rank, not {list(sizes)}")
        kind = HANDLE_FD if all(map(peers.is_local, origins)) else HANDLE_FABRIC
        shareable = ranks.step(lambda: member.create(ranks.size, kind, leads))[0]
        if len(set(gpus)) < len(gpus):
            raise InvalidParamError("multicast needs a GPU of its own for each rank; pass device=")
        ranks.step(lambda: member.join(shareable, leads))
        ranks.step(member.bind)
        ranks.enter_block(one_machine=kind == HANDLE_FD)
    except BaseException:
        member.undo.close()
        raise
    finally:
        if member.offer is not None:
            member.offer.close()
    buffer = Buffer._wrap(member, member.local, member.nbytes, MemoryType.CUDA, member.device)
    return Multicast(buffer, member.address, ranks)
