"""Register and deregister memory regions, and explain why a registration failed."""

import errno
import mmap
import os
from dataclasses import dataclass, field
from typing import Any

import ucx_md
from ucx_md import Access, limits
from ucx_md_ib._devices import ProtectionDomain
from ucx_md_ib._verbs import ffi, lib

# These are the values of enum ibv_access_flags. Reading locally needs no flag.
_FLAGS = {
    Access.WRITE: 1,
    Access.REMOTE_WRITE: 1 | 2,
    Access.REMOTE_READ: 4,
    Access.REMOTE_ATOMIC: 1 | 8,
}
_CAP_IPC_LOCK = 14


class RefusalError(OSError):
    """The device's "no". A signal handler may raise another `OSError`, such as `TimeoutError`."""


@dataclass(frozen=True, slots=True)
class MemoryRegion:
    """A region's handle. Work requests name its bytes by their ordinary addresses."""

    lkey: int
    rkey: int
    _mr: Any = field(repr=False)


def register(
    pd: ProtectionDomain,
    span: ucx_md.Span,
    access: Access,
    dmabuf: tuple[int, int] | None = None,
    *,
    relaxed: bool = False,
) -> MemoryRegion:
    """Register a span by its address, or by `dmabuf`, which is a descriptor and an offset in it.

    The descriptor is closed in every case. A refusal is a `RefusalError`. C stores the new region
    in `mr` before it returns, so an interrupt cannot come between the call and its record.
    """
    mr = None
    try:
        try:
            mr, flags = ffi.new("md_ibv_mr **"), 0
            for right in access:
                flags |= _FLAGS.get(right, 0)
            # An atomic usually signals that earlier writes have landed, so it must not pass them.
            if relaxed and Access.REMOTE_ATOMIC not in access:
                flags |= lib.MD_IBV_ACCESS_RELAXED_ORDERING
            request = pd.pointer, span.address, span.length, flags
            if dmabuf is None:
                status = lib.md_verbs_reg_mr(*request, mr)
            else:
                status = lib.md_verbs_reg_dmabuf_mr(*request, *dmabuf, mr)
        finally:
            if dmabuf is not None and dmabuf[0] >= 0:
                os.close(dmabuf[0])
        if status:
            raise RefusalError(status, os.strerror(status))
        return MemoryRegion(mr[0].lkey, mr[0].rkey, mr[0])
    except BaseException:
        if mr and mr[0]:
            lib.md_verbs_dereg_mr(mr[0])
        raise


def deregister(handle: MemoryRegion) -> None:
    status = lib.md_verbs_dereg_mr(handle._mr)
    if status:
        raise ucx_md.DriverError(
            f"ibv_dereg_mr failed ({os.strerror(status)}), so rkey {handle.rkey:#x} still works; "
            "release the memory windows that are bound to a region before closing it",
            code=status,
        )


def takes_regions(pd: ProtectionDomain) -> bool:
    """Tell whether the kernel knows this protection domain.

    Only a registration tells, because that is when the kernel first sees the handle.
    """
    return _probe(pd, dmabuf=False) not in (errno.EINVAL, errno.ENOENT)


def takes_dmabufs(pd: ProtectionDomain) -> bool:
    """Tell whether the device supports dma-buf. Only one that does rejects a bad descriptor."""
    return _probe(pd, dmabuf=True) == errno.EBADF


def _probe(pd: ProtectionDomain, *, dmabuf: bool) -> int | None:
    """Register one byte for a moment, or descriptor -1 as a dma-buf, and return the errno."""
    byte = ffi.new("char *")
    span = ucx_md.Span(int(ffi.cast("uintptr_t", byte)), 1)
    # Give an offset that agrees with the address within a page, because the kernel checks that
    # before it looks at the descriptor.
    source = (-1, span.address % mmap.PAGESIZE) if dmabuf else None
    try:
        deregister(register(pd, span, Access.WRITE, source))
    except RefusalError as error:
        return error.errno
    return None


def failure(operation: str, span: ucx_md.Span, access: Access, error: OSError) -> ucx_md.Error:
    """Explain what `register` raised."""
    host = span.mem_type is ucx_md.MemoryType.HOST
    # The kernel counts whole pages, and says EPERM where the limit is 0.
    if host and error.errno in (errno.ENOMEM, errno.EPERM) and not _may_lock_freely():
        pinned = ucx_md.align_ptr_range(span.address, span.length, mmap.PAGESIZE)[1]
        exceeded = limits.memlock_exceeded(operation, pinned)
        if exceeded.available is not None and exceeded.available < pinned:
            return exceeded
    failed = f"{operation} failed ({error.strerror})"
    if error.errno == errno.ENOMEM:
        return ucx_md.OutOfMemoryError(
            f"{failed}: the device has no room for another region, or "
            f"{'RAM' if host else 'the BAR1 window'} is short; close some registrations",
            requested=span.length,
        )
    if host and error.errno == errno.EFAULT:
        return ucx_md.UnsupportedError(
            f"{failed}: the pages are unmapped, do not allow {access}, or are a writable mapping "
            "of a file on disk; ask for Access.READ, or copy the data into ordinary memory"
        )
    return ucx_md.DriverError(f"{failed} with {access}", code=error.errno)


def _may_lock_freely() -> bool:
    """Tell whether the locked-memory limit is waived. A user namespace's root is not exempt."""
    try:
        with open("/proc/self/status") as status, open("/proc/self/uid_map") as users:
            rights = next(line.split()[1] for line in status if line.startswith("CapEff:"))
            initial = users.read().split() == ["0", "0", str(2**32 - 1)]
    except OSError as error:
        if error.errno is None:  # not the system's, such as a signal handler's TimeoutError
            raise
        return False
    return initial and bool(int(rights, 16) >> _CAP_IPC_LOCK & 1)
