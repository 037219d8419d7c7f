"""io_uring fixed buffers as a memory domain: a complete third-party plugin for ucx_md."""

import contextlib
import errno
import mmap
import os

import ucx_md
from ucx_md import limits, options

from ucx_md_uring._ring import Ring

__all__ = ["UringDomain"]

_MAX_SLOTS = 1 << 14


class UringDomain(ucx_md.MemoryDomain):
    """Pins writable host memory in a ring's buffer table. A region's handle is its slot.

    `slots` (or `UCXMD_URING_SLOTS`) is the size of the table.
    """

    name = "uring"

    def __init__(self, *, slots: int | str | None = None) -> None:
        self._slots = options.resolve("slots", slots, options.parse_count, 4096, domain="uring")
        if not 0 < self._slots <= _MAX_SLOTS:
            raise ucx_md.InvalidParamError(f"slots={self._slots}: use 1 to {_MAX_SLOTS}")
        self._rings: dict[int, Ring] = {}
        # A ring takes locked memory too. If none is left, open the domain anyway: `pin` tries
        # again, and reports the limit.
        with contextlib.suppress(ucx_md.OutOfMemoryError):
            self._ring()

    def _ring(self) -> Ring:
        # A forked child shares its parent's table, so each process needs a ring of its own.
        pid = os.getpid()
        try:
            return self._rings.get(pid) or self._rings.setdefault(pid, Ring(self._slots))
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise limits.memlock_exceeded("io_uring_setup", 2 * mmap.PAGESIZE) from error
            if error.errno == errno.EMFILE:
                raise limits.descriptors_exceeded("io_uring_setup") from error
            raise ucx_md.NoDeviceError(
                f"io_uring is not usable ({error.strerror}): it needs Linux 5.19, "
                "kernel.io_uring_disabled=0, and a seccomp profile that allows it"
            ) from error

    def describe(self) -> ucx_md.MdAttr:
        host = frozenset({ucx_md.MemoryType.HOST})
        return ucx_md.MdAttr(
            flags=ucx_md.MdFlag.REG | ucx_md.MdFlag.NEED_MEMH,
            reg_mem_types=host,
            cache_mem_types=host,
            reg_alignment=mmap.PAGESIZE,
            max_reg=1 << 30,
        )

    def pin(self, span: ucx_md.Span, access: ucx_md.Access) -> int:
        operation = f"the io_uring pin of {span.length} bytes at {span.address:#x}"
        ring = self._ring()
        try:
            slot = ring.free_slots.pop()
        except IndexError:
            raise ucx_md.OutOfMemoryError(
                f"{operation} found all {self._slots} slots in use; "
                "close some registrations, or raise UCXMD_URING_SLOTS",
                limit="descriptors",
                requested=1,
                available=0,
                total=self._slots,
            ) from None
        try:
            ring.update(slot, span.address, span.length)
        except BaseException as error:
            self.unpin(slot)
            if not isinstance(error, OSError):
                raise
            if error.errno == errno.ENOMEM:
                raise limits.memlock_exceeded(operation, span.length) from error
            raise ucx_md.UnsupportedError(
                f"{operation} failed ({error.strerror}): the kernel pins only writable memory "
                "that no file on disk backs; copy the data into such memory"
            ) from error
        return slot

    def unpin(self, handle: int) -> None:
        ring = self._ring()
        ring.update(handle)
        ring.free_slots.append(handle)

    def shutdown(self) -> None:
        self._rings.clear()

    def read(self, region: ucx_md.Region, address: int, nbytes: int) -> bytes:
        """Return bytes of an open region as the kernel sees them: from the pages that it pinned."""
        slot = region.handle
        if not isinstance(slot, int):
            raise ucx_md.InvalidParamError(f"{region} is no region of the uring domain")
        if not region.address <= address <= address + nbytes <= region.address + region.length:
            raise ucx_md.InvalidParamError(f"{nbytes} bytes at {address:#x} are outside {region}")
        try:
            return self._ring().read(slot, address, nbytes)
        except OSError as error:
            raise ucx_md.DriverError(
                f"cannot read {nbytes} bytes at {address:#x} through slot {slot} "
                f"({error.strerror}); is its registration still open?",
                code=error.errno,
            ) from error
